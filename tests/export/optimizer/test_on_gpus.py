"""`optimize` on the stand-in's GPUs: the back end, the precision and the device that it takes."""

from types import SimpleNamespace

import pytest
import torch

from dfbnet.engines import Classifier
from dfbnet.engines.backends.selection import BACKENDS
from dfbnet.export.optimizer import inputs, teacher
from dfbnet.export.optimizer.summary import summarise_optimize


@pytest.fixture
def fake_gpu(stand_in):
    return stand_in("cuda-bindings")


@pytest.mark.slow
def test_a_copy_in_fp16_wins_on_a_gpu_where_int8_is_slower(
    fake_gpu, run_job, costs, small_and_copies
):
    costs.by_word |= {"pixels in int8": 0.3, "the model at": 0.2}
    result = run_job()
    assert (result.backend, result.int8_obstacle) == ("tensorrt", None)
    assert (result.precision, result.exits[0].startswith("the model at")) == ("fp16", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "backend", "precision", "int8_obstacle"),
    [
        pytest.param((8, 9), "tensorrt", "int8-branches-fp16", None, id="L4"),
        pytest.param((7, 5), "tensorrt", "fp16", "no int8 for this GPU", id="T4"),
        pytest.param((9, 0), "onnxruntime", "fp16", "int8 needs TensorRT", id="H100"),
        pytest.param((10, 0), "torch", "fp16", "has no int8", id="B200"),
    ],
)
def test_each_gpu_gets_a_bundle_from_a_back_end_that_runs_on_it(
    fake_gpu, run_job, costs, only_small, capability, backend, precision, int8_obstacle
):
    fake_gpu.compute_capability = capability
    costs.by_word |= {"in int8": 0.05, "small": 0.2}
    result = run_job()
    assert (result.backend, result.precision, result.batch_size) == (backend, precision, 32)
    assert result.int8_obstacle == int8_obstacle or int8_obstacle in result.int8_obstacle
    assert "GPUs needed     2.0 for every 10" in summarise_optimize(result)
    with Classifier.load(result.bundle) as classifier:
        assert classifier.backend == result.certificate.backend == backend


@pytest.mark.slow
def test_a_back_end_that_fails_gives_way_to_the_next(fake_gpu, run_job, costs, only_small, caplog):
    fake_gpu.compute_capability, fake_gpu.onnxruntime_loads_cuda = (9, 0), False
    costs.by_word["small"] = 0.05
    assert run_job().certificate.backend == "torch"
    assert "Using torch on GPU 0, since onnxruntime on GPU 0 cannot run" in caplog.text


@pytest.mark.slow
def test_a_back_end_that_fails_only_at_the_export_gives_way_too(fake_gpu, run_job, monkeypatch):
    monkeypatch.setitem(BACKENDS, "tensorrt", "tensorrt:a_build_that_fails")
    result = run_job(max_disagreement=0.001)
    assert (result.backend, result.certificate) == ("onnxruntime", None)


@pytest.mark.parametrize(("device", "place"), [(1, "cuda:1"), ("cpu", "cpu")])
def test_training_and_expect_take_the_device_that_was_named(
    fake_gpu, run_job, monkeypatch, device, place
):
    def stop(model, *_):
        raise LookupError(str(model.device))

    fake_gpu.count = 2
    # The teacher's device is where both run. PyTorch's tracer must still find no driver.
    with_cuda = {**vars(torch), "cuda": SimpleNamespace(is_available=lambda: True)}
    monkeypatch.setattr(teacher, "torch", SimpleNamespace(**with_cuda))
    monkeypatch.setattr(inputs, "check_expected", stop)
    with pytest.raises(LookupError, match=f"^{place}$"):
        run_job(device=device)
