"""The guide's commands, in order and as they stand there, except those that start a server."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from colours import convolutional, fit_to_the_colours
from PIL import Image
from torch import nn
from torchvision import transforms

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.bundle import Bundle
from helpers import ROOT

LABELS = np.array(["red", "green", "blue"])
BOUND = 0.1
# What the guide says that `--preprocessing imagenet` means.
PIPELINE = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def commands_of_the_guide():
    lines = re.findall(r"^ {4}dfbnet (.*)$", (ROOT / "docs/guide.md").read_text(), re.MULTILINE)
    return [words for words in map(shlex.split, lines) if words[0] != "serve"]


def train(images, shift):
    """Writes model.onnx, which takes each colour for another by `shift`. Returns its scores."""
    network = nn.Sequential(nn.AvgPool2d(7), *convolutional(depth=3, classes=3, seed=0)).eval()
    fit_to_the_colours(network[-1], network[:-1](images))
    network[-1].weight.data = network[-1].weight.data.roll(shift, dims=0)
    torch.onnx.export(network, (images[:2],), "model.onnx", dynamic_shapes=[{0: "batch"}])
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    return torch.from_numpy(logits).softmax(dim=1).numpy()


def assert_serves(scores, files):
    """The full model gives these scores, and the early exits keep the bound."""
    with Classifier.load("bundle", main_only=True) as classifier:
        served = [answer.probabilities for answer in classifier.classify(files[:12])]
    np.testing.assert_allclose(served, scores[:12], atol=0.01)
    with Classifier.load("bundle") as classifier:
        answers = classifier.classify(files)
    assert np.mean([answer.label for answer in answers] != LABELS[scores.argmax(axis=1)]) <= BOUND
    assert np.mean([answer.exit == 1 for answer in answers]) > 0.5


@pytest.mark.slow
def test_from_a_model_file_to_labels_and_on_to_retraining_and_back(
    command, folder, small, costs, only_small, tmp_path, monkeypatch
):
    steps = commands_of_the_guide()
    assert [words[0] for words in steps] == ["optimize", "classify", "optimize", "rollback"]
    optimize, classify, optimize_again, rollback = steps
    # No download, no training and no timing; and a bound that 300 images can prove.
    quick = ("--branch-from", small, "--train-minutes", 0, "--max-disagreement", BOUND)
    costs.by_word["small"] = 0.05

    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "photos")
    Path("labels.txt").write_text("\n".join(LABELS))
    files = [f"photos/{number}.png" for number in range(300)]
    images = torch.stack([PIPELINE(Image.open(file)) for file in files])
    scores = train(images, shift=0)

    summary = command(*optimize, *quick).out
    assert "at most 10% of answers change" in summary
    assert "dfbnet serve bundle" in summary
    first = Bundle.open("bundle").manifest
    assert (first.name, first.certificate.bound) == ("model", BOUND)
    assert_serves(scores, files)

    command(*classify)
    with Path("labels.csv").open() as table:
        rows = list(csv.DictReader(table))
    labelled = {Path(row["file"]).name: row["label"] for row in rows}
    assert len(rows) == len(labelled) == len(files)
    labels = [labelled[Path(file).name] for file in files]
    assert np.mean(labels != LABELS[scores.argmax(axis=1)]) <= BOUND

    retrained = train(images, shift=1)
    assert (retrained.argmax(axis=1) != scores.argmax(axis=1)).all()
    command(*optimize_again, *quick)
    second = Bundle.open("bundle").manifest
    assert (second.name, second.certificate.bound) == ("model", BOUND)
    assert_serves(retrained, files)

    assert f"version {first.version}, which is certified" in command(*rollback).out
    assert Bundle.open("bundle").manifest == first
    assert_serves(scores, files)
