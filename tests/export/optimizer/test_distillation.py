"""What a branch learns from: inner layers, the model's embedding, and views, within a budget."""

import logging
import math
import re

import onnx
import pytest
import torch
from colours import PREPROCESSING, STATED, convolutional, normalised
from torch import nn

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.images.digests import seen_images
from dfbnet.export.optimizer import comparison, search, training_budget
from dfbnet.export.optimizer.candidates.pooled_layers import with_pooled_layers
from dfbnet.export.optimizer.candidates.student import Student
from dfbnet.export.optimizer.candidates.views import random_views
from dfbnet.export.optimizer.forks import tapped_model
from dfbnet.export.optimizer.inputs import open_inputs
from dfbnet.export.optimizer.runner import Runner
from dfbnet.export.optimizer.scores import Scorer
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.training_budget import TrainingBudget
from dfbnet.models.loaders.onnx_files import describe_onnx
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.torch_files import describe_module
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.onnx_graph import OnnxGraph


@pytest.fixture(autouse=True)
def cheap_small_network(costs, only_small, caplog):
    costs.by_word["small"] = 0.05
    caplog.set_level(logging.INFO, "dfbnet")


@torch.no_grad()
def test_a_head_is_given_the_means_of_inner_layers(photos):
    body, images = convolutional(depth=3, classes=3, seed=0)[:-1], normalised(photos[:5])
    pooled = with_pooled_layers(capture(body, images, "body"), images)
    inner = [body[:end](images).mean(dim=(2, 3)) for end in (2, 4, 6)]
    torch.testing.assert_close(pooled(images), torch.cat([body(images), *inner], dim=1))


@pytest.mark.parametrize("form", ["module", pytest.param("onnx", marks=pytest.mark.slow)])
@torch.no_grad()
def test_the_embedding_is_what_the_last_layer_reads(form, network, photos, tmp_path):
    model, images = nn.Sequential(network, nn.Softmax(dim=1)).eval(), normalised(photos[:5])
    source = describe_module(model, PreprocessingOptions(**PREPROCESSING))
    if form == "onnx":
        path = tmp_path / "model.onnx"
        torch.onnx.export(model, (images,), path, dynamic_shapes=[{0: "batch"}])
        source = describe_onnx(
            "colours", OnnxGraph(onnx.load(path)), PreprocessingOptions(**PREPROCESSING)
        )
    logits, embedding = tapped_model(Teacher(source), ()).parts(images)
    torch.testing.assert_close(embedding, network[:-1](images))
    torch.testing.assert_close(logits.softmax(dim=1), model(images))


def test_a_view_is_a_crop_of_its_image_and_half_are_mirrored():
    torch.manual_seed(0)
    left_to_right = torch.linspace(0, 1, 64).expand(400, 1, 64, 64)
    views = random_views(left_to_right, closest=0.5)[:, 0, 0]
    widths = views[:, -1] - views[:, 0]
    assert 0.4 < widths.abs().min() < 0.5 < 0.99 < widths.abs().max() <= 1
    assert (widths < 0).float().mean() == pytest.approx(0.5, abs=0.1)
    # A ramp stays straight, so no part of a view lies outside the image.
    assert views[:, 1:-1].diff().diff().abs().max() < 1e-4


@pytest.mark.parametrize(
    ("minutes", "images", "work", "views", "seconds"),
    [
        # MobileNetV4 gets all its epochs, DINOv2-small fewer, and a large sample more views.
        (None, 1000, 2e8, 12_000, math.inf),
        (None, 1000, 6e9, 3857, math.inf),
        (None, 10_000, 2e8, 45_000, math.inf),
        (10, 10_000, 2e8, 120_000, 300),
        (0, 9000, 2e8, 108_000, 0),
    ],
)
def test_no_clock_limits_training_unless_minutes_are_given(minutes, images, work, views, seconds):
    schedule = TrainingBudget.of(minutes, 12, on_gpu=False).schedule(images, 0.5, work, 17e9)
    assert (schedule.views, schedule.seconds, schedule.is_scored) == (views, seconds, False)


def test_the_exit_of_a_large_model_trains_for_longer():
    assert TrainingBudget.of(None, 12, on_gpu=False).schedule(1000, 1, 6e9, 80e9).views == 9143


def test_a_gpu_has_time_for_the_model_to_score_many_more_views(monkeypatch):
    monkeypatch.setattr(training_budget, "_PATIENCE", 25)
    schedule = TrainingBudget.of(None, 12, on_gpu=True).schedule(1000, 1, 6e9, 81e9)
    assert schedule.is_scored
    assert schedule.views > 5 * 12_000


