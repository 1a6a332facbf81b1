"""The guard of a class that collapses: its choice, its gate, and why the certificate holds."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

from bound_checks.rare_classes import SIMULATED_COSTS, run_draws, simulated_scores
from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.bundle.task_spec import GateWeights, GuardSpec
from dfbnet.engines.calibration.certify import certify
from dfbnet.engines.calibration.class_guard import ClassGuard
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.class_losses import ClassLosses, class_facts
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.export.exporter import export_bundle
from helpers import PREPROCESSING, edit_manifest, save_images
from torch_fixtures import command, quick_tracing  # noqa: F401

GOAL = Goal("disagreement", 0.02, 0.95)
_WEIGHTS = dict.fromkeys(GateWeights.model_fields, 0.1) | {"odds": 1, "earlier_odds": -0.3}
_SAME = {"kind": "same-decision", "sharpness": [3, 3]}
TASKS = {
    "one label": {},
    "learned": {"gate": {"kind": "learned", "weights": [_WEIGHTS] * 2}},
    "a flag": {"task": {"flags": [{"class_id": 2, "above": 0.3}]}, "gate": _SAME},
    "top sigmoid": {"task": {"kind": "top-sigmoid"}, "gate": _SAME},
    "tags": {"task": {"kind": "multi-label", "tag_thresholds": [0.5]}, "gate": _SAME},
}


def metadata_with(classes, exits, **changes):
    labels = [f"class {number}" for number in range(classes)]
    thresholds = [0] * exits
    return ModelMetadata(
        name="made up", labels=labels, preprocessing=PREPROCESSING, thresholds=thresholds, **changes
    )


def three_exits(metadata, images, seed):
    """Both early exits underrate class 1, which is rare."""
    random = np.random.default_rng(seed)
    truth = random.choice(5, images, p=[0.3, 0.01, 0.09, 0.3, 0.3])
    full = 8 * np.eye(5)[truth] + random.normal(size=(images, 5)) - 4
    full[:, 1] -= 1
    full[truth == 1, 0] += 3 * (not metadata.task.is_multi_label)
    logits = full + random.normal(size=(3, images, 5)) * np.array([1, 0.6, 0])[:, None, None]
    logits[:2, :, 1] -= 5.5
    return (expit(logits) if metadata.task.has_sigmoids else softmax(logits, -1)).astype(np.float32)


def test_a_class_with_under_twenty_answers_is_protected_on_unseen_images():
    unseen = simulated_scores(20, 20_000, seed=100)
    pairs = ((simulated_scores(20, 2400, seed), unseen) for seed in range(12))
    draws = list(run_draws(metadata_with(20, 2), pairs, SIMULATED_COSTS))
    before, after = np.mean([[lost[1] / d.answers[1] for lost in d.lost] for d in draws], axis=0)
    assert before > 0.7
    assert after < 0.12
    assert np.mean([draw.speedups[1] / draw.speedups[0] for draw in draws]) > 0.9


@pytest.mark.parametrize("name", TASKS)
def test_every_task_is_protected_and_no_image_but_a_suspect_is_held(name):
    metadata = metadata_with(5, 3, **TASKS[name])
    sample, unseen = three_exits(metadata, 6000, 0), three_exits(metadata, 20_000, 1)
    answers, plain = (ExitAnswers.from_scores(item, task_of(metadata)) for item in (sample, unseen))
    chosen = ClassGuard(answers).choose([(np.quantile(answers.confidences[0], 0.4), 0, 0)], 0.02)
    assert [*chosen.guard.cuts] == [1]
    guarded = ExitAnswers.from_scores(unseen, task_of(metadata.with_guard(chosen.guard)))
    losses = ClassLosses(plain)
    assert losses.lost(chosen.proved)[1] > 0.5 * losses.answers[1]
    assert ClassLosses(guarded).lost(chosen.thresholds)[1] < 0.15 * losses.answers[1]
    held = (guarded.replay(chosen.thresholds)[0] == 2) & ~plain.flagged.any(axis=1)
    assert held.mean() < 0.03
    # The summary's count needs no scores, and is the one that the gate gives.
    served = ExitAnswers.from_scores(sample, guarded.task)
    worst, *_ = chosen.worst_classes(metadata.labels)
    assert (worst.label, worst.is_guarded) == ("class 1", True)
    assert worst.lost == ClassLosses(served).lost(chosen.thresholds)[1]


@pytest.mark.parametrize("name", TASKS)
def test_under_any_guard_an_image_keeps_its_exit_or_reaches_the_full_model(name):
    """So the proof of the unguarded thresholds covers a guard that its own images chose."""
    metadata, random = metadata_with(5, 3, **TASKS[name]), np.random.default_rng(0)
    logits = 3 * random.normal(size=(3, 2000, 5))
    scores = (expit(logits) if metadata.task.has_sigmoids else softmax(logits, -1)).astype(
        np.float32
    )
    plain = ExitAnswers.from_scores(scores, task_of(metadata))
    for _ in range(20):
        classes = [{"class_id": n, "cut": random.random() / 5} for n in random.integers(5, size=2)]
        guard = GuardSpec(classes=classes, floors=random.random(2) / 2)
        guarded = ExitAnswers.from_scores(scores, task_of(metadata.with_guard(guard)))
        proved = [*(random.random(2) - 0.3).clip(0), 0]
        served = [*np.maximum(proved[:2], guarded.task.least_threshold), 0]
        before, after = plain.replay(proved)[0], guarded.replay(served)[0]
        assert set(after[after != before]) == {2}
        assert not guarded.replay((0, 0, 0))[0].any(), "a threshold of 0 must always exit"


def answers_of(in_class, lost, gate=1.0):
    full = (np.arange(200) < in_class).astype(int)
    early = full * (np.arange(200) >= lost)
    gates, missed = np.full((2, 200), gate), np.full((1, 200), 0.05)
    return ExitAnswers(gates, np.array([early, full, full]), ONE_LABEL, missed_scores=missed)


@pytest.mark.parametrize(
    ("answers", "lost", "acts"),
    [(2, 2, False), (3, 3, True), (15, 4, True), (20, 3, False), (100, 15, False), (100, 16, True)],
)
def test_it_acts_from_three_lost_and_over_15_percent(answers, lost, acts):
    chosen = ClassGuard(answers_of(answers, lost)).choose([(0.9, 0)], 0.02)
    assert (chosen.thresholds, bool(chosen.guard)) == ((0.9, 0), acts)
    facts = class_facts(chosen.worst_classes(["safe", "hand gun"]), ONE_LABEL.spec)
    assert "May collapse" not in facts
    assert ("--flag 'hand gun'" in facts.get("Guarded", "")) == acts


@pytest.mark.parametrize(("gate", "acts"), [(0.86, True), (0.84, False)])
def test_it_acts_where_only_a_full_error_budget_would_collapse_the_class(gate, acts):
    assert bool(ClassGuard(answers_of(15, 10, gate)).choose([(0.9, 0)], 0.02).guard) == acts


@pytest.mark.parametrize(("bound", "acts"), [(0.1, True), (0.2, False)])
def test_a_class_that_loses_about_a_loose_bound_is_left_alone(bound, acts):
    assert bool(ClassGuard(answers_of(100, 20)).choose([(0.9, 0)], bound).guard) == acts


def test_a_bound_on_accuracy_passes_over_thresholds_instead():
    scores = simulated_scores(20, 6000, seed=0)
    answers, truth = ExitAnswers.from_scores(scores, ONE_LABEL), scores[-1].argmax(axis=1)
    proof = certify(answers, truth, SIMULATED_COSTS, Goal("accuracy_loss", 0.02, 0.95))
    assert (proof.chosen.guard, proof.chosen.held_back) == (None, [1])
    assert not ClassGuard(answers).collapsing(proof.thresholds)
    assert class_facts(proof.worst_classes([*"ab" * 10]), ONE_LABEL.spec)[
        "May collapse"
    ].startswith("b. ")


def test_the_proof_counts_what_the_full_model_would_change_on_a_gpus_pixels():
    answers = answers_of(15, 0)
    decisions = answers.decisions.copy()
    decisions[1, :2] = 0
    both = replace(answers, gpu_decoded=replace(answers, decisions=decisions))
    assert ThresholdTrial.run((0, 0), both, None).losses.sum() == 2


@pytest.fixture
def guard(scores):
    """It holds about half of the tiny model's images."""
    runner_up = int(scores[0].mean(axis=0).argsort()[-2])
    cut = float(np.median(scores[0, :, runner_up]))
    return GuardSpec(classes=[{"class_id": runner_up, "cut": cut}], floors=[0, 0])


