"""attach, export-engines and calibrate in a row, with small models and no download."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.export.exporter import export_bundle
from dfbnet.models.attach.candidate import BranchCandidate
from dfbnet.models.attach.pipeline import attach_exits
from dfbnet.models.attach.plan import rank_plans
from dfbnet.models.attach.summary import summarise
from dfbnet.models.attach.teacher import Teacher
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.networks.network import Normalise
from dfbnet.models.sources.pretrained import Pretrained
from helpers import build_plans, reference_scores, run, save_images, with_real_statistics

RECIPE = Preprocessing(size=32, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))


@pytest.fixture(scope="module")
def photos():
    """Noisy images that are mostly red, green or blue."""
    random = np.random.default_rng(0)
    pixels = random.integers(0, 120, (300, 32, 32, 3), np.uint8)
    pixels[np.arange(300), :, :, np.arange(300) % 3] += random.integers(
        60, 130, (300, 1, 1), np.uint8
    )
    return pixels


@pytest.fixture(scope="module")
def folder(photos, tmp_path_factory):
    return save_images(photos, tmp_path_factory.mktemp("traffic"))


@pytest.fixture(scope="module")
def network(photos):
    """A small timm ResNet that tells the three colours apart."""
    torch.manual_seed(0)
    images = Normalise(RECIPE)(torch.from_numpy(photos))
    network = with_real_statistics(timm.create_model("test_resnet", num_classes=3), images)
    with torch.no_grad():
        features = network.forward_head(network.forward_features(images), pre_logits=True)
        wanted = 6 * torch.eye(3).repeat(100, 1)
        network.fc.weight.copy_(torch.linalg.lstsq(features, wanted, driver="gelsd").solution.T)
        network.fc.bias.zero_()
    return network


@pytest.fixture
def steady_clock(monkeypatch):
    """Time by the number of weights, so that no test depends on the machine's load."""

    def seconds(self, modules, features):
        return [1.0 + sum(w.numel() for w in m.state_dict().values()) for m in modules]

    monkeypatch.setattr(Teacher, "_seconds", seconds)


def original_scores(network, photos):
    with torch.no_grad():
        return network(Normalise(RECIPE)(torch.from_numpy(photos))).softmax(dim=1).numpy()


def test_from_a_users_weights_to_a_certified_bundle(network, photos, folder, tmp_path):
    torch.save({"state_dict": network.state_dict()}, tmp_path / "w.pth")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    timm.models._hub.save_for_hf(network, tmp_path / "small", safe_serialization=True)
    checkpoint, bundle = tmp_path / "model.safetensors", tmp_path / "bundle"
    done = run(
        *("dfbnet", "attach", "test_resnet", "--data", folder, "--out", checkpoint),
        *("--weights", tmp_path / "w.pth", "--labels", tmp_path / "labels.txt"),
        *("--branch-from", tmp_path / "small", "--size", 32, "--resize", 32),
        *("--mean", 0.5, 0.5, 0.5, "--std", 0.25, 0.25, 0.25),
    )
    assert "exit 1: small at" in done.stdout
    assert f"export-engines {checkpoint}" in done.stdout

    export_bundle(checkpoint, bundle, "fp32", max_batch=4, device="cpu")
    with Classifier.load(bundle, main_only=True) as classifier:
        answers = classifier.classify(photos[:30])
    assert [answer.label for answer in answers[:3]] == ["red", "green", "blue"]
    scores = [answer.probabilities for answer in answers]
    np.testing.assert_allclose(scores, original_scores(network, photos[:30]), atol=1e-4)

    # Under other names and in another format, they are still the same images.
    copies = shutil.copytree(folder, tmp_path / "copies")
    for number, pixels in enumerate(photos):
        Image.fromarray(pixels).save(copies / f"again-{number}.bmp")
    done = run("dfbnet", "calibrate", bundle, "--data", copies, "--max-disagreement", 0.2, "--json")
    report = json.loads(done.stdout)
    assert (report["trained_on"], report["duplicates"]) == (300, 150)
    assert report["certificate"]["sample_size"] == 150
    assert "Skipped 300 images that the branches were trained on, and 150 dup" in done.stderr


def test_new_branches_learn_from_the_frozen_model(network, photos, folder, tmp_path, steady_clock):
    before = {name: value.clone() for name, value in network.state_dict().items()}
    attached = attach_exits(Pretrained("colours", network, RECIPE), folder, epochs=6)
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert all(option.fork for option in attached.plans[0].options)
    assert attached.pays
    assert "dfbnet calibrate bundle" in summarise(
        replace(attached, unused_images=400), folder, tmp_path
    )

    attached.checkpoint.save(tmp_path / "model.safetensors")
    scores = reference_scores(Checkpoint.load(tmp_path / "model.safetensors").network, photos)
    np.testing.assert_allclose(scores[-1], original_scores(network, photos), atol=1e-4)
    assert (scores[0].argmax(axis=1) == scores[-1].argmax(axis=1)).mean() > 0.95
    exported = export_bundle(tmp_path / "model.safetensors", tmp_path / "b", "fp16", device="cpu")
    build_plans(exported.bundle, tmp_path)


def test_a_branch_as_dear_as_the_model_does_not_pay(network, folder, tmp_path, steady_clock):
    model = Pretrained("colours", network, RECIPE)
    attached = attach_exits(model, folder, branch_from=model)
    assert attached.checkpoint.description.thresholds == (1, 0)
    assert "would not pay" in summarise(attached, folder, tmp_path)
    attached.checkpoint.save(tmp_path / "model.safetensors")
    export_bundle(tmp_path / "model.safetensors", tmp_path / "b", "fp16", device="cpu")
    build_plans(Bundle.open(tmp_path / "b"), tmp_path)


def test_the_plan_that_saves_most_time_wins():
    torch.manual_seed(0)
    main = 8 * torch.eye(4).repeat(250, 1)

    def option(cost, share_known):
        logits = torch.where(
            torch.arange(1000)[:, None] < 1000 * share_known, main, torch.rand(1000, 4)
        )
        return BranchCandidate(f"{cost}", 0, 0, cost, nn.Identity(), nn.Linear(1, 4), logits)

    def best(*options):
        plan = rank_plans(options, main)[0]
        return [item.cost for item in plan.options], plan.speedup

    assert best(option(0.1, 0.3), option(0.2, 0.8))[0] == [0.2]
    # The first is faster, but by under 4%.
    assert best(option(0.1, 0.5), option(0.21, 0.6))[0] == [0.21]
    kept, speedup = best(option(0.3, 0.95), option(0.05, 0.6))
    assert kept == [0.05, 0.3]
    assert speedup == pytest.approx(1 / (0.05 + 0.4 * 0.3 + 0.03), rel=0.1)


def test_what_cannot_be_attached_to_is_refused_with_the_reason(network, folder, tmp_path):
    transformer = timm.create_model("test_vit", img_size=32, dynamic_img_size=False)
    with pytest.raises(DfbnetError, match=r"cannot be cut.*--branch-from"):
        attach_exits(Pretrained("vit", transformer, RECIPE), folder)
    with pytest.raises(DfbnetError, match="not a classifier"):
        attach_exits(Pretrained("maps", nn.Conv2d(3, 3, 1), RECIPE), folder)
    for number in range(30):
        shutil.copy(folder / "0.png", tmp_path / f"{number}.png")
    with pytest.raises(DfbnetError, match="holds 1 different readable images"):
        attach_exits(Pretrained("colours", network, RECIPE), tmp_path)
