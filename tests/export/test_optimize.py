"""`optimize` and `attach` from end to end, with small models and no download."""

import json
import logging
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from dfbnet import cli
from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.images.digests import digest, seen_images
from dfbnet.export import optimize
from dfbnet.export.exporter import export_bundle
from dfbnet.export.optimizer import bench, proof
from dfbnet.models.attach import borrowed, pipeline
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.networks.network import Normalise
from helpers import build_plans, reference_scores, run, save_images, with_real_statistics

RECIPE = {"size": 32, "resize": 32, "mean": (0.5,) * 3, "std": (0.25,) * 3}
FLAGS = ("--size", 32, "--resize", 32, "--mean", 0.5, 0.5, 0.5, "--std", 0.25, 0.25, 0.25)
LOOSE = {"max_disagreement": 0.1, **RECIPE}


def normalised(photos):
    return Normalise(Preprocessing(**RECIPE))(torch.from_numpy(photos))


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
    images = normalised(photos)
    network = with_real_statistics(timm.create_model("test_resnet", num_classes=3), images)
    with torch.no_grad():
        features = network.forward_head(network.forward_features(images), pre_logits=True)
        wanted = 6 * torch.eye(3).repeat(100, 1)
        network.fc.weight.copy_(torch.linalg.lstsq(features, wanted, driver="gelsd").solution.T)
        network.fc.bias.zero_()
    return network


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Random weights, and other classes: only a fitted head can make a branch of it."""
    torch.manual_seed(1)
    network = timm.create_model("test_resnet", num_classes=7)
    network.pretrained_cfg = {**network.pretrained_cfg, "input_size": (3, 32, 32)}
    place = tmp_path_factory.mktemp("hub") / "small"
    timm.models._hub.save_for_hf(network, place, safe_serialization=True)
    return str(place)


@pytest.fixture
def costs(monkeypatch):
    """Each body's cost by a word of its name, so that no test depends on the machine's load."""
    by_word = {}

    def cost(_, bundle):
        found = (share for word, share in by_word.items() if word in bundle.manifest.name)
        return {"cost": np.array([next(found, 9.0)])}

    def through_the_chain(model, _):
        early = np.linspace(0.2, 0.4, model.bundle.manifest.exits - 1)
        return {"outcomes": np.array([*early, 1.4, 1.4]), "main": np.ones(1)}

    monkeypatch.setattr(bench.BackendBench, "_time", cost)
    monkeypatch.setattr(proof, "_measure", through_the_chain)
    return by_word


@pytest.fixture
def only_borrowed(monkeypatch):
    """Exporting the other bodies takes most of a search's time."""
    monkeypatch.setattr(pipeline, "copied_bodies", lambda *_: [])
    monkeypatch.setattr(pipeline, "choose_forks", lambda _: [])