@pytest.mark.parametrize("batch", [1, 64])
def test_the_chain_follows_a_stored_guard(own_bundle, pixels, scores, guard, batch):
    version = Bundle.open(own_bundle).manifest.version
    edit_manifest(own_bundle, gate={"guard": guard.model_dump()})
    manifest = Bundle.open(own_bundle).manifest
    assert manifest.version != version
    taken, _ = ExitAnswers.from_scores(scores, task_of(manifest)).replay((0.01, 0.01, 0))
    assert set(taken) == {0, 2}
    with Classifier.load(own_bundle, device="cpu") as classifier:
        batches = (pixels[start : start + batch] for start in range(0, len(pixels), batch))
        answers = [item for part in batches for item in classifier.classify(part, (0.01, 0.01, 0))]
    assert [item.exit - 1 for item in answers] == taken.tolist()


@pytest.mark.parametrize(
    ("class_id", "floors", "problem"), [(99, [0, 0], "not among the"), (0, [0], "one floor for")]
)
def test_a_guard_that_does_not_fit_its_bundle_is_refused(own_bundle, class_id, floors, problem):
    guard = {"classes": [{"class_id": class_id, "cut": 0.1}], "floors": floors}
    edit_manifest(own_bundle, gate={"guard": guard})
    with pytest.raises(DfbnetError, match=problem):
        Bundle.open(own_bundle)


