"""`dfbnet doctor` in this process, on the stand-in."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
import torch

from dfbnet.engines.child_process import ChildError
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation import full_queue
from dfbnet.export.doctor import examination, isolation, networks
from dfbnet.export.doctor.examination import examine
from dfbnet.export.doctor.isolation import TaskPool, TaskTimeoutError, streamed
from dfbnet.export.doctor.text import report_lines
from dfbnet.export.doctor.workloads import Network
from helpers import eventually


@pytest.fixture
def examine_here(bundle_in, shared_exports, monkeypatch, tmp_path):
    """Without child processes, which would not have the stand-in, and with ready-made bundles."""

    def in_this_process(pool, task):
        if pool.is_time_up():
            return isolated(pool, task)
        try:
            return task()
        except DfbnetError as error:
            raise ChildError(str(error)) from error

    def copy_bundle(precision, out):
        shutil.copytree(bundle_in[precision], out)

    isolated = TaskPool.isolated
    monkeypatch.setattr(TaskPool, "isolated", in_this_process)
    monkeypatch.setattr(examination, "export_for_checks", copy_bundle)
    monkeypatch.setattr(isolation, "_MAX_PROCESSES", 1)
    return partial(examine, scratch=tmp_path, precisions=("fp32", "fp16"))


@pytest.mark.slow
@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
def test_on_a_gpu_every_back_end_is_checked(gpu, examine_here):
    report = examine_here(None)
    assert (report.device, report.problems, report.gpu.driver_library) == (0, (), "cuda-bindings")
    assert [check.verdict for check in report.agreement] == ["ok"] * 6
    assert "Stand-in, compute capability 8.9" in "\n".join(report_lines(report))


@pytest.mark.slow
@pytest.mark.parametrize("driver_library", ["cuda-bindings"])
def test_one_back_ends_failure_keeps_the_others_results(gpu, examine_here):
    gpu.compute_capability, gpu.onnxruntime_loads_cuda = (9, 0), False
    report = examine_here(0)
    assert [check.verdict for check in report.agreement] == ["skipped", "failed", "ok"] * 2
    assert len(report.problems) == 2
    assert "CUDA provider did not load" in "\n".join(report_lines(report))


def test_a_t4_with_tensorrt_rtx_is_healthy(gpu, driver_library, examine_here):
    gpu.compute_capability = (7, 5)
    report = examine_here(None)
    assert (report.problems, report.gpu.driver_library) == ((), driver_library)
    fp32, fp16 = (check for check in report.agreement if check.backend == "tensorrt")
    assert (fp32.verdict, "only fp16" in fp32.reason, fp16.verdict) == ("skipped", True, "ok")


def test_checks_that_do_not_fit_in_the_time_are_skipped(examine_here):
    report = examine_here("cpu", precisions=["fp32"], seconds=0)
    assert ([check.verdict for check in report.agreement], report.problems) == (["skipped"] * 3, ())
    assert "\n".join(report_lines(report)).count("the time was up") == 2


def test_a_gpu_that_nothing_suits_is_a_problem_with_a_fix_for_each(gpu, examine_here):
    gpu.driver_version = 12040
    report = examine_here(None, precisions=["fp32"])
    assert (report.device, len(report.problems)) == ("cpu", 1)
    assert ["580" in reason for reason in report.backend_obstacles.values()] == [True] * 3
    assert "or install tensorrt-cu12" in report.backend_obstacles["tensorrt"]


@pytest.mark.parametrize(
    ("task", "timeout", "cause"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), 60, "was killed by SIGKILL"),
        (partial(os._exit, 3), 60, "ended with status 3"),
        (partial(int, "x"), 60, "ValueError: invalid literal"),
        (partial(time.sleep, 600), 0.5, "stopped after 0.5 s"),
    ],
)
def test_a_task_that_goes_wrong_is_reported(task, timeout, cause):
    with pytest.raises(ChildError, match=cause):
        TaskPool().isolated(task, timeout)


def test_what_a_task_prints_stays_out_of_the_report(capfd):
    assert TaskPool().isolated(partial(os.write, 1, b"noise")) == 5
    assert capfd.readouterr() == ("", "noise")


# It sends the id of a process that it has started, and then hangs.
HANGS = """
import subprocess, sys, time
def task(send):
    send(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    time.sleep(600)
"""


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] in ("", "Z")


def test_a_step_out_of_time_keeps_its_results_and_leaves_no_process(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text(HANGS)
    monkeypatch.syspath_prepend(tmp_path)
    received = []
    # The time is up once there is a result, however slow the machine is.
    monkeypatch.setattr(isolation, "monotonic", lambda: 1e6 * len(received))
    with pytest.raises(TaskTimeoutError, match="stopped after 120 s"):
        streamed(__import__("hangs").task, received.append, 120)
    (pid,) = received
    eventually(partial(has_ended, pid))


def test_ctrl_c_ends_the_running_checks_and_starts_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "_MAX_PROCESSES", 1)
    hangs = partial(os.system, f"echo $$ > {(file := tmp_path / 'pid')}; exec sleep 60")
    with suppress(KeyboardInterrupt), TaskPool() as pool:
        running, waiting = (pool.submit(pool.isolated, hangs) for _ in range(2))
        eventually(lambda: file.exists() and file.read_text())
        raise KeyboardInterrupt
    assert (type(running.exception()), waiting.cancelled()) == (TaskTimeoutError, True)
    eventually(partial(has_ended, int(file.read_text())))


def test_a_doctor_that_is_killed_leaves_no_process(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    code = (
        "import hangs; from dfbnet.export.doctor.isolation import streamed; "
        "streamed(hangs.task, lambda pid: print(pid, flush=True), 600)"
    )
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as doctor:
        pid = int(doctor.stdout.readline())
        doctor.kill()
    eventually(partial(has_ended, pid))


def test_exit_ratios_are_imposed_exactly():
    assert Counter(full_queue.imposed_exits((0.7, 0.3), 100)) == {0: 70, 1: 30}


def test_an_untrained_network_has_no_dead_layer():
    images = torch.randn(2, 3, 224, 224)
    weights = networks.untrained(Network("resnet18", 64), images, classes=4).state_dict()
    assert {bool(weights[name].any()) for name in weights if "weight" in name} == {True}
