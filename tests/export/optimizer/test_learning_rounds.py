"""A bundle with no sample, a bundle as the model, and the learner's rounds."""

import os
import shutil
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
from colours import OPTIONS, PREPROCESSING, STATED, assert_full_model_is, normalised, save_program

from dfbnet.engines.bundle.bundle import Bundle, roll_back
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.claims import certificate_facts
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.learning.messages import LearnerConfig
from dfbnet.engines.learning.traffic_folder import TrafficFolder, pack_scores
from dfbnet.engines.runtime.probes import Probes
from dfbnet.export import optimize
from dfbnet.export.learner import round as learner_round
from dfbnet.export.learner.loop import _remove_scratch
from dfbnet.export.learner.request import RoundRequest, SearchOptions
from dfbnet.export.learner.round import learn_once
from dfbnet.export.optimizer import incumbent
from dfbnet.export.optimizer.forks import tapped_model
from dfbnet.export.optimizer.runner import Runner
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.teacher import Teacher
from helpers import ROOT, certify_by_hand, edit_manifest, encode, serving


@pytest.fixture
def as_it_is(network, shared, tmp_path):
    made = shared("as-it-is", lambda out: optimize(network, None, out, device="cpu", **STATED))
    return shutil.copytree(made, tmp_path / "bundle")


@pytest.fixture
def sample(as_it_is, network, photos, tmp_path):
    """As a server leaves it, with the scores of every image."""
    manifest = Bundle.open(as_it_is).manifest
    folder = TrafficFolder.within(tmp_path / "sample", manifest.name)
    (folder.state / "scores").mkdir(parents=True)
    scores = network(normalised(photos)).softmax(dim=1).detach().numpy()
    for image, row in zip(photos, scores, strict=True):
        (photo := folder.image_path(time.time_ns(), "png")).write_bytes(encode(image))
        folder.scores_of(photo).write_bytes(pack_scores(row, manifest, "quick"))
    return folder


@pytest.fixture
def one_round(as_it_is, sample, small, costs, only_small):
    costs.by_word = {"small": 0.05}
    request = RoundRequest(
        bundle=as_it_is,
        sample=sample.path,
        config=LearnerConfig(max_disagreement=0.1),
        search=SearchOptions(device="cpu", branch_from=[small], train_minutes=0),
        allows_int8=False,
    )

    def learn():
        _remove_scratch(request)
        return learn_once(request).outcome

    return learn


def test_with_no_data_the_bundle_is_the_model_as_it_is(as_it_is, network, photos):
    manifest = Bundle.open(as_it_is).manifest
    assert (manifest.thresholds, manifest.certificate) == ((0,), None)
    assert_full_model_is(network, as_it_is, photos)


@pytest.mark.slow
def test_a_round_publishes_a_certified_version_of_the_same_model(
    one_round, as_it_is, network, photos
):
    # As an earlier release wrote it.
    edit_manifest(as_it_is, main_stream_id=None)
    before = Bundle.open(as_it_is).manifest
    assert "is certified for at most 10%" in one_round()
    after = Bundle.open(as_it_is).manifest
    assert (after.exits, after.model_id) == (2, before.model_id)
    assert "Provisional" in certificate_facts(after.certificate, True)
    assert_full_model_is(network, as_it_is, photos)
    assert roll_back(as_it_is) == before


@pytest.mark.slow
def test_the_proof_takes_served_scores_and_a_new_version_must_be_faster(
    one_round, as_it_is, monkeypatch
):
    scored, usual = set(), Runner.run

    def noting(runner, workspace, numbers):
        if "the model" in opened[-1:]:
            scored.update(numbers)
        return usual(runner, workspace, numbers)

    opened, open_graph = [], Runner.opened
    monkeypatch.setattr(Runner, "run", noting)
    monkeypatch.setattr(
        Runner,
        "opened",
        lambda r, graph, *more: opened.append(graph.name) or open_graph(r, graph, *more),
    )
    one_round()
    assert scored == {*range(150)}
    first = Bundle.open(as_it_is).manifest

    def round_at(*first_exits):
        timings = (Costs(np.array([cost, 1.2, 1.2]), 1) for cost in cycle(first_exits))
        monkeypatch.setattr(incumbent, "measure_costs", lambda *_: next(timings))
        return one_round()

    assert "on 150 images that neither learnt from" in round_at(0.2, 0.2)
    assert Bundle.open(as_it_is).manifest == first
    assert "is certified" in round_at(0.1, 0.2)


