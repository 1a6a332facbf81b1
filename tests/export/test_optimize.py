"""`optimize` and `attach` from end to end, with small models and no download."""

import json
import logging
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from dfbnet import cli
from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.backends.selection import BACKENDS
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.images.digests import digest, seen_images
from dfbnet.export import optimize
from dfbnet.export.exporter import export_bundle
from dfbnet.export.optimizer import bench, job, proof
from dfbnet.export.optimizer import run as optimizer
from dfbnet.export.optimizer.summary import summarise_optimize
from dfbnet.models.attach import borrowed, pipeline, teacher
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.networks.network import Normalise
from helpers import build_plans, run, save_images
from networks import reference_scores, with_real_statistics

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

    def cost(_, graph):
        return next((share for word, share in by_word.items() if word in graph.name), 9.0)

    def through_the_chain(model, *_):
        early = np.linspace(0.2, 0.4, model.bundle.manifest.exits - 1)
        return Costs(np.array([*early, 1.4, 1.4]), main_ms=1)

    def in_a_full_queue(costs, outcomes, model, main, batch_size, int8):
        return replace(costs, int8_ms=int8 and 0.5)

    monkeypatch.setattr(bench.BackendBench, "_time", cost)
    monkeypatch.setattr(optimizer, "measure_costs", through_the_chain)
    monkeypatch.setattr(optimizer, "as_served", in_a_full_queue)
    return by_word


@pytest.fixture
def only_borrowed(monkeypatch):
    """Exporting the other bodies takes most of a search's time."""
    monkeypatch.setattr(pipeline, "copied_bodies", lambda *_: [])
    monkeypatch.setattr(job, "choose_forks", lambda _: [])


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
    assert "Speed-up        5.00x against your model as it is" in summary
    assert "Spared          100% of images never reach your model" in summary
    assert "GPUs needed" not in summary
    assert "not checked against your own pipeline" in summary
    assert f"dfbnet serve {out}" in summary
    assert "100% of images never reach your model" in (tmp_path / "r").read_text()

    assert_main_stream_is(network, out, photos)
    with Classifier.load(out) as classifier:
        answers = classifier.classify(photos[:3])
    assert [(item.label, item.exit) for item in answers] == [("red", 1), ("green", 1), ("blue", 1)]
    bundle = Bundle.open(out)
    seen = seen_images(bundle.path(bundle.manifest.checkpoint))
    unseen = sum(digest(pixels.tobytes()) not in seen for pixels in photos)
    certificate = bundle.manifest.certificate
    assert certificate.tested == unseen == 150
    assert (certificate.backend, certificate.resizing) == ("onnxruntime", "quick")


def test_a_killed_run_scores_no_image_again_but_times_again(
    network, folder, small, costs, only_borrowed, tmp_path, monkeypatch
):
    def killed(*_):
        raise KeyboardInterrupt

    costs["small"] = 0.05
    with monkeypatch.context() as patch:
        patch.setattr(proof, "prove", killed)
        with pytest.raises(KeyboardInterrupt):
            optimize(network, folder, tmp_path / "b", branch_from=small, **LOOSE)
    # Only the two probes may run, which show that the back end works.
    monkeypatch.setattr(bench, "_run", lambda _, pixels: len(pixels) == 2 or killed())
    monkeypatch.setattr(proof.Model, "run_files", killed)
    costs["small"] = 0.07
    result = optimize(network, folder, tmp_path / "b", branch_from=small, **LOOSE)
    assert result.certificate
    assert result.tried[0].cost == pytest.approx(0.07, abs=0.005)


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


@pytest.fixture
def copies_only(monkeypatch):
    monkeypatch.setattr(job, "choose_forks", lambda _: [])
    monkeypatch.setattr(borrowed, "_RESOLUTIONS", (1,))


@pytest.mark.parametrize(("small_cost", "alone"), [(0.05, False), (0.7, True)])
def test_the_model_in_int8_is_a_baseline_and_a_plan(
    network, folder, small, costs, copies_only, tmp_path, small_cost, alone
):
    costs |= {"small": small_cost, "the model in int8": 0.5}
    result = optimize(network, folder, tmp_path / "b", branch_from=small, **LOOSE)
    assert (result.int8_alone, result.spared) == (alone, not alone)
    assert (result.speedup, result.speedup_over_int8) == pytest.approx((5, 2.5))
    said = "no cascade beats it" if alone else "2.50x against your model in int8 alone"
    assert said in summarise_optimize(result)
    if alone:
        assert (result.thresholds, result.exit_ratios[0]) == ((0, 0), 1)


