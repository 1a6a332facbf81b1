"""What the chain asks of a GPU, as the stand-in saw it."""

from contextlib import closing

import numpy as np
import pytest
import torch

from dfbnet.engines import BackendError, Classifier
from dfbnet.engines.backends.devices.cuda import gpu_buckets
from dfbnet.engines.backends.selection import BACKENDS
from dfbnet.engines.model import Model
from helpers import MAX_BATCH, forcing


@pytest.fixture(params=BACKENDS)
def chain(request, gpu, bundle):
    with closing(Model.load(bundle, backend=request.param).chain) as chain:
        gpu.forget()
        yield chain


def test_only_pixels_go_up_and_only_scores_come_down(gpu, chain, pixels):
    rows = chain.complete(pixels, [forcing(index % 4) for index in range(len(pixels))])
    assert sum(gpu.uploaded) == sum(image.nbytes for image in pixels)
    assert sum(gpu.downloaded) == sum(scores.nbytes for row in rows for scores in row.scores)


def test_a_segment_never_runs_for_a_row_that_has_left(gpu, chain, checkpoint, pixels):
    outcomes = [0, 2, 0, 1, 0, 0, 1, 2]
    chain.complete(pixels[:8], [forcing(outcome) for outcome in outcomes])

    network = checkpoint.network
    with torch.no_grad():
        first = network.stages[0](network.normalise(torch.from_numpy(np.array(pixels[:8]))))
        forks = [first.numpy(), network.stages[1](first).numpy()]
    assert len(gpu.launches) == 3
    for launch, features, survivors in zip(
        gpu.launches[1:], forks, ([1, 3, 6, 7], [1, 7]), strict=True
    ):
        seen = [np.abs(features - row).max(axis=(1, 2, 3)).argmin() for row in launch.rows]
        assert sorted(seen) == survivors


def test_nothing_runs_after_the_last_row_has_left(gpu, chain, pixels):
    chain.complete(pixels[:5], [forcing(0)] * 5)
    assert [len(launch.rows) for launch in gpu.launches] == [8]


def test_rows_that_all_go_on_are_not_copied(gpu, chain, pixels):
    chain.complete(pixels[:MAX_BATCH], [forcing(3)] * MAX_BATCH)
    assert (gpu.copied, gpu.waits) == ([], 3)


def test_a_device_error_fails_every_waiting_row_and_all_later_ones(gpu, chain, pixels):
    gpu.has_failed = True
    rows = chain.complete(pixels, [forcing(3)] * len(pixels))
    gpu.has_failed = False
    for row in (*rows, *chain.complete(pixels[:1], [forcing(0)])):
        with pytest.raises(BackendError, match="ILLEGAL_ADDRESS"):
            row.answer()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_segment_is_one_graph_launch(gpu, bundle, pixels, backend):
    with Classifier.load(bundle, backend=backend) as classifier:
        batches = classifier._model.chain.workspace.batches
        assert len(gpu.graphs) == sum(len(gpu_buckets(batch)) for batch in batches)
        gpu.forget()
        classifier.classify(pixels[:3], forcing(3))
        assert gpu.graph_launches == len(gpu.launches) == 3


def test_buckets():
    assert [gpu_buckets(size) for size in (1, 2, 8, 12)] == [
        *((1,), (1, 2), (1, 2, 4, 8), (1, 2, 4, 8, 12))
    ]


def test_auto_takes_tensorrt(gpu, bundle):
    with Classifier.load(bundle) as classifier:
        assert (classifier.backend, classifier.device) == ("tensorrt", "cuda:0 (Stand-in)")


def test_auto_says_why_it_passed_over_a_back_end(gpu, bundle, monkeypatch, caplog):
    monkeypatch.setitem(BACKENDS, "tensorrt", "no_such_module:Backend")
    gpu.onnxruntime_loads_cuda = False
    with Classifier.load(bundle) as classifier:
        assert (classifier.backend, classifier.device) == ("torch", "cuda:0 (Stand-in)")
    assert "tensorrt on GPU 0: No module named" in caplog.text
    assert "onnxruntime on GPU 0: ONNX Runtime's CUDA provider did not load" in caplog.text


def test_a_named_back_end_does_not_fall_back_to_the_cpu(gpu, bundle):
    gpu.onnxruntime_loads_cuda = False
    with pytest.raises(BackendError, match="CUDA provider did not load"):
        Classifier.load(bundle, backend="onnxruntime")


def test_a_gpu_that_is_not_there_is_refused(gpu, bundle):
    with pytest.raises(BackendError, match="there is no GPU 1"):
        Classifier.load(bundle, device=1)


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", "0"), ("fp16", "1")])
def test_onnxruntime_keeps_fp32_exact_and_fp16_on_tensor_cores(gpu, bundle_in, precision, allowed):
    Classifier.load(bundle_in[precision], backend="onnxruntime").close()
    assert gpu.onnxruntime_tf32 == allowed


def test_the_torch_back_end_restores_the_hosts_settings(gpu, bundle):
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision
    conv.fp32_precision, matmul.fp32_precision = "ieee", "tf32"
    try:
        Classifier.load(bundle, backend="torch").close()
        assert matmul.fp32_precision == "tf32"
    finally:
        conv.fp32_precision, matmul.fp32_precision = before
