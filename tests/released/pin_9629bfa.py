"""Wrote the folder 9629bfa. Run it from a checkout of that commit, with this folder as of cbcb32a.

The model is the one that a5c0561 trained. It is too small for any exit to pay, so the costs that
`optimize` would time are given to it.
"""

import json
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import safetensors.numpy
import torch
from torch import nn

from dfbnet.engines import Classifier
from dfbnet.export import optimize
from dfbnet.export.optimizer import bench, proof
from dfbnet.models.attach import borrowed
from dfbnet.models.checkpoint import Checkpoint
from helpers import encode, forcing, serving
from released import surface
from released.images import draw, write_images

OUT = Path(__file__).with_name("9629bfa")
# By precision: a word in the name of the branch that is to win.
WINNERS = {"int8-branches": "the model in int8", "fp16": "own features"}


def write_bundle(precision, traffic):
    def cost(_, bundle):
        return {"cost": np.array([0.2 if WINNERS[precision] in bundle.manifest.name else 9.0])}

    def through_the_chain(model, _):
        early = np.linspace(0.2, 0.4, model.bundle.manifest.exits - 1)
        return {"outcomes": np.array([*early, 1.4, 1.4]), "main": np.ones(1)}

    checkpoint = Checkpoint.load(OUT.with_name("a5c0561") / "trained.safetensors")
    card, (_, *layers) = checkpoint.description, checkpoint.network.path(-1)
    recipe = card.preprocessing.model_dump(include={"size", "mean", "std"})
    with (
        patch.object(bench.BackendBench, "_time", cost),
        patch.object(proof, "_measure", through_the_chain),
        patch.object(borrowed, "SMALL_NETWORKS", ()),
    ):
        result = optimize(
            *(nn.Sequential(*layers), traffic, OUT / precision),
            **{"labels": card.labels, "precision": precision, "max_disagreement": 0.05},
            **{"resize": 14, "crop_rounding": "down", "epochs": 1, **recipe},
        )
    assert result.certificate, result.obstacle
    (OUT / precision / ".lock").unlink()
    return result


def write_scores(pixels):
    tensors = {"pixels": pixels}
    for precision in WINNERS:
        with Classifier.load(OUT / precision) as classifier:
            exits = len(classifier.thresholds)
            by_exit = (classifier.classify(pixels, forcing(n, exits)) for n in range(exits))
            tensors[precision] = np.array([[a.probabilities for a in row] for row in by_exit])
    safetensors.numpy.save_file(tensors, OUT / "scores.safetensors")


def write_surface(image, result):
    with serving(OUT / "fp16", "--audit-rate", 1) as client:
        client.post("/classify?thresholds=1,0", content=encode(image))
        client.post("/classify", content=encode(image))
        client.server.finished_audit()
        found = {"routes": surface.routes(client), "metrics": surface.metrics(client)}
    found |= {"flags": surface.flags(), "python": surface.python_names()}
    found["optimize"] = sorted(result.model_dump())
    (OUT / "surface.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    random = np.random.default_rng(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        traffic = write_images(Path(folder), draw(random, 900))
        results = [write_bundle(precision, traffic) for precision in WINNERS]
    write_scores(pixels := draw(random, 9))
    write_surface(pixels[0], results[0])
