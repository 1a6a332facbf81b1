"""`dfbnet doctor` as a program on this machine, with each check in a process of its own."""

import json
import subprocess
import sys

import pytest

from dfbnet.engines.backends.selection import no_gpu_reason
from dfbnet.engines.bundle.manifest import QUANTISED
from helpers import run


@pytest.mark.slow
def test_it_needs_no_fastapi_and_checks_every_precision():
    code = "import sys; sys.modules['fastapi'] = None; from dfbnet.cli import main; main()"
    command = [sys.executable, "-c", code, "doctor", "--device", "cpu", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["device"], report["problems"]) == ("cpu", [])
    assert report["versions"]["torch"]
    # Release 5f0f3d1 printed these.
    assert {"gpu", "gpu_obstacle", "backend_obstacles", "benchmarks", "costs"} <= report.keys()
    ran = [check for check in report["agreement"] if check["verdict"] == "ok"]
    assert all(0 < check["difference"] <= check["tolerance"] for check in ran)
    assert {(check["backend"], check["precision"]) for check in ran} == {
        *(("onnxruntime", precision) for precision in ("fp32", "fp16", *QUANTISED)),
        *(("torch", precision) for precision in ("fp32", "fp16")),
    }


@pytest.mark.slow
@pytest.mark.skipif(not no_gpu_reason(), reason="needs a machine with no GPU")
def test_a_gpu_that_was_asked_for_and_is_not_there_is_a_problem():
    assert "Problem: cannot use GPU 0" in run("dfbnet", "doctor", "--device", 0, status=1).stdout


@pytest.mark.slow
def test_a_step_alone_prints_one_document_and_saves_the_same(bundle, tmp_path):
    given = "--only", "costs", "--device", "cpu", "--out", (out := tmp_path / "results.json")
    done = run("dfbnet", "doctor", "--bench", bundle, *given, "--json")
    assert (report := json.loads(done.stdout)) == json.loads(out.read_text())
    assert (report["steps"]["costs"]["verdict"], report["agreement"]) == ("ok", [])
    assert "segment 1" in done.stderr


def test_the_options_of_bench_need_it():
    assert "are for --bench" in run("dfbnet", "doctor", "--only", "job", status=1).stderr
