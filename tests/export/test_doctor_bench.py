"""The steps of `dfbnet doctor --bench` in this process, on tiny networks, and its file."""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from dfbnet.engines.backends.decoding import codec
from dfbnet.engines.bundle.files import sha256_of
from dfbnet.engines.child_process import ChildError
from dfbnet.engines.errors import BackendError, DfbnetError
from dfbnet.engines.evaluation import full_queue
from dfbnet.engines.evaluation.timing import Effort, time_interleaved
from dfbnet.export.doctor import bench, bundles, examination, isolation, networks, workloads
from dfbnet.export.doctor.bench import BenchRequest, run_bench
from dfbnet.export.doctor.images import synthetic_images
from dfbnet.export.doctor.isolation import TaskTimeoutError
from dfbnet.export.doctor.report import CostTable, NetworkCost
from dfbnet.export.doctor.step_names import Step
from dfbnet.export.doctor.steps import cascade, costs, decoding, job, optimize, server, subject
from dfbnet.export.doctor.steps.context import StepContext
from dfbnet.export.doctor.workloads import Network
from dfbnet.export.optimizer import pipeline
from gpu_forecast import read_costs
from standin import can_decode

SMALL, MODEL = Network("test_resnet", 16), Network("test_resnet", 32)
ONE_ROUND = Effort(seconds=0, rounds=1)
ROW = NetworkCost(network="resnet50", size=224, int8=False, batch=1, ms=2)
TABLE = CostTable(backend="torch", precision="fp32", verdict="ok", networks=(ROW,))


@pytest.fixture
def driver_library():
    return "cuda-bindings"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.json"


@pytest.fixture
def shown():
    return []


@pytest.fixture
def run_here(monkeypatch, tmp_path, out, shown):
    """Without child processes, which would not have the stand-in."""

    def here(task, *arguments):
        try:
            return task(*arguments)
        except DfbnetError as error:
            raise error if isinstance(error, ChildError) else ChildError(str(error)) from None

    monkeypatch.setattr(isolation.TaskPool, "isolated", lambda _, task: here(task))
    monkeypatch.setattr(bench, "streamed", lambda task, receive, _: here(task, receive))
    monkeypatch.setattr(bench, "STEP_SECONDS", 1e6)
    monkeypatch.setattr(isolation, "_MAX_PROCESSES", 1)
    # A step changes these for its process.
    monkeypatch.setattr(tempfile, "tempdir", tempfile.gettempdir())
    monkeypatch.setenv("TMPDIR", tempfile.gettempdir())
    monkeypatch.setenv("DFBNET_CACHE", os.environ["DFBNET_CACHE"])

    monkeypatch.setattr(
        workloads, "PREPROCESSING", workloads.PREPROCESSING.model_copy(update={"size": 32})
    )
    monkeypatch.setattr(workloads, "MODEL", MODEL)
    monkeypatch.setattr(workloads, "BRANCH", SMALL)
    monkeypatch.setattr(workloads, "CANDIDATES", (SMALL, replace(MODEL, int8=True)))
    monkeypatch.setattr(bundles, "MAX_BATCH", 2)
    monkeypatch.setattr(subject, "IMAGE_SIZE", (96, 80))
    monkeypatch.setattr(decoding, "SIZES", ((96, 80), (300, 200)))
    monkeypatch.setattr(decoding, "_SECONDS", 0.001)
    monkeypatch.setattr(decoding, "_ROUNDS", 1)
    monkeypatch.setattr(job, "STEADY", Effort(seconds=0.001, rounds=1))
    monkeypatch.setattr(server, "_TURN_SECONDS", 0)
    monkeypatch.setattr(server, "_WARM_UP_SECONDS", 0)
    monkeypatch.setattr(subject, "IMAGE_COUNT", 30)
    monkeypatch.setattr(full_queue, "_BATCHES_ON_GPU", 4)
    monkeypatch.setattr(full_queue, "_IMAGES_ON_CPU", 8)
    monkeypatch.setattr(costs, "_LAUNCHES_ON_GPU", 1)
    monkeypatch.setattr(cascade, "_REPEATS", 1)
    for module in (full_queue, cascade, costs, job):
        monkeypatch.setattr(
            module,
            "time_interleaved",
            lambda *given, **_: time_interleaved(*given, effort=ONE_ROUND),
        )

    def run(*only, bundle=None, data=None, backend="auto", device=None):
        request = BenchRequest(bundle, data, [*map(Step, only)], backend, device, out)
        return run_bench(request, Path(tempfile.mkdtemp(dir=tmp_path)), shown.append)

    return run


@pytest.fixture
def own_images(tmp_path, pixels):
    (folder := tmp_path / "images").mkdir()
    for number, image in enumerate(pixels[:20]):
        Image.fromarray(image).save(folder / f"{number}.png")
    (folder / "broken.jpg").write_bytes(b"\xff\xd8\xff no image")
    return folder


