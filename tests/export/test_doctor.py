"""`dfbnet doctor` in this process, on the stand-in."""

import os
import shutil
import signal
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation import full_queue
from dfbnet.engines.evaluation.timing import Effort, time_in_turns
from dfbnet.export.doctor import bench, examination, isolation, networks, timing
from dfbnet.export.doctor.examination import examine
from dfbnet.export.doctor.isolation import TaskError, isolated
from dfbnet.export.doctor.text import report_lines
from dfbnet.export.doctor.workloads import WORKLOADS, Network, Workload

SMALL, MODEL = Network("test_resnet", 32), Network("test_resnet", 64)
TINY_WORKLOAD = Workload("tiny", MODEL, ((SMALL, 0.5), (replace(MODEL, int8=True), 0.25)))


@pytest.fixture
def examine_here(bundle_in, shared_exports, monkeypatch, tmp_path):
    """Without child processes, which would not have the stand-in, and with ready-made bundles."""

    def in_this_process(task, timeout):
        try:
            return task()
        except DfbnetError as error:
            raise TaskError(str(error)) from error

    def copy_bundle(preset, precision, out):
        shutil.copytree(bundle_in[precision], out)

    monkeypatch.setattr(isolation, "_in_a_process", in_this_process)
    monkeypatch.setattr(examination, "export_for_checks", copy_bundle)
    monkeypatch.setattr(examination, "_MOST_PROCESSES", 1)
    monkeypatch.setattr(examination, "CANDIDATES", (SMALL, replace(MODEL, int8=True)))
    monkeypatch.setattr(networks, "PHOTO", networks.PHOTO.model_copy(update={"size": 64}))
    monkeypatch.setattr(full_queue, "_BATCHES_ON_GPU", 4)
    for module in (full_queue, timing):
        briefly = partial(time_in_turns, effort=Effort(seconds=0, rounds=1))
        monkeypatch.setattr(module, "time_in_turns", briefly)
    return partial(examine, scratch=tmp_path, precisions=("fp32", "fp16"))


@pytest.mark.slow
@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
def test_on_a_gpu_every_back_end_is_checked_and_the_best_is_timed(gpu, examine_here):
    report = examine_here(None, workloads=[TINY_WORKLOAD])
    assert (report.device, report.problems, report.gpu.driver_library) == (0, (), "cuda-bindings")
    assert [check.verdict for check in report.agreement] == ["ok"] * 6
    (job,) = report.benchmarks
    assert (job.backend, job.cuda_graphs, job.imposed_exit_ratios) == (
        "tensorrt",
        True,
        (0.5, 0.25, 0.25),
    )
    loads = [(item.batch, item.full_queue, item.speedup_over_int8 > 0) for item in job.timings]
    assert loads == [(1, False, True), (32, True, True)]
    costs = [(row.size, row.int8, row.batch, row.ms > 0) for row in report.costs.networks]
    assert costs == [(32, False, 32, True), (64, True, 32, True)]
    text = "\n".join(report_lines(report))
    assert "Stand-in, compute capability 8.9" in text
    assert "exit ratios are imposed" in text


@pytest.mark.slow
@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
def test_one_back_ends_failure_keeps_the_others_results(gpu, examine_here):
    gpu.compute_capability, gpu.onnxruntime_loads_cuda = (9, 0), False
    report = examine_here(0, workloads=[TINY_WORKLOAD])
    assert [check.verdict for check in report.agreement] == ["skipped", "failed", "ok"] * 2
    assert len(report.problems) == 2
    assert "CUDA provider did not load" in "\n".join(report_lines(report))
    # Without int8, the images of the model's copy go on to the model.
    (job,) = report.benchmarks
    assert (job.backend, job.imposed_exit_ratios) == ("torch", (0.5, 0.5))
    assert [item.int8_ms for item in job.timings] == [None, None]
    assert [row.int8 for row in report.costs.networks] == [False]


def test_a_t4_with_tensorrt_rtx_is_healthy(gpu, driver_library, examine_here):
    gpu.compute_capability = (7, 5)
    report = examine_here(None)
    assert (report.problems, report.gpu.driver_library) == ((), driver_library)
    fp32, fp16 = (check for check in report.agreement if check.backend == "tensorrt")
    assert (fp32.verdict, "only fp16" in fp32.reason, fp16.verdict) == ("skipped", True, "ok")


@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
def test_what_does_not_fit_in_the_time_is_skipped(gpu, examine_here, monkeypatch):
    monkeypatch.setattr(examination, "Bench", lambda *given: bench.Bench(*given[:-1], deadline=0))
    report = examine_here(None, workloads=[TINY_WORKLOAD], precisions=["fp16"])
    assert (report.benchmarks[0].verdict, report.costs.verdict) == ("skipped", "skipped")
    assert "\n".join(report_lines(report)).count("Skipped: the time was up") == 2


@pytest.mark.slow
@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
def test_the_candidates_that_were_built_in_time_are_kept(gpu, examine_here, monkeypatch):
    monkeypatch.setattr(bench, "_LAST_NETWORK_SECONDS", 1e6)
    report = examine_here(
        None, workloads=[replace(TINY_WORKLOAD, branches=())], precisions=["fp16"]
    )
    assert [row.size for row in report.costs.networks] == [SMALL.size]
    assert "Skipped: the time was up before the last 1" in "\n".join(report_lines(report))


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
    assert Counter(full_queue.imposed_exits((0.7, 0.3), 100)) == {0: 70, 1: 30}
    assert min(ratio for workload in WORKLOADS for ratio in workload.exit_ratios) >= 0


def test_an_untrained_network_has_no_dead_layer():
    weights = networks.untrained(Network("resnet18", 64), torch.randn(2, 3, 224, 224)).state_dict()
    assert {bool(weights[name].any()) for name in weights if "weight" in name} == {True}