@pytest.fixture
def card(stand_in):
    return stand_in("cuda-bindings")


def test_a_copy_in_fp16_wins_on_a_card_where_int8_is_slower(
    card, network, folder, small, costs, copies_only, tmp_path
):
    costs |= {"pixels in int8": 0.3, "the model at": 0.2}
    result = optimize(network, folder, tmp_path / "b", branch_from=small, **LOOSE)
    assert (result.backend, result.int8_obstacle) == ("tensorrt", None)
    assert (result.precision, result.exits[0].startswith("the model at")) == ("fp16", True)


@pytest.mark.parametrize(
    ("capability", "backend", "precision", "int8_obstacle"),
    [
        pytest.param((8, 9), "tensorrt", "int8-branches-fp16", None, id="L4"),
        pytest.param((7, 5), "tensorrt", "fp16", "no int8 for this card", id="T4"),
        pytest.param((9, 0), "onnxruntime", "fp16", "int8 needs TensorRT", id="H100"),
        pytest.param((10, 0), "torch", "fp16", "has no int8", id="B200"),
    ],
)
def test_each_card_gets_a_bundle_from_a_back_end_that_runs_on_it(
    card,
    network,
    folder,
    small,
    costs,
    only_borrowed,
    tmp_path,
    monkeypatch,
    capability,
    backend,
    precision,
    int8_obstacle,
):
    card.compute_capability = capability
    monkeypatch.setattr(borrowed, "_RESOLUTIONS", (1,))
    costs |= {"in int8": 0.05, "small": 0.2}
    result = optimize(network, folder, tmp_path / "b", branch_from=small, **LOOSE)
    assert (result.backend, result.precision, result.batch_size) == (backend, precision, 32)
    assert result.int8_obstacle == int8_obstacle or int8_obstacle in result.int8_obstacle
    assert "GPUs needed     2.0 for every 10" in summarise_optimize(result)
    with Classifier.load(result.bundle) as classifier:
        assert classifier.backend == result.certificate.backend == backend


def test_a_back_end_that_fails_gives_way_to_the_next(
    card, network, folder, small, costs, only_borrowed, tmp_path, caplog
):
    card.compute_capability, card.onnxruntime_loads_cuda = (9, 0), False
    costs["small"] = 0.05
    result = optimize(network, folder, tmp_path / "b", branch_from=small, **LOOSE)
    assert result.certificate.backend == "torch"
    assert "Using torch on GPU 0, since onnxruntime on GPU 0 cannot run" in caplog.text


def test_a_back_end_that_fails_only_at_the_export_gives_way_too(
    card, network, folder, tmp_path, monkeypatch
):
    monkeypatch.setitem(BACKENDS, "tensorrt", "tensorrt:a_build_that_fails")
    result = optimize(network, folder, tmp_path / "b", max_disagreement=0.001, **RECIPE)
    assert (result.backend, result.certificate) == ("onnxruntime", None)


@pytest.mark.parametrize(("device", "place"), [(1, "cuda:1"), ("cpu", "cpu")])
def test_training_and_expect_take_the_device_that_was_named(
    card, network, folder, tmp_path, monkeypatch, device, place
):
    def stop(self, *_):
        raise LookupError(str(self.teacher.device))

    card.count = 2
    # The teacher's device is where both run. PyTorch's tracer must still find no driver.
    with_cuda = {**vars(torch), "cuda": SimpleNamespace(is_available=lambda: True)}
    monkeypatch.setattr(teacher, "torch", SimpleNamespace(**with_cuda))
    monkeypatch.setattr(job.Job, "search", stop)
    with pytest.raises(LookupError, match=f"^{place}$"):
        optimize(network, folder, tmp_path / "b", device=device, **LOOSE)


def test_what_cannot_be_optimised_is_refused_with_the_reason(network, folder, tmp_path):
    with pytest.raises(DfbnetError, match="not a classifier"):
        optimize(nn.Conv2d(3, 3, 1), folder, tmp_path / "b", **RECIPE)
    with pytest.raises(DfbnetError, match="must lie between 0 and 1"):
        optimize(network, folder, tmp_path / "b", max_disagreement=2)
    for number in range(30):
        shutil.copy(folder / "0.png", tmp_path / f"{number}.png")
    with pytest.raises(DfbnetError, match="holds 1 different readable images"):
        optimize(network, tmp_path, tmp_path / "b", **RECIPE)
