"""Flags, tags and sigmoids: each task against its decision as a user's code would make it."""

import csv
import io
import json
from itertools import product

import numpy as np
import pytest
from pydantic import ValidationError

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.runtime.tasks import task_of
from helpers import add_flag, certify_by_hand, edit_manifest, forcing, metadata_of, run, save_images

CLASSES = 11
FLAGS = [{"class_id": 2, "above": 0.2}, {"class_id": 9}]
CUTOFFS = np.linspace(0.1, 1, CLASSES).tolist()
MANY = {"kind": "multi-label", "tag_thresholds": CUTOFFS}


def top_and_flags(row):
    top = row.index(max(row))
    return top, {2} if row[2] > 0.2 else set(), {9} if top == 9 else set()


def tags(row, cutoffs=CUTOFFS):
    return None, {n for n, cutoff in enumerate(cutoffs) if row[n] > cutoff}, set()


TASKS = {
    "flags": (metadata_of(CLASSES, flags=FLAGS), top_and_flags),
    "top sigmoid": (
        metadata_of(CLASSES, kind="top-sigmoid"),
        lambda row: (np.argmax(row), set(), set()),
    ),
    "top sigmoid, flags": (metadata_of(CLASSES, kind="top-sigmoid", flags=FLAGS), top_and_flags),
    "tags": (metadata_of(CLASSES, **MANY), tags),
    "overlap": (metadata_of(CLASSES, "tag-overlap", **MANY), tags),
    "tags, flags": (
        metadata_of(CLASSES, flags=FLAGS, **MANY),
        lambda row: tags(row, [*CUTOFFS[:2], 0.2, *CUTOFFS[3:]]),
    ),
}


def two_opinions(metadata, images=400):
    random = np.random.default_rng(0)
    odds = np.exp(
        2.5 * random.normal(size=(images, CLASSES))
        + 0.5 * random.normal(size=(2, images, CLASSES))
        - 2
    )
    return (
        odds / (1 + odds if metadata.task.has_sigmoids else odds.sum(-1, keepdims=True))
    ).astype("f")


@pytest.mark.parametrize(("metadata", "by_hand"), TASKS.values(), ids=TASKS)
def test_an_answer_changes_when_what_the_user_does_changes(metadata, by_hand):
    task, scores = task_of(metadata), two_opinions(metadata)
    ours, theirs = ([by_hand(row) for row in rows.tolist()] for rows in scores)
    changed = task.differ(*task.decide(scores))
    assert changed.tolist() == [a != b for a, b in zip(ours, theirs, strict=True)]
    assert 0 < changed.mean() < 1
    for row, (_, some, others) in zip(scores[0], ours, strict=True):
        assert task.tags(row) == sorted(some | others, key=lambda n: -row[n])
        raised = [flag.class_id in some | others for flag in metadata.task.flags]
        assert task.flags_of(row) == np.flatnonzero(raised).tolist()


@pytest.mark.parametrize(("metadata", "by_hand"), TASKS.values(), ids=TASKS)
def test_a_gate_is_lower_where_the_answer_changes_and_lets_no_flag_out(metadata, by_hand):
    task, scores = task_of(metadata), two_opinions(metadata)
    gates, decisions = task.gate(scores[0], 3), task.decide(scores)
    flagged, changed = task.flagged(decisions[0]).any(axis=1), task.differ(*decisions)
    assert gates[~flagged & changed].mean() < gates[~flagged & ~changed].mean() - 0.05
    assert (gates[flagged] < task.least_threshold).all()
    assert flagged.any() == bool(metadata.task.flags)

    rounded = np.array([np.zeros(CLASSES), np.ones(CLASSES), np.eye(CLASSES)[3]], np.float32)
    assert ((task.gate(rounded) > 0) & (task.gate(rounded) <= 1)).all()
    scores[0, :, 5] = np.nan
    assert np.isnan(task.gate(scores[0])).all()


def test_a_score_at_its_threshold_is_not_above_it():
    task = task_of(metadata_of(3, kind="multi-label", tag_thresholds=[0.5, 0.1, 1]))
    # In float32, 0.1 is a little more than the user's 0.1.
    assert task.tags(np.array([0.5, 0.1, 1], np.float32)) == [1]


