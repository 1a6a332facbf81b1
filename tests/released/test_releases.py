"""What each release stored still opens, and what its docs showed is still there.

tests/project/test_docs.py runs the examples of those docs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.probes import Probes
from dfbnet.export.exporter import export_bundle
from dfbnet.export.optimizer.result import Optimized
from dfbnet.models.checkpoint import Checkpoint
from helpers import encode, forcing, serving
from networks import reference_scores
from released import surface

RELEASES = [Path(__file__).with_name(name) for name in ("a5c0561", "9629bfa", "5f0f3d1")]
FIRST, SECOND, THIRD = RELEASES
BUNDLES = sorted(path.parent for item in RELEASES for path in item.glob("*/manifest.json"))
SCORES = {item: safetensors.numpy.load_file(item / "scores.safetensors") for item in RELEASES}
# Another CPU rounds differently, and in int8 that can tip a value to the next level.
ALLOWED = {"fp32": 1e-5, "fp16": 5e-3, "int8": 2e-2, "int8-branches": 2e-2}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def offered(request):
    return json.loads((request.param / "surface.json").read_text())


def scores_of(release, bundle, **options):
    pixels = SCORES[release]["pixels"]
    with Classifier.load(bundle, **options) as classifier:
        exits = len(classifier.thresholds)
        by_exit = (classifier.classify(pixels, forcing(n, exits)) for n in range(exits))
        return [[answer.probabilities for answer in answers] for answers in by_exit]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trained", "attached"])
def test_a_checkpoint_opens_whole_and_exports(name, tmp_path):
    checkpoint = Checkpoint.load(path := FIRST / f"{name}.safetensors")
    assert checkpoint.description.labels == ("blue", "green", "red")
    assert bool(checkpoint.seen) == (name == "attached")
    found = reference_scores(checkpoint.network, SCORES[FIRST]["pixels"])
    np.testing.assert_allclose(found, SCORES[FIRST][name], atol=1e-5)

    export_bundle(path, tmp_path, "fp16", max_batch=2, device="cpu")
    found = scores_of(FIRST, tmp_path, device="cpu")
    np.testing.assert_allclose(found, SCORES[FIRST][name], atol=2e-2)


@pytest.mark.slow
def test_a_checkpoint_that_optimize_wrote_opens_whole_and_exports(tmp_path):
    (path,) = SECOND.glob("int8-branches/checkpoint.*")
    checkpoint = Checkpoint.load(path)
    assert (checkpoint.description.int8_exits, len(checkpoint.seen)) == ((1,), 900)
    export_bundle(path, tmp_path, "fp32", max_batch=2, device="cpu")
    found = scores_of(SECOND, tmp_path, device="cpu")
    np.testing.assert_allclose(found[-1], SCORES[SECOND]["int8-branches"][-1], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "gate"), [("fp16", "learned"), ("fp32", "same-decision")])
def test_a_checkpoint_of_format_3_keeps_its_task_and_gate(precision, gate, tmp_path):
    manifest = Bundle.open(THIRD / precision).manifest
    path = THIRD / precision / manifest.checkpoint.name
    assert (manifest.format_version, manifest.gate.kind) == (3, gate)
    assert len(Checkpoint.load(path).seen) > 0
    again = export_bundle(path, tmp_path, "fp32", max_batch=2, device="cpu").bundle.manifest
    assert (again.task, again.gate) == (manifest.task, manifest.gate)
    found = scores_of(THIRD, tmp_path, device="cpu")
    np.testing.assert_allclose(found, SCORES[THIRD][precision], atol=ALLOWED[precision])


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_bundle_scores_the_same_and_keeps_its_certificate(bundle):
    release, precision = bundle.parent, bundle.name
    found = scores_of(release, bundle, device="cpu")
    np.testing.assert_allclose(found, SCORES[release][precision], atol=ALLOWED[precision])
    stored = json.loads((bundle / "manifest.json").read_text())
    with Model.load(bundle, device="cpu") as model:
        assert model.certificate.model_dump(mode="json") == stored["certificate"]
        assert model.bundle.manifest.model_dump(mode="json").items() >= stored.items()


def test_a_branch_with_merged_tokens_still_runs_from_its_bundle_and_its_checkpoint():
    bundle = Bundle.open(FIRST.with_name("merged_tokens"))
    probes = Probes.read(bundle)
    with Classifier.load(bundle.folder, device="cpu") as classifier:
        served = [answer.probabilities for answer in classifier.classify(probes.pixels, "0,0")]
    np.testing.assert_allclose(served, probes.scores[0], atol=1e-5)
    network = Checkpoint.load(bundle.path(bundle.manifest.checkpoint)).network
    np.testing.assert_allclose(reference_scores(network, probes.pixels), probes.scores, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime", "torch"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_bundle_runs_on_every_gpu_back_end(gpu, release, backend, tmp_path):
    bundle = shutil.copytree(release / "fp16", tmp_path / "bundle")
    found = scores_of(release, bundle, backend=backend)
    np.testing.assert_allclose(found, SCORES[release]["fp16"], atol=2e-2)


# Options whose default now follows from the bundle, or from another option.
NO_FIXED_DEFAULT = {("serve", "--step-timeout"), ("serve", "--triton-output")}


def test_every_option_is_still_there(offered):
    found = json.loads(json.dumps(surface.options()))
    for command, options in offered["options"].items():
        for name, was in options.items():
            now = was | {"default": None} if (command, name) in NO_FIXED_DEFAULT else was
            # One that had to be given may become optional, which breaks no program.
            assert found[command].get(name) in (now, now | {"required": False}), (command, name)
        added = [found[command][name] for name in found[command].keys() - options.keys()]
        assert not any(option["required"] for option in added), command


# CHANGELOG.md says what takes the place of each.
REMOVED = {"dfbnet_multiply_adds", "dfbnet_main_stream_multiply_adds", "dfbnet_version_answers"}


def test_every_route_and_metric_is_still_there(offered):
    with serving(FIRST / "fp32", "--audit-rate", 1, "--device", "cpu") as client:
        client.post("/classify?thresholds=1,1,0", content=encode(SCORES[FIRST]["pixels"][0]))
        client.post("/classify", content=encode(SCORES[FIRST]["pixels"][0]))
        client.server.finished_audit()
        assert set(surface.routes(client)) >= set(offered["routes"])
        kept = {name: was for name, was in offered["metrics"].items() if name not in REMOVED}
        assert surface.metrics(client).items() >= kept.items()
        # These are not in the OpenAPI document.
        versioned = "/v2/models/dfb-tiny/versions/1"
        for path in ("/", "/docs", versioned, f"{versioned}/ready", f"{versioned}/config"):
            assert client.get(path).status_code == 200, path
        assert client.post(f"{versioned}/infer", json={}).status_code == 400


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_optimize_still_gives_every_key(release):
    offered = json.loads((release / "surface.json").read_text())
    assert set(Optimized.model_fields) >= set(offered["optimize"])
