"""`dfbnet optimize` and `dfbnet attach` as commands, with small models and no download."""

import json
import shutil

import pytest
import timm
import torch
from colours import OPTIONS, assert_full_model_is, fit_to_the_colours, normalised, save_program
from PIL import Image

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.images.digests import digest, seen_images
from dfbnet.export.exporter import export_bundle
from dfbnet.models.checkpoint import Checkpoint
from networks import reference_scores, with_real_statistics


@pytest.fixture
def as_file(network, small, tmp_path):
    return network, (save_program(network, tmp_path / "model.pt2"), "--branch-from", small)


@pytest.fixture
def as_timm_name(photos, tmp_path):
    """With weights of the user's own, and a timm folder as the small network."""
    torch.manual_seed(0)
    images = normalised(photos)
    network = with_real_statistics(timm.create_model("test_resnet", num_classes=3), images)
    features = network.forward_head(network.forward_features(images), pre_logits=True)
    fit_to_the_colours(network.fc, features)
    torch.save({"state_dict": network.state_dict()}, weights := tmp_path / "w.pth")
    small = timm.create_model("test_resnet", num_classes=7)
    small.pretrained_cfg = {**small.pretrained_cfg, "input_size": (3, 32, 32)}
    timm.models._hub.save_for_hf(small, tmp_path / "small", safe_serialization=True)
    return network, ("test_resnet", "--weights", weights, "--branch-from", tmp_path / "small")


@pytest.fixture
def job_options(folder, tmp_path):
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    return ("--data", folder, "--labels", tmp_path / "labels.txt", *OPTIONS)


@pytest.mark.parametrize("form", ["as_file", pytest.param("as_timm_name", marks=pytest.mark.slow)])
def test_one_command_gives_a_certified_bundle(
    form, request, command, job_options, photos, costs, only_small, tmp_path
):
    network, model = request.getfixturevalue(form)
    costs.by_word["small"], out = 0.05, tmp_path / "bundle"
    options = (*model, *job_options, "--out", out, "--max-disagreement", 0.1)
    summary = command("optimize", *options, "--report", tmp_path / "r").out
    assert "Certified       at most 10% of answers change, at 95% confidence" in summary
    assert "Speed-up        5.00x against your model as it is" in summary
    assert "Early-exit rate 100% of images never reach your model" in summary
    assert "GPUs needed" not in summary
    assert "not checked against your own pipeline" in summary
    assert f"dfbnet serve {out}" in summary
    report = (tmp_path / "r").read_text()
    assert "100% of images never reach your model" in report
    assert "at most 10% of answers change, at 95% confidence, on images like these" in report
    assert ("It saves 80%" in report, "No bound" in report) == (True, False)

    assert_full_model_is(network, out, photos)
    with Classifier.load(out) as classifier:
        answers = classifier.classify(photos[:3])
    assert [(item.label, item.exit) for item in answers] == [("red", 1), ("green", 1), ("blue", 1)]
    bundle = Bundle.open(out)
    seen = seen_images(bundle.path(bundle.manifest.checkpoint))
    unseen = sum(digest(pixels.tobytes()) not in seen for pixels in photos)
    certificate = bundle.manifest.certificate
    assert certificate.tested == unseen == 150
    assert (certificate.backend, certificate.resizing) == ("onnxruntime", "quick")


@pytest.mark.slow
def test_when_nothing_pays_the_bundle_is_the_model_alone(
    command, as_file, job_options, photos, costs, only_small, tmp_path
):
    network, model = as_file
    options = (*model, *job_options, "--out", tmp_path / "b", "--precision", "fp32", "--json")
    result = json.loads(command("optimize", *options, "--max-disagreement", 0.1).out)
    assert result["obstacle"] == "no candidate exit is cheap enough, compared with your model"
    assert (result["certificate"], result["thresholds"]) == (None, [0])
    assert_full_model_is(network, tmp_path / "b", photos)
    result = json.loads(command("optimize", *options, "--max-disagreement", 0.001).out)
    assert "takes at least 5990 different images, and there are 300" in result["obstacle"]


def test_attach_export_and_calibrate_in_a_row(
    command, as_file, job_options, photos, folder, costs, tmp_path
):
    network, model = as_file
    costs.by_word["own features"] = 0.3
    checkpoint, bundle = tmp_path / "model.safetensors", tmp_path / "bundle"
    summary = command("attach", *model, *job_options, "--out", checkpoint).out
    assert "exit 1: the model's own features" in summary
    assert f"export-engines {checkpoint}" in summary
    scores = reference_scores(Checkpoint.load(checkpoint).network, photos)
    assert (scores[0].argmax(axis=1) == scores[-1].argmax(axis=1)).mean() > 0.95
    export_bundle(checkpoint, bundle, "fp32", max_batch=4, device="cpu")
    assert_full_model_is(network, bundle, photos)

    # Under other names and in another format, they are still the same images.
    copies = shutil.copytree(folder, tmp_path / "copies")
    for number, pixels in enumerate(photos):
        Image.fromarray(pixels).save(copies / f"again-{number}.bmp")
    done = command("calibrate", bundle, "--data", copies, "--max-disagreement", 0.2, "--json")
    report = json.loads(done.out)
    assert (report["trained_on"], report["duplicates"]) == (300, 150)
    assert (report["certificate"]["sample_size"], report["certificate"]["groups"]) == (300, 150)