def test_tags_in_common_are_those_that_both_give_of_those_that_either_gives():
    task = task_of(metadata_of(CLASSES, kind="multi-label", tag_thresholds=[0.5]))
    sets = [set(), {0}, {0, 8, 10}, {8, 10}, {1, 2, 3, 8}]
    rows = np.array([[n in tags for n in range(CLASSES)] for tags in sets], np.float32)
    decisions = task.decide(rows)
    for (a, ours), (b, theirs) in product(zip(sets, decisions, strict=True), repeat=2):
        expected = len(a & b) / len(a | b) if a | b else 1
        assert 1 - task.losses(ours, theirs, "tag_mismatch") == pytest.approx(expected)
    images, classes = task.classes_in(decisions)
    assert [set(classes[images == n]) for n in range(len(sets))] == sets


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"flags": [{"class_id": 3}]}, "not among the 3 labels"),
        ({"flags": [{"class_id": 1}] * 2}, "two flags"),
        ({"kind": "multi-label"}, "tag thresholds go with"),
        ({"kind": "multi-label", "tag_thresholds": [0.5] * 2}, "one per label"),
        ({"kind": "top-sigmoid", "gate": "top-probability"}, "does not suit"),
        ({"flags": [{"class_id": 1}], "weights": [1, 2]}, "one weight per flag"),
    ],
)
def test_a_task_that_does_not_fit_its_model_is_refused(fields, problem):
    with pytest.raises(ValidationError, match=problem):
        metadata_of(3, **fields)


def test_the_task_is_part_of_the_version_and_of_the_certificate(own_bundle):
    versions = set()
    for change in (
        lambda: add_flag(own_bundle, 1, 0.2),
        lambda: add_flag(own_bundle, 1, 0.3),
        lambda: edit_manifest(own_bundle, gate={"kind": "same-decision", "sharpness": [2, 2]}),
    ):
        certify_by_hand(own_bundle, (0.5, 0.5, 0.0))
        before = Bundle.open(own_bundle).manifest
        change()
        after = Bundle.open(own_bundle).manifest
        assert (bool(before.certificate), after.certificate) == (True, None)
        versions |= {before.version, after.version}
    assert len(versions) == 4


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_every_exit_of_a_tagger_gives_its_sigmoids(tagger, pixels, backend):
    with Classifier.load(tagger.bundle, backend=backend, device="cpu") as classifier:
        for index in range(3):
            answers = classifier.classify(pixels, forcing(index))
            found = [answer.probabilities for answer in answers]
            np.testing.assert_allclose(found, tagger.scores[index], atol=1e-5)
            raised = [{tag["class_id"] for tag in answer.tags} for answer in answers]
            assert raised == [set(np.flatnonzero(row)) for row in tagger.raised[index]]


@pytest.mark.slow
def test_the_commands_take_a_tagger(tagger, pixels, tmp_path):
    (folder := tmp_path / "images" / "not a tag").mkdir(parents=True)
    save_images(pixels, folder)
    labels = np.array(Bundle.open(tagger.bundle).manifest.labels)
    options = ("--bundle", tagger.bundle, "--thresholds", "1,1,0", "--csv")
    printed = run("dfbnet", "classify", folder / "0.png", *options).stdout
    (row,) = csv.DictReader(io.StringIO(printed))
    assert set(json.loads(row["tags"])) == set(labels[tagger.raised[2, 0]]) != set()

    job = (tagger.bundle, "--data", folder.parent, "--json")
    report = ("--thresholds", "0,0,0", "--report", tmp_path / "report.html")
    (row,) = json.loads(run("dfbnet", "evaluate", *job, *report).stdout)["rows"]
    early, _, full = tagger.raised
    either = (early | full).sum(axis=1)
    overlap = np.where(either, (early & full).sum(axis=1) / np.maximum(either, 1), 1)
    assert (row["error"], row["disagreement"]) == (None, (early != full).any(axis=1).mean())
    assert row["tag_overlap"] == pytest.approx(overlap.mean())

    done = json.loads(run("dfbnet", "calibrate", *job, "--min-recall", 0.6).stdout)
    assert (done["certificate"]["risk"], done["certificate"]["bound"]) == ("tag_mismatch", 0.4)
    assert 0.6 < done["tag_overlap"] < 1
    refusal = run("dfbnet", "calibrate", *job, "--max-accuracy-loss", 0.1, status=1)
    assert "many labels" in refusal.stderr