@pytest.fixture
def command(monkeypatch, capsys):
    """`dfbnet` in this process, where `costs` holds. It returns what was printed."""
    logger = logging.getLogger("dfbnet")
    monkeypatch.setattr(logger, "handlers", [])

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["dfbnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        printed = capsys.readouterr()
        assert not end.value.code, printed.err
        return printed.out

    return call


@pytest.fixture
def as_flags(network, folder, small, tmp_path):
    torch.save({"state_dict": network.state_dict()}, tmp_path / "w.pth")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    files = ("--weights", tmp_path / "w.pth", "--labels", tmp_path / "labels.txt")
    return ("test_resnet", "--data", folder, *files, "--branch-from", small, *FLAGS)


def assert_main_stream_is(network, bundle, photos):
    with Classifier.load(bundle, main_only=True) as classifier:
        served = [answer.probabilities for answer in classifier.classify(photos[:30])]
    expected = network(normalised(photos[:30])).softmax(dim=1).detach()
    np.testing.assert_allclose(served, expected, atol=1e-4)


def test_one_command_gives_a_certified_bundle(
    command, as_flags, network, photos, costs, only_borrowed, tmp_path
):
    costs["small"], out = 0.05, tmp_path / "bundle"
    summary = command(
        "optimize", *as_flags, "--out", out, "--max-disagreement", 0.1, "--report", tmp_path / "r"
    )
    assert "Certified       at most 10% of answers change, at 95% confidence" in summary
    assert "GPUs needed     2.0 for every 10" in summary
    assert "not checked against your own pipeline" in summary
    assert f"dfbnet serve {out}" in summary
    assert "<table" in (tmp_path / "r").read_text()

    assert_main_stream_is(network, out, photos)
    with Classifier.load(out) as classifier:
        answers = classifier.classify(photos[:3])
    assert [(item.label, item.exit) for item in answers] == [("red", 1), ("green", 1), ("blue", 1)]
    bundle = Bundle.open(out)
    seen = seen_images(bundle.path(bundle.manifest.checkpoint))
    unseen = sum(digest(pixels.tobytes()) not in seen for pixels in photos)
    assert bundle.manifest.certificate.tested == unseen == 150


def test_a_killed_run_scores_no_image_again(
    network, folder, small, costs, only_borrowed, tmp_path, monkeypatch
):
    def killed(*_):
        raise KeyboardInterrupt

    costs["small"] = 0.05
    with monkeypatch.context() as patch:
        patch.setattr(proof, "prove", killed)
        with pytest.raises(KeyboardInterrupt):
            optimize(network, folder, tmp_path / "b", branch_from=small, **LOOSE)
    monkeypatch.setattr(bench, "_run", killed)
    monkeypatch.setattr(proof.Model, "run_files", killed)
    assert optimize(network, folder, tmp_path / "b", branch_from=small, **LOOSE).certificate


def test_without_the_hub_the_model_gives_its_own_branches(
    network, photos, folder, costs, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(borrowed, "SMALL_NETWORKS", (str(tmp_path / "absent" / "x.onnx"),))
    costs |= {"the model in int8": 0.05, "own features": 0.5, "a new branch": 0.6}
    before = {name: value.clone() for name, value in network.state_dict().items()}
    result = optimize(network, folder, tmp_path / "b", epochs=6, **LOOSE)
    assert "branches are made of the model itself" in caplog.text
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)

    assert result.exits[0].startswith("the model in int8")
    assert result.precision == "int8-branches"
    assert_main_stream_is(network, result.bundle, photos)
    for kind in ("own features", "a new branch"):
        assert max(item.agreement for item in result.tried if kind in item.description) > 0.9
    build_plans(Bundle.open(result.bundle), tmp_path)


def test_when_nothing_pays_the_bundle_is_the_model_alone(
    command, as_flags, network, photos, costs, only_borrowed, tmp_path
):
    flags = (*as_flags, "--out", tmp_path / "b", "--precision", "fp32", "--json")
    result = json.loads(command("optimize", *flags, "--max-disagreement", 0.1))
    assert result["obstacle"] == "no branch is enough cheaper than the model itself"
    assert (result["certificate"], result["thresholds"]) == (None, [0])
    assert_main_stream_is(network, tmp_path / "b", photos)
    result = json.loads(command("optimize", *flags, "--max-disagreement", 0.001))
    assert "takes at least 5990 different images, and there are 300" in result["obstacle"]


def test_attach_export_and_calibrate_in_a_row(
    command, as_flags, network, photos, folder, costs, tmp_path
):
    costs["own features"] = 0.3
    checkpoint, bundle = tmp_path / "model.safetensors", tmp_path / "bundle"
    summary = command("attach", *as_flags, "--out", checkpoint)
    assert "exit 1: the model's own features" in summary
    assert f"export-engines {checkpoint}" in summary
    scores = reference_scores(Checkpoint.load(checkpoint).network, photos)
    assert (scores[0].argmax(axis=1) == scores[-1].argmax(axis=1)).mean() > 0.95
    export_bundle(checkpoint, bundle, "fp32", max_batch=4, device="cpu")
    assert_main_stream_is(network, bundle, photos)

    # Under other names and in another format, they are still the same images.
    copies = shutil.copytree(folder, tmp_path / "copies")
    for number, pixels in enumerate(photos):
        Image.fromarray(pixels).save(copies / f"again-{number}.bmp")
    done = run("dfbnet", "calibrate", bundle, "--data", copies, "--max-disagreement", 0.2, "--json")
    report = json.loads(done.stdout)
    assert (report["trained_on"], report["duplicates"]) == (300, 150)
    assert report["certificate"]["sample_size"] == 150


def test_on_a_gpu_the_search_runs_in_fp16_at_a_full_batch(
    stand_in, network, folder, small, only_borrowed, tmp_path, monkeypatch
):
    stand_in("cuda-bindings")
    # The stand-in cannot trace or train.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    timed = set()

    def seconds(workspace, rows):
        timed.add((workspace.device.gpu, rows))
        return 1.0

    monkeypatch.setattr(bench, "_seconds", seconds)
    monkeypatch.setattr(borrowed, "_RESOLUTIONS", (1,))
    result = optimize(network, folder, tmp_path, branch_from=small, backend="onnxruntime", **LOOSE)
    assert (result.precision, timed) == ("fp16", {(0, 32)})


def test_what_cannot_be_optimised_is_refused_with_the_reason(network, folder, tmp_path):
    with pytest.raises(DfbnetError, match="not a classifier"):
        optimize(nn.Conv2d(3, 3, 1), folder, tmp_path / "b", **RECIPE)
    with pytest.raises(DfbnetError, match="must lie between 0 and 1"):
        optimize(network, folder, tmp_path / "b", max_disagreement=2)
    for number in range(30):
        shutil.copy(folder / "0.png", tmp_path / f"{number}.png")
    with pytest.raises(DfbnetError, match="holds 1 different readable images"):
        optimize(network, tmp_path, tmp_path / "b", **RECIPE)