@pytest.fixture
def shallow_networks(monkeypatch):
    """Tracing, and fp16 on the stand-in, take seconds even for timm's smallest networks."""

    def seeded(_, classes):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, classes))

    monkeypatch.setattr(networks, "seeded", seeded)


def verdicts(report):
    return {step.value: result.verdict for step, result in report.steps.items()}


@pytest.mark.slow
def test_on_a_gpu_the_best_back_end_is_timed_with_no_checks(gpu, run_here, shallow_networks, shown):
    report, problems = run_here("costs", "cascade")
    assert (report.device, problems, report.agreement) == (0, (), ())
    rows = [(row.size, row.int8, row.batch, row.ms > 0) for row in report.costs.networks]
    assert rows == [(16, False, 32, True), (32, True, 32, True)]
    (timed,) = report.benchmarks
    assert (timed.backend, timed.precision, timed.cuda_graphs) == ("tensorrt", "fp16", True)
    assert timed.imposed_exit_ratios == pytest.approx((0.57, 0.43), abs=0.03)
    loads = [(item.batch, item.full_queue, item.speedup_over_int8 > 0) for item in timed.timings]
    assert loads == [(1, False, True), (bundles.MAX_BATCH, True, True)]
    assert "says nothing of accuracy" in "\n".join(shown)


@pytest.mark.slow
@can_decode
def test_a_back_end_that_fails_is_skipped_and_torch_does_the_steps(gpu, run_here, shallow_networks):
    gpu.compute_capability, gpu.onnxruntime_loads_cuda = (9, 0), False
    report, _ = run_here("costs", "cascade", "job")
    assert verdicts(report) == {"costs": "ok", "cascade": "ok", "job": "ok"}
    assert (report.costs.backend, [row.int8 for row in report.costs.networks]) == ("torch", [False])
    assert [item.int8_ms for item in report.benchmarks[0].timings] == [None, None]
    assert [(row.setup.backend, row.decode_on) for row in report.job] == [
        ("torch", "auto"),
        ("torch", "cpu"),
    ]
    assert report.job[1].end_to_end.after.gpu_decoded == 0


@can_decode
def test_the_gpus_decoder_is_timed_and_its_distance_is_measured(gpu, run_here):
    rows = run_here("decoding")[0].decoding
    assert [row.photos for row in rows] == [
        "8 synthetic JPEGs of 96x80",
        "8 synthetic JPEGs of 300x200",
    ]
    assert all(row.gpu_per_second and row.gpu_share == 1 for row in rows)
    gpu.upsamples_crudely = True
    assert rows[0].gpu_distance < run_here("decoding")[0].decoding[0].gpu_distance


def test_a_missing_library_skips_only_its_own_step_or_column(gpu, run_here, monkeypatch, shown):
    def missing():
        raise BackendError("nvImageCodec did not load")

    monkeypatch.setattr(codec, "import_nvimgcodec", missing)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    report, problems = run_here("server", "decoding")
    assert (verdicts(report), problems) == ({"server": "skipped", "decoding": "ok"}, ())
    assert "fastapi" in report.steps["server"].reason
    assert [(row.cpu_per_second > 0, row.gpu_per_second) for row in report.decoding] == [
        (True, None)
    ] * 2
    assert "nvImageCodec did not load" in "\n".join(shown)


@pytest.mark.slow
def test_the_users_bundle_is_timed_on_their_images_and_unchanged(
    gpu, run_here, own_bundle, own_images, shown
):
    def contents():
        return {path: path.is_file() and sha256_of(path) for path in own_bundle.rglob("*")}

    before = contents()
    report, problems = run_here("costs", "cascade", bundle=own_bundle, data=str(own_images))
    assert (problems, contents()) == ((), before)
    setup = report.benchmarks[0].setup
    # TensorRT is the back end that writes into a bundle.
    assert (setup.backend, setup.weights, setup.is_imposed) == ("tensorrt", "own", False)
    assert setup.photos == "20 of your images"
    assert [row.network for row in report.costs.networks][:-1] == [f"segment {n}" for n in "123"]
    assert "accuracy" not in "\n".join(shown)


@pytest.mark.slow
def test_the_server_is_loaded_beside_its_full_model(run_here, bundle, monkeypatch):
    # The user's own settings for a server must not reach these two.
    monkeypatch.setenv("DFBNET_API_KEY", "secret")
    report, problems = run_here("server", bundle=bundle, device="cpu")
    cascade, full = report.server.cascade, report.server.full_model
    assert (problems, cascade.refused, full.refused, report.server.rounds) == ((), 0, 0, 3)
    assert full.early_exit_rate == 0 < cascade.early_exit_rate < 1