@pytest.mark.parametrize("minutes", [-1, float("nan"), float("inf")])
def test_a_budget_that_is_no_time_is_refused(run_job, minutes):
    with pytest.raises(DfbnetError, match="--train-minutes: Input should be"):
        run_job(train_minutes=minutes)


@pytest.mark.slow
def test_with_time_to_spare_the_model_scores_the_views(run_job, monkeypatch, caplog):
    monkeypatch.setattr(training_budget, "_PATIENCE", 8)
    result = run_job(epochs=1, train_minutes=100)
    # Eight passes over the 113 images that are not held out, in whole batches.
    assert "on 928 views of 113 images, each scored by the model" in caplog.text
    (tuned,) = (item for item in result.tried if item.description.endswith("fine-tuned"))
    assert tuned.agreement > 0.9
    assert len(re.findall(r"; about \d+ (s|min) left", caplog.text)) == 4


@pytest.mark.slow
def test_a_batch_with_more_flagged_images_weighs_more(run_job, monkeypatch):
    weights, loss = [], Student.loss

    def noting(student, source, wanted, importance, embeddings):
        weights.append(importance.mean().item())
        return loss(student, source, wanted, importance, embeddings)

    monkeypatch.setattr(Student, "loss", noting)
    monkeypatch.setattr(training_budget, "_PATIENCE", 1)
    run_job(labels=list("rgb"), flag="g=0.2", min_recall=0.8, epochs=4, train_minutes=100)
    assert min(weights) < 0.98 < 1.02 < max(weights)


@pytest.mark.slow
def test_the_clock_ends_a_run_of_more_passes_than_there_is_time_for(run_job, caplog):
    assert run_job(epochs=10**9, train_minutes=0.01).certificate
    assert re.search(r"fine-tuned on \d+ views of 113 images$", caplog.text, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(("minutes", "tested"), [(None, 120), (0, 200)])
def test_the_proof_has_no_image_that_training_saw(run_job, monkeypatch, caplog, minutes, tested):
    for module in (comparison, search):
        monkeypatch.setattr(module, "MOST_COMPARED", 100)
    result = run_job(max_disagreement=0.5, epochs=1, train_minutes=minutes)
    bundle = Bundle.open(result.bundle)
    # Each image is known by its pixels and by its file.
    seen = len(seen_images(bundle.path(bundle.manifest.checkpoint))) // 2
    assert (result.certificate.tested, seen) == (tested, 300 - tested)
    assert ("views of 155 images" in caplog.text) == (minutes is None)


@pytest.mark.slow
def test_kept_scores_serve_a_sample_that_has_grown(run_job, folder, tmp_path, monkeypatch):
    (fewer := tmp_path / "fewer").mkdir()
    for path in sorted(folder.glob("*.png"))[:200]:
        (fewer / path.name).symlink_to(path)
    job = {"keep_scores": tmp_path / "scores", "train_minutes": 0, "precision": "fp32"}
    run_job(data=fewer, **job)
    of_the_model, run = [], Runner.run

    def counting(*given):
        rows = run(*given)
        # Its logits, two forks' features and its embedding.
        of_the_model.extend(rows if rows.shape[1] == 3 + 3 * 12 else ())
        return rows

    monkeypatch.setattr(Runner, "run", counting)
    assert run_job(**job).certificate.sample_size == 300
    # Two more show that the back end works.
    assert len(of_the_model) == 100 + 2

    (tmp_path / "scores/scores.sqlite").write_text("damaged" * 100)
    with pytest.raises(DfbnetError, match=r"scores\.sqlite: .* can be deleted"):
        run_job(**job)


def test_kept_scores_are_not_those_of_another_order_of_channels(network, folder, tmp_path):
    def top_classes(channels):
        options = {"backend": "torch", "device": "cpu", "keep_scores": tmp_path / "scores"}
        settings = OptimizerSettings(
            network, folder, tmp_path / "b", channels=channels, **options, **STATED
        )
        with open_inputs(settings) as inputs:
            runner = Runner(inputs.targets[0], inputs.sample, inputs.pixels, inputs.work.scratch)
            (logits,) = Scorer(runner, inputs.teacher, inputs.work).logits(range(30))
        return logits.argmax(dim=1)

    # Red and blue change places.
    assert top_classes("bgr").equal(2 - top_classes("rgb"))
