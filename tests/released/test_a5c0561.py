"""What the release a5c0561 stored still opens, and what it offered is still there."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from dfbnet.engines import Classifier
from dfbnet.engines.model import Model
from dfbnet.export.exporter import export_bundle
from dfbnet.models.checkpoint import Checkpoint
from helpers import encode, forcing, reference_scores, serving
from released import surface

RELEASE = Path(__file__).with_name("a5c0561")
SCORES = safetensors.numpy.load_file(RELEASE / "scores.safetensors")
SURFACE = json.loads((RELEASE / "surface.json").read_text())
# Another CPU rounds otherwise, and in int8 that can tip a value to the next level.
ALLOWED = {"fp32": 1e-5, "fp16": 5e-3, "int8": 2e-2, "int8-branches": 2e-2}


def scores_of(bundle, **options):
    with Classifier.load(bundle, **options) as classifier:
        exits = len(classifier.thresholds)
        by_exit = (classifier.classify(SCORES["pixels"], forcing(n, exits)) for n in range(exits))
        return [[answer.probabilities for answer in answers] for answers in by_exit]


@pytest.mark.parametrize("name", ["trained", "attached"])
def test_a_checkpoint_opens_whole_and_exports(name, tmp_path):
    checkpoint = Checkpoint.load(path := RELEASE / f"{name}.safetensors")
    assert checkpoint.description.labels == ("blue", "green", "red")
    assert bool(checkpoint.seen) == (name == "attached")
    found = reference_scores(checkpoint.network, SCORES["pixels"])
    np.testing.assert_allclose(found, SCORES[name], atol=1e-5)

    export_bundle(path, tmp_path, "fp16", max_batch=2, device="cpu")
    np.testing.assert_allclose(scores_of(tmp_path, device="cpu"), SCORES[name], atol=2e-2)


@pytest.mark.parametrize("precision", ALLOWED)
def test_a_bundle_scores_the_same_and_keeps_its_certificate(precision):
    bundle = RELEASE / precision
    found = scores_of(bundle, device="cpu")
    np.testing.assert_allclose(found, SCORES[precision], atol=ALLOWED[precision])
    stored = json.loads((bundle / "manifest.json").read_text())
    model = Model.load(bundle, device="cpu")
    with closing(model.chain):
        assert model.certificate.model_dump(mode="json") == stored["certificate"]
        assert model.bundle.manifest.model_dump(mode="json").items() >= stored.items()


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime", "torch"])
def test_a_bundle_runs_on_every_gpu_back_end(gpu, backend, tmp_path):
    bundle = shutil.copytree(RELEASE / "fp16", tmp_path / "bundle")
    np.testing.assert_allclose(scores_of(bundle, backend=backend), SCORES["trained"], atol=2e-2)


def test_every_flag_is_still_there():
    found = json.loads(json.dumps(surface.flags()))
    for command, flags in SURFACE["flags"].items():
        assert {flag: found[command].get(flag) for flag in flags} == flags, command
        added = [found[command][flag] for flag in found[command].keys() - flags.keys()]
        assert not any(flag["required"] for flag in added), command


def test_every_python_name_is_still_there_and_takes_its_arguments():
    found = surface.python_names()
    for name, parameters in SURFACE["python"].items():
        assert found[name][: len(parameters)] == parameters, name
        assert all("_empty" not in default for *_, default in found[name][len(parameters) :]), name


def test_every_route_and_metric_is_still_there():
    with serving(RELEASE / "fp32", "--audit-rate", 1, "--device", "cpu") as client:
        client.post("/classify", content=encode(SCORES["pixels"][0]))
        client.server.finished_audit()
        assert set(surface.routes(client)) >= set(SURFACE["routes"])
        assert surface.metrics(client).items() >= SURFACE["metrics"].items()
        # These are not in the OpenAPI document.
        versioned = "/v2/models/dfb-tiny/versions/1"
        for path in ("/", "/docs", versioned, f"{versioned}/ready", f"{versioned}/config"):
            assert client.get(path).status_code == 200, path
        assert client.post(f"{versioned}/infer", json={}).status_code == 400
