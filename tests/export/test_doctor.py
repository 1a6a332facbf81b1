"""`dfbnet doctor`: as a program on this machine, and in this process on the stand-in."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial

import pytest

from dfbnet.engines.backends.selection import BACKENDS, gpu_obstacle
from dfbnet.engines.bundle.manifest import QUANTISED
from dfbnet.engines.errors import DfbnetError
from dfbnet.export.doctor import examination, networks, timing
from dfbnet.export.doctor.examination import WORKLOADS, Workload, examine
from dfbnet.export.doctor.isolation import TaskError, isolated
from dfbnet.export.doctor.text import report_lines
from dfbnet.export.exporter import export_bundle
from helpers import run

TINY_WORKLOAD = Workload("tiny", "random", (0.5, 0.25, 0.25))


@pytest.fixture(scope="module")
def batch_32_bundle(checkpoint_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("batch-32")
    return export_bundle(checkpoint_file, out, "fp16", device="cpu").bundle.folder


@pytest.fixture
def examine_here(bundle_in, batch_32_bundle, monkeypatch, tmp_path):
    """Without child processes, which would not have the stand-in, and with ready-made bundles."""

    def in_this_process(task):
        try:
            return task()
        except DfbnetError as error:
            raise TaskError(str(error)) from error

    def copy_bundle(network, precision, max_batch, out):
        shutil.copytree(batch_32_bundle if max_batch == 32 else bundle_in[precision], out)

    monkeypatch.setattr(examination, "isolated", in_this_process)
    monkeypatch.setattr(examination, "export_for_checks", copy_bundle)
    monkeypatch.setattr(examination, "_MOST_PROCESSES", 1)
    monkeypatch.setattr(timing, "_SECONDS", 0)
    monkeypatch.setattr(timing, "_TURN_ON_GPU", 64)
    return partial(examine, scratch=tmp_path, precisions=("fp32", "fp16"))


def test_it_needs_no_fastapi_and_checks_every_precision():
    code = "import sys; sys.modules['fastapi'] = None; from dfbnet.cli import main; main()"
    command = [sys.executable, "-c", code, "doctor", "--device", "cpu", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["device"], report["problems"]) == ("cpu", [])
    assert report["versions"]["torch"]
    ran = [check for check in report["agreement"] if check["verdict"] == "ok"]
    assert all(0 < check["difference"] <= check["tolerance"] for check in ran)
    assert {(check["backend"], check["precision"]) for check in ran} == {
        *(("onnxruntime", precision) for precision in ("fp32", "fp16", *QUANTISED)),
        *(("torch", precision) for precision in ("fp32", "fp16")),
    }


@pytest.mark.skipif(not gpu_obstacle(), reason="needs a machine with no GPU")
def test_a_gpu_that_was_asked_for_and_is_not_there_is_a_problem():
    assert "Problem: cannot use GPU 0" in run("dfbnet", "doctor", "--device", 0, status=1).stdout


def test_on_a_gpu_every_back_end_is_checked_and_timed(gpu, driver_library, examine_here):
    report = examine_here(None, workloads=[TINY_WORKLOAD])
    assert (report.device, report.problems, report.gpu.driver_library) == (0, (), driver_library)
    assert [check.verdict for check in report.agreement] == ["ok"] * 6
    assert [(item.backend, item.cuda_graphs) for item in report.benchmarks] == [
        (backend, True) for backend in BACKENDS
    ]
    loads = [(item.batch, item.full_queue) for item in report.benchmarks[0].timings]
    assert loads == [(1, False), (8, False), (32, False), (32, True)]
    text = "\n".join(report_lines(report))
    assert "Stand-in, compute capability 8.9" in text
    assert "exit ratios are imposed" in text


def test_one_back_ends_failure_keeps_the_others_results(gpu, examine_here):
    gpu.onnxruntime_loads_cuda = False
    report = examine_here(0, workloads=[TINY_WORKLOAD])
    assert [item.verdict for item in report.benchmarks] == ["ok", "failed", "ok"]
    assert [check.verdict for check in report.agreement] == ["ok", "failed", "ok"] * 2
    assert len(report.problems) == 3
    assert "CUDA provider did not load" in "\n".join(report_lines(report))


def test_a_card_that_nothing_suits_is_a_problem_with_a_remedy_for_each(gpu, examine_here):
    gpu.driver_version = 12040
    report = examine_here(None, precisions=["fp32"])
    assert (report.device, len(report.problems)) == ("cpu", 1)
    assert ["580" in reason for reason in report.backend_obstacles.values()] == [True] * 3
    assert "or install tensorrt-cu12" in report.backend_obstacles["tensorrt"]


@pytest.mark.parametrize(
    ("task", "timeout", "cause"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), 60, "crashed with SIGKILL"),
        (partial(os._exit, 3), 60, "crashed with status 3"),
        (partial(int, "x"), 60, "ValueError: invalid literal"),
        (partial(time.sleep, 600), 0.5, "stopped after 0.5 s"),
    ],
)
def test_a_task_that_goes_wrong_is_reported(task, timeout, cause):
    with pytest.raises(TaskError, match=cause):
        isolated(task, timeout)


def test_what_a_task_prints_stays_out_of_the_report(capfd):
    assert isolated(partial(os.write, 1, b"noise")) == 5
    assert capfd.readouterr() == ("", "noise")


def test_exit_ratios_are_imposed_exactly():
    assert Counter(timing.imposed_exits((0.7, 0.3), 100)) == {0: 70, 1: 30}
    assert [sum(workload.exit_ratios) for workload in WORKLOADS] == pytest.approx([1] * 4)


def test_a_large_network_has_its_branch_at_the_pixels_and_no_dead_layer():
    checkpoint = networks.build_checkpoint("resnet50")
    assert checkpoint.description.architecture.stages[0].steps == ()
    weights = checkpoint.network.state_dict()
    assert {bool(weights[name].any()) for name in weights if "weight" in name} == {True}