@pytest.mark.slow
def test_optimize_reports_its_stages_and_leaves_nothing_in_the_cache(run_here, monkeypatch):
    cache = Path(os.environ["DFBNET_CACHE"])
    before = set(cache.rglob("*"))
    monkeypatch.setattr(workloads, "TO_OPTIMIZE_ON_CPU", (MODEL, SMALL))
    monkeypatch.setattr(optimize, "_IMAGE_SIZE", (96, 80))
    monkeypatch.setattr(optimize, "_IMAGE_COUNT", 100)

    def stop(*_):
        raise TaskTimeoutError("it was stopped")

    monkeypatch.setattr(pipeline, "KINDS", (stop,))
    report, problems = run_here("optimize", backend="torch", device="cpu")
    assert (verdicts(report), problems) == ({"optimize": "partial"}, ())
    assert [*report.optimize.stage_seconds] == ["Scoring the sample"]
    assert set(cache.rglob("*")) == before


def test_networks_that_do_not_fit_in_the_time_are_left_out(run_here, monkeypatch, shown):
    monkeypatch.setattr(workloads, "CANDIDATES", (SMALL, MODEL))
    monkeypatch.setattr(StepContext, "seconds_left", lambda _: 0)
    report, problems = run_here("costs", backend="torch", device="cpu")
    assert ([row.size for row in report.costs.networks], problems) == ([SMALL.size], ())
    assert (report.costs.verdict, verdicts(report)) == ("ok", {"costs": "partial"})
    assert "no time for the last 1" in "\n".join(shown)


def test_a_row_is_printed_and_saved_at_once_and_outlives_a_failure(
    run_here, monkeypatch, out, shown
):
    def step(context, publish):
        publish(TABLE)
        assert "resnet50" in shown[-1]
        assert json.loads(out.read_text())["steps"]["costs"]["verdict"] == "partial"
        raise DfbnetError("it broke")

    monkeypatch.setattr(costs, "run", step)
    report, problems = run_here("costs", "decoding", device="cpu")
    assert verdicts(report) == {"costs": "failed", "decoding": "ok"}
    assert (problems, report.costs.networks) == (("the step costs failed",), (ROW,))
    # An earlier run's failure stays in the file, and is not this run's.
    report, problems = run_here("decoding", device="cpu")
    assert (report.problems, problems) == (("the step costs failed",), ())


def test_a_later_run_adds_to_the_file_which_a_forecast_reads(run_here, monkeypatch, out, bundle):
    monkeypatch.setattr(costs, "run", lambda _, publish: publish(TABLE))
    first, _ = run_here("cascade", bundle=bundle, device="cpu")
    report, _ = run_here("costs", device="cpu")
    assert (report.benchmarks, report.costs) == (first.benchmarks, TABLE)
    saved = json.loads(out.read_text())
    assert saved == json.loads(report.model_dump_json())
    assert saved["benchmarks"][0]["timings"][0]["speedup"] > 0
    read_costs(str(out), "resnet50")


def test_with_no_only_every_step_runs_and_then_the_checks(run_here, monkeypatch, bundle_in):
    ran = []
    monkeypatch.setattr(bench, "run_step", lambda step, *_: ran.append(step))
    monkeypatch.setattr(bench, "examine", partial(bench.examine, precisions=["fp32"]))

    def copy_bundle(precision, out):
        ran.append("checks")
        shutil.copytree(bundle_in[precision], out)

    monkeypatch.setattr(examination, "export_for_checks", copy_bundle)
    report, _ = run_here(device="cpu")
    assert ran == [*Step, "checks"]
    assert [check.verdict for check in report.agreement] == ["skipped", "ok", "ok"]


@pytest.mark.parametrize("content", ["", "notes", "[1]", '{"costs": 1}', '{"format": "other"}'])
def test_a_file_that_is_not_ours_is_left_alone(run_here, out, content):
    out.write_text(content)
    with pytest.raises(DfbnetError, match="is not from `dfbnet doctor --bench`"):
        run_here("decoding")
    assert out.read_text() == content


def test_results_for_other_hardware_are_not_mixed_in(gpu, run_here, monkeypatch, out):
    monkeypatch.setattr(costs, "run", lambda _, publish: publish(TABLE))
    run_here("costs")
    before = out.read_text()
    with pytest.raises(DfbnetError, match="has results for Stand-in, not the CPU"):
        run_here("costs", device="cpu")
    assert out.read_text() == before


def test_synthetic_images_differ_and_have_a_cameras_bytes(tmp_path):
    files = synthetic_images((1080, 1080), 2, tmp_path).files
    bits = np.array([8 * file.stat().st_size / 1080**2 for file in files])
    assert ((bits > 1.5) & (bits < 3.5)).all()
    assert files[0].read_bytes() != files[1].read_bytes()