def test_a_round_keeps_the_bound_on_tags_that_the_error_budget_holds(
    own_bundle, tmp_path, monkeypatch
):
    def stop(settings, *_):
        asked = (settings.max_disagreement, settings.min_recall, settings.confidence)
        raise DfbnetError(str(Goal.for_task(Bundle.open(own_bundle).manifest.task, *asked)))

    tags = {"kind": "multi-label", "tag_thresholds": [0.5]}
    edit_manifest(own_bundle, task=tags, gate={"kind": "tag-overlap"})
    certify_by_hand(own_bundle, (0.9, 0.9, 0.0), risk="tag_mismatch", bound=0.1)
    monkeypatch.setattr(learner_round, "improve", stop)
    (tmp_path / "a.jpg").touch()
    request = RoundRequest(
        bundle=own_bundle,
        sample=tmp_path,
        config=LearnerConfig(),
        search=SearchOptions(),
        allows_int8=False,
    )
    with pytest.raises(DfbnetError, match=r"^90% of tags in common"):
        learn_once(request)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", [{"flag": "1=0.3", "one_label": True}, {"multi_label": True, "tag_threshold": 0.7}]
)
def test_a_bundle_as_the_model_keeps_its_task_and_an_onnx_graphs_embedding(
    network, photos, tmp_path, task
):
    path, images = tmp_path / "model.onnx", normalised(photos[:2])
    torch.onnx.export(network, (images,), path, dynamic_shapes=[{0: "batch"}])
    first = optimize(path, None, tmp_path / "a", device="cpu", **task, **PREPROCESSING).bundle
    second = optimize(first, None, tmp_path / "b", device="cpu").bundle
    assert Bundle.open(first).manifest.version == Bundle.open(second).manifest.version
    assert Bundle.open(first).manifest.model_id == Bundle.open(second).manifest.model_id
    teacher = Teacher.load(OptimizerSettings(str(first), None, second), None)
    logits, embedding = tapped_model(teacher, ()).parts(images)
    torch.testing.assert_close(logits, network(images), atol=1e-4, rtol=0)
    torch.testing.assert_close(embedding, network[:-1](images), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("released", ["a5c0561/fp32", "merged_tokens"])
def test_a_released_bundle_gives_its_full_model(released, tmp_path):
    old = Bundle.open(ROOT / "tests/released" / released)
    new = Bundle.open(optimize(old.folder, None, tmp_path, device="cpu").bundle)
    np.testing.assert_allclose(Probes.read(new).scores[-1], Probes.read(old).scores[-1], atol=1e-4)


@pytest.mark.slow
def test_a_server_with_no_sample_learns_by_itself(network, small, photos, command, tmp_path):
    model, bundle = save_program(network, tmp_path / "model.pt2"), tmp_path / "bundle"
    assert "--learn" in command("optimize", model, "--out", bundle, *OPTIONS).out
    tuning = {"BRANCH_FROM": small, "TRAIN_MINUTES": "0", "MIN_PHOTOS": "300", "INT8": "0"}
    options = ("--learn", tmp_path / "sample", "--max-disagreement", 0.1)
    with serving(bundle, *options, **{f"DFBNET_{k}": v for k, v in tuning.items()}) as client:
        for image in photos:
            client.post("/classify", content=encode(image)).raise_for_status()
        deadline = time.monotonic() + 400
        while not (learning := client.get("/model").json()["learning"])["rounds"]:
            assert time.monotonic() < deadline and not learning["problem"], learning
            time.sleep(0.5)
        # Whether so small a network gains by exits is up to the clock.
        assert "from 300 images" in learning["outcome"]
        (learner,) = client.server.workers()
        assert os.getpriority(os.PRIO_PROCESS, learner) == 19
        assert "libtorch" not in Path(f"/proc/{client.server.pid}/maps").read_text()
    assert not Path(f"/proc/{learner}").exists()
