"""Where training's pixels and scores come from, and the precision that it runs in."""

import logging
import shutil
import threading
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from colours import PREPROCESSING, normalised
from torch import nn

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.export.optimizer import pixel_store
from dfbnet.export.optimizer.candidates import distillation
from dfbnet.export.optimizer.candidates.student import Student
from dfbnet.export.optimizer.pixel_store import PixelStore
from dfbnet.export.optimizer.scores import Scorer
from dfbnet.models import dataset
from dfbnet.models.dataset import Images
from dfbnet.models.tracing import onnx_operator
from dfbnet.models.training.precision import MixedPrecision

IMAGE_BYTES = 32 * 32 * 3


@pytest.fixture(autouse=True)
def cheap_small_network(costs, only_small, caplog):
    costs.by_word["small"] = 0.05
    caplog.set_level(logging.INFO, "dfbnet")


@pytest.fixture
def decodes(monkeypatch):
    """How often each file was decoded for a network."""
    counts, to_pixels = Counter(), dataset.to_pixels

    def counting(path, *others, **options):
        counts[path] += 1
        return to_pixels(path, *others, **options)

    monkeypatch.setattr(dataset, "to_pixels", counting)
    return counts


@pytest.fixture
def images(folder):
    return Images(
        [folder / f"{number}.png" for number in range(10)], Preprocessing(**PREPROCESSING)
    )


@pytest.mark.slow
def test_the_model_the_candidates_and_training_share_one_decoding(run_job, decodes, caplog):
    run_job(epochs=2, train_minutes=100)
    assert "fine-tuned on" in caplog.text
    assert (len(decodes), max(decodes.values())) == (300, 1)


@pytest.mark.parametrize("limit", ["size", "free space"])
def test_images_past_the_limit_are_decoded_again(
    images, photos, decodes, tmp_path, monkeypatch, limit
):
    if limit == "size":
        monkeypatch.setattr(pixel_store, "_MOST_BYTES", 4 * IMAGE_BYTES)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=8 * IMAGE_BYTES))
    with closing(PixelStore(images, tmp_path)) as store:
        for numbers in ([9, 2, 2, 0, 4], range(10), [3, 9]):
            np.testing.assert_array_equal(store.read(numbers), photos[list(numbers)])
        assert [decodes[path] for path in images.paths] == [1, 1, 1, 1, 2, 1, 1, 1, 1, 3]
        # No other user can open a file with no name, and no kill can leave it behind.
        assert list(tmp_path.iterdir()) == []


def test_a_disk_that_fills_up_costs_only_time(images, photos, tmp_path, monkeypatch):
    full = open("/dev/full", "r+b", buffering=0)  # noqa: SIM115, PTH123
    monkeypatch.setattr(pixel_store, "TemporaryFile", lambda **_: full)
    with closing(PixelStore(images, tmp_path)) as store:
        for _ in range(2):
            np.testing.assert_array_equal(store.read(range(10)), photos[:10])


def test_every_core_decodes(images, photos, tmp_path, monkeypatch):
    together, to_pixels = threading.Barrier(5, timeout=60), dataset.to_pixels

    def in_fives(*arguments, **options):
        together.wait()
        return to_pixels(*arguments, **options)

    monkeypatch.setattr(dataset, "to_pixels", in_fives)
    monkeypatch.setattr(pixel_store, "usable_cores", lambda: 5)
    with closing(PixelStore(images, tmp_path)) as store:
        np.testing.assert_array_equal(store.read(range(10)), photos[:10])


@pytest.mark.slow
def test_the_gpu_scores_the_views_of_an_onnx_model(
    stand_in, run_job, network, photos, tmp_path, monkeypatch
):
    def noting(student, features, wanted, *others, loss=Student.loss):
        # The last launch was of these very views.
        expected = network(normalised(fake_gpu.launches[-1].rows)).detach().softmax(dim=1)
        scores = wanted.logits.exp()[:, wanted.column_of]
        torch.testing.assert_close(scores, expected, atol=0.02, rtol=0)
        steps.append(len(on_the_cpu))
        return loss(student, features, wanted, *others)

    def in_pytorch(*arguments, run=onnx_operator._run):
        on_the_cpu.append(None)
        return run(*arguments)

    model, on_the_cpu, steps = tmp_path / "model.onnx", [], []
    torch.onnx.export(network, (normalised(photos[:2]),), model, dynamic_shapes=[{0: "batch"}])
    fake_gpu = stand_in("cuda-bindings")
    monkeypatch.setattr(onnx_operator, "_run", in_pytorch)
    monkeypatch.setattr(Student, "loss", noting)
    run_job(model=model, backend="onnxruntime", epochs=1, train_minutes=100)
    assert steps == steps[:1] * 4


@pytest.mark.slow
def test_a_view_that_the_model_cannot_score_does_not_end_the_training(run_job, monkeypatch, caplog):
    def overflowing(scorer, *arguments, score=Scorer.score_pixels):
        outputs = score(scorer, *arguments)
        for part in outputs:
            part[0] = torch.nan
        return outputs

    monkeypatch.setattr(Scorer, "score_pixels", overflowing)
    run_job(epochs=1, train_minutes=100)
    assert "each scored by the model" in caplog.text


@pytest.mark.parametrize(
    ("device", "capability", "dtype", "scales"),
    [
        ("cuda:1", (8, 9), torch.bfloat16, False),
        ("cuda:1", (7, 5), torch.float16, True),
        ("cpu", None, None, False),
    ],
)
def test_a_gpu_trains_in_the_half_precision_that_it_has(
    monkeypatch, device, capability, dtype, scales
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", {torch.device(device): capability}.get)
    monkeypatch.setattr(torch, "autocast", lambda _, dtype, enabled: dtype if enabled else None)
    monkeypatch.setattr(torch, "GradScaler", lambda _, enabled: enabled)
    precision = MixedPrecision(torch.device(device))
    assert (precision.autocast(), precision.scaler) == (dtype, scales)


@pytest.mark.slow
@pytest.mark.parametrize("has_the_kernels", [True, False])
def test_a_branch_trains_in_mixed_precision_if_it_can_and_its_loss_never_does(
    run_job, monkeypatch, has_the_kernels
):
    def watch(module, _):
        if isinstance(module, nn.Linear):
            assert not torch.is_autocast_enabled("cpu")
        elif module is students[-1].body:
            modes.append(torch.is_autocast_enabled("cpu"))
            if modes[-1] and not has_the_kernels:
                raise RuntimeError("expected scalar type Float but found BFloat16")

    def start(student, *parts, init=Student.__init__):
        init(student, *parts)
        students.append(student)
        for module in student.modules():
            hooks.append(module.register_forward_pre_hook(watch))

    def price(*arguments, as_usual=distillation.Context.price):
        while hooks:
            hooks.pop().remove()
        return as_usual(*arguments)

    modes, students, hooks = [], [], []
    monkeypatch.setattr(Student, "__init__", start)
    monkeypatch.setattr(distillation.Context, "price", price)
    monkeypatch.setattr(distillation, "MixedPrecision", lambda cpu: MixedPrecision(cpu, True))
    result = run_job(epochs=1, train_minutes=100)
    assert modes == ([True] * 4 if has_the_kernels else [True] + [False] * 4)
    (tuned,) = (item for item in result.tried if item.description.endswith("fine-tuned"))
    assert tuned.agreement > 0.9