@pytest.mark.slow
def test_calibrate_stores_its_guard_which_outlasts_an_export_and_not_the_next_calibration(
    own_bundle,
    checkpoint_file,
    pixels,
    scores,
    guard,
    tmp_path,
    monkeypatch,
    command,  # noqa: F811
):
    def calibrate():
        arguments = ("--data", data, "--max-disagreement", 0.99, "--json")
        result = json.loads(command("calibrate", own_bundle, *arguments).out)
        manifest = Bundle.open(own_bundle).manifest
        answers = ExitAnswers.from_scores(scores, task_of(manifest))
        shares = np.bincount(answers.replay(manifest.thresholds)[0], minlength=4) / len(pixels)
        assert result["exit_ratios"] == pytest.approx(shares)
        assert manifest.certificate.gate == manifest.gate
        return manifest, shares[2]

    (data := tmp_path / "data").mkdir()
    save_images(pixels, data)
    with monkeypatch.context() as patch:
        # An untrained branch needs a bound so loose that no class counts as collapsing.
        patch.setattr(ClassGuard, "_guard_for", lambda *_: guard)
        guarded, held = calibrate()
    assert guarded.gate.guard == guard
    exported = export_bundle(checkpoint_file, own_bundle, "fp32", max_batch=4, device="cpu")
    assert exported.bundle.manifest.certificate == guarded.certificate
    assert exported.bundle.manifest.gate.guard == guard
    afresh, reaching = calibrate()
    assert afresh.gate.guard is None
    assert reaching < held
