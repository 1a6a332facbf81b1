"""Wrote the folder 5f0f3d1. Run it with that commit's code on the path, and tests/ as of cbcb32a.

The model is the one that a5c0561 trained. It is too small for any exit to pay, so the costs that
`optimize` would time are given to it.
"""

import asyncio
import json
import shutil
import tempfile
from contextlib import chdir, closing, suppress
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import safetensors.numpy
import torch
from torch import nn

from dfbnet.engines import Classifier
from dfbnet.engines.audit import savings
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.jobs.backlog import Backlog
from dfbnet.engines.jobs.destination import Destination
from dfbnet.engines.jobs.job import run_job
from dfbnet.engines.jobs.labeller import Labeller, LabelSettings
from dfbnet.engines.jobs.tables import Layout
from dfbnet.engines.model import Model
from dfbnet.engines.sources.listing import find_sources
from dfbnet.export import optimize
from dfbnet.export.optimizer import pipeline
from dfbnet.models.checkpoint import Checkpoint
from helpers import encode, forcing, run, run_in_process, serving
from released import surface
from released.images import draw, set_modification_times, write_images
from stored_images import tar_of, write_files

OUT = Path(__file__).with_name("5f0f3d1")
# By precision. The first gets a learned gate, and the second a flag.
OPTIONS = {"fp16": {}, "fp32": {"flag": "red=0.3", "min_recall": 0.8}}
PRICES = SimpleNamespace(
    of_body=lambda _, graph: 0.2 if "own features" in graph.name else 9.0,
    of_exits=lambda cascade, _: Costs(
        np.array([*np.linspace(0.2, 0.4, cascade.bundle.manifest.exits - 1), 1.4, 1.4]), 1
    ),
    in_service=lambda _, costs, *__: costs,
)


def write_bundle(precision, traffic):
    checkpoint = Checkpoint.load(OUT.with_name("a5c0561") / "trained.safetensors")
    card, (_, *layers) = checkpoint.description, checkpoint.network.path(-1)
    recipe = card.preprocessing.model_dump(include={"size", "mean", "std"})
    with patch.multiple(pipeline, BackendCosts=lambda *_: PRICES, load_small_networks=lambda _: []):
        result = optimize(
            *(nn.Sequential(*layers), traffic, OUT / precision),
            **{"labels": card.labels, "precision": precision, "max_disagreement": 0.05},
            **{"resize": 14, "epochs": 1, **recipe, **OPTIONS[precision]},
        )
    assert result.certificate, result.obstacle
    (OUT / precision / ".lock").unlink(missing_ok=True)
    return result


def write_scores(pixels):
    tensors = {"pixels": pixels}
    for precision in OPTIONS:
        with Classifier.load(OUT / precision) as classifier:
            exits = len(classifier.thresholds)
            by_exit = (classifier.classify(pixels, forcing(n, exits)) for n in range(exits))
            tensors[precision] = np.array([[a.probabilities for a in row] for row in by_exit])
    safetensors.numpy.save_file(tensors, OUT / "scores.safetensors")


def write_job(scratch, images):
    """Six loose files and a shard of six. It stops half-way through the shard."""
    files = {f"{number}.png": encode(image) for number, image in enumerate(images)}
    loose, packed = dict([*files.items()][:6]), dict([*files.items()][6:])
    set_modification_times(write_files(scratch / "photos", loose | {"shard.tar": tar_of(packed)}))
    finish, done = Backlog.finish, []

    def stop_in_the_shard(backlog, outcomes):
        backlog.wait_for_listing(60)
        for outcome in outcomes:
            finish(backlog, [outcome])
            done.append(outcome)
            if sum(bool(item.member) for item in done) == 3:
                raise KeyboardInterrupt

    model = Model.load(OUT / "fp32")
    layout = Layout(model.bundle.manifest, model.bundle.manifest.version, 2)
    with chdir(scratch):
        with (
            closing(Labeller(model, (), LabelSettings(2, 0, None, False))) as workers,
            patch.object(Backlog, "finish", stop_in_the_shard),
            suppress(KeyboardInterrupt),
        ):
            run_job(find_sources("photos"), Destination.at("labels.jsonl"), layout, workers)
        assert len(done) == 9
        shutil.copytree(scratch, OUT / "job")
        options = ("--bundle", OUT / "fp32", "--top-k", 2)
        run("dfbnet", "classify", "photos", *options, "--out", "labels.jsonl")
        shutil.copy("labels.jsonl", OUT / "job" / "finished.jsonl")


def write_sample(images):
    """The folder has room for a few photos, and also holds steering's account."""

    async def scenario(client):
        for image, kind in zip(images, cycle(["JPEG", "PNG", "WEBP"])):
            await client.post("/classify", content=encode(image, kind))
        await client.host.look()
        while (steering := (await client.get("/model")).json()["steering"])["pending"]:
            await asyncio.sleep(0.01)
        return steering

    options = {"learn": OUT / "sample", "external_learner": True, "sample_mib": 0.06}
    options |= {"max_disagreement": 0.05, "audit_rate": 0.5}
    with patch.object(savings, "measure_costs", lambda *_: Costs(np.array([0.2, 1.1, 1.1]), 1)):
        steering = run_in_process("alone", Model.load(OUT / "fp32"), scenario, **options)
    assert steering["audits"] and steering["changed"]
    (OUT / "steering.json").write_text(json.dumps(steering, indent=1) + "\n")
    for lock in OUT.glob("sample/*/.dfbnet/*.lock"):
        lock.unlink()


def write_surface(images, result):
    with serving(OUT / "fp16", "--audit-rate", 1) as client:
        client.post("/classify?thresholds=1,0", content=encode(images[0]))
        client.post("/classify", content=encode(images[0]))
        client.server.finished_audit()
        found = {"routes": surface.routes(client), "metrics": surface.metrics(client)}
    found |= {"flags": surface.flags(), "python": surface.python_names()}
    found["optimize"] = sorted(result.model_dump())
    (OUT / "surface.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    random = np.random.default_rng(2)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        traffic = write_images(Path(folder, "traffic"), draw(random, 900))
        results = [write_bundle(precision, traffic) for precision in OPTIONS]
        write_job(Path(folder, "job"), draw(random, 12))
    write_scores(pixels := draw(random, 9))
    write_sample(draw(random, 600))
    write_surface(pixels, results[0])
