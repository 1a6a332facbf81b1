"""Wrote the folder a5c0561. Run it from that commit, with this folder as of cbcb32a."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import nn

from dfbnet.engines import Classifier
from dfbnet.models.attach.pipeline import attach_exits
from dfbnet.models.attach.pretrained import Pretrained
from dfbnet.models.checkpoint import Checkpoint
from helpers import encode, forcing, run, serving
from networks import reference_scores
from released import surface
from released.images import draw, write_images

OUT = Path(__file__).with_name("a5c0561")
PRESET = """
base = "cifar10"
batch_size = 50
preprocessing = { size = 12 }
phases = [{ trains = "all exits", epochs = 6, learning_rate = 0.05 }]

[architecture]
stem_channels = 8
stem_pool = false
groups = [{ channels = 8, blocks = 1 }, { channels = 8, blocks = 1 }]
branches = [
    { after_groups = 0, groups = [{ channels = 4, blocks = 1 }, { channels = 4, blocks = 1 }] },
    { after_groups = 1, groups = [{ channels = 4, blocks = 1 }] },
]
"""
BUNDLES = {"fp32": "trained", "fp16": "trained", "int8": "trained", "int8-branches": "attached"}


def write_checkpoints(scratch, training):
    (preset := scratch / "tiny.toml").write_text(PRESET)
    trained = OUT / "trained.safetensors"
    run("dfbnet", "train", "--preset", preset, "--data", training, "--out", trained)

    checkpoint = Checkpoint.load(trained)
    _, *layers = checkpoint.network.path(-1)
    card = checkpoint.description
    model = Pretrained("attached", nn.Sequential(*layers), card.preprocessing, card.labels)
    attach_exits(model, training, branch_from=model).checkpoint.save(OUT / "attached.safetensors")


def write_bundles(calibration):
    for precision, source in BUNDLES.items():
        bundle = OUT / precision
        flags = ["--precision", precision, "--max-batch", 4]
        flags += ["--data", calibration] * precision.startswith("int8")
        run("export-engines", OUT / f"{source}.safetensors", "--out", bundle, *flags)
        run("dfbnet", "calibrate", bundle, "--data", calibration, "--max-disagreement", 0.05)
        (bundle / ".lock").unlink()


def write_scores(pixels):
    tensors = {"pixels": pixels}
    for name in ("trained", "attached"):
        tensors[name] = reference_scores(
            Checkpoint.load(OUT / f"{name}.safetensors").network, pixels
        )
    for precision in BUNDLES:
        with Classifier.load(OUT / precision) as classifier:
            exits = len(classifier.thresholds)
            by_exit = (classifier.classify(pixels, forcing(n, exits)) for n in range(exits))
            tensors[precision] = np.array([[a.probabilities for a in row] for row in by_exit])
    safetensors.numpy.save_file(tensors, OUT / "scores.safetensors")


def write_surface(image):
    with serving(OUT / "fp32", "--audit-rate", 1) as client:
        client.post("/classify", content=encode(image))
        client.server.finished_audit()
        found = {"routes": surface.routes(client), "metrics": surface.metrics(client)}
    found |= {"flags": surface.flags(), "python": surface.python_names()}
    (OUT / "surface.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_checkpoints(scratch, write_images(scratch / "training", draw(random, 1500)))
        write_bundles(write_images(scratch / "calibration", draw(random, 600)))
    write_scores(pixels := draw(random, 9))
    write_surface(pixels[0])
