"""What a proof does for a class with 2% of the traffic: with no flag, and with one."""

import numpy as np
import pytest

from bound_checks.calibration import run_trials
from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration import certify as calibration
from dfbnet.engines.calibration.certify import certify
from dfbnet.engines.calibration.uncertified import expected_speedup, fastest_within
from dfbnet.engines.evaluation.class_losses import class_facts, collapse_warning
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from helpers import metadata_of, rare_class_scores

COSTS = Costs(np.array([0.1, 1.1, 1.1]), main_ms=1)
GOAL, WITH_RECALL = Goal("disagreement", 0.02, 0.95), Goal("disagreement", 0.02, 0.95, 0.95)
SCORES = rare_class_scores(20_000)
FLAGGING = task_of(metadata_of(2, flags=[{"class_id": 1, "above": 0.2}], weights=[40]))
PLAIN, FLAGGED = (ExitAnswers.from_scores(SCORES, task) for task in (ONE_LABEL, FLAGGING))
SAMPLE = np.arange(6500)


def under_the_guard(proof, scores):
    metadata = metadata_of(2, "top-probability").with_guard(proof.chosen.guard)
    return ExitAnswers.from_scores(scores, task_of(metadata))


def lost_of_the_class(answers, thresholds):
    is_rare = answers.full_answers == 1
    return int((answers.replay(thresholds)[1][is_rare] != 1).sum()), int(is_rare.sum())


def test_a_class_that_would_collapse_is_guarded_and_the_summary_says_so():
    sample = PLAIN.select(SAMPLE)
    proof = certify(sample, None, COSTS, GOAL)
    guarded = under_the_guard(proof, SCORES[:, len(SAMPLE) :])
    lost, answers = lost_of_the_class(guarded, proof.thresholds)
    assert lost < 0.15 * answers
    assert COSTS.speedup(guarded.replay(proof.thresholds)[0]) > 5
    facts = class_facts(proof.worst_classes(["safe", "hand gun"]), ONE_LABEL.spec)
    assert facts["Guarded"].startswith("hand gun, ")
    assert "--flag 'hand gun'" in facts["Guarded"]

    # The bound alone would let most of the class go.
    lost, answers = lost_of_the_class(sample, proof.thresholds)
    assert lost > answers / 2
    # A checkpoint holds no guard, so its thresholds are stricter.
    ((attached, _),) = fastest_within(sample, COSTS, [0.02]).values()
    assert lost_of_the_class(sample, attached)[0] <= 0.15 * answers


def test_a_flag_keeps_its_recall_and_its_images_reach_the_full_model():
    proof = certify(FLAGGED.select(np.arange(10_000)), None, COSTS, WITH_RECALL)
    taken, answers = FLAGGED.replay(proof.thresholds)
    raised, of_full = FLAGGING.flagged(answers)[:, 0], SCORES[1, :, 1] > 0.2
    assert (taken[raised] == 1).all()
    assert raised[of_full].mean() >= 0.95
    assert COSTS.speedup(taken) > 4
    assert proof.flags[0].label == "class 1"
    assert proof.flags[0].lost < 0.05 * proof.flags[0].flagged


def test_too_few_flagged_images_are_counted_for_the_user():
    few = np.concatenate(
        [np.flatnonzero(FLAGGED.flagged)[:30], np.flatnonzero(~FLAGGED.flagged)[:1470]]
    )
    with pytest.raises(DfbnetError, match=r"recall takes 74\. At least \d\d more flagged images"):
        certify(FLAGGED.select(few), None, COSTS, WITH_RECALL)


@pytest.mark.slow
def test_a_recall_breaks_no_more_often_than_allowed(monkeypatch):
    goal = Goal("disagreement", 0.02, confidence=0.8, min_recall=0.95)
    trials = run_trials(FLAGGED, None, COSTS, goal, draws=40, size=4000)
    assert trials.recall_broken <= 0.2 * 40 < len(trials.speedups) - 20

    # The same count condemns a procedure that trusts what it sees.
    monkeypatch.setattr(calibration, "is_recall_proved", lambda lost, r, *_: lost.mean() <= 1 - r)
    assert run_trials(FLAGGED, None, COSTS, goal, draws=40, size=4000).recall_broken > 0.2 * 40


@pytest.mark.slow
def test_with_many_tags_only_their_overlap_can_be_promised():
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(3000, 600)) - 2.5
    haze = random.uniform(0.05, 0.3, (3000, 1)) * random.normal(size=logits.shape)
    scores = (1 / (1 + np.exp(-np.array([logits + haze, logits])))).astype(np.float32)
    task = task_of(metadata_of(600, "tag-overlap", kind="multi-label", tag_thresholds=[0.5]))
    answers = ExitAnswers.from_scores(scores, task)
    proof = certify(answers, None, COSTS, GOAL)
    assert proof is None or COSTS.speedup(answers.replay(proof.thresholds)[0]) < 1
    trials = run_trials(answers, None, COSTS, Goal("tag_mismatch", 0.08, 0.8), draws=25, size=600)
    assert trials.broken <= 0.2 * 25
    assert np.median(trials.speedups) > 1.5


def test_a_class_that_any_exit_would_collapse_is_named():
    scores = SCORES[:, :4000].copy()
    scores[:, 40:], scores[0, :40], scores[1, :40] = (0.99, 0.01), (0.9999, 0.0001), (0.1, 0.9)
    proof = certify(ExitAnswers.from_scores(scores, ONE_LABEL), None, COSTS, GOAL)
    assert under_the_guard(proof, scores).replay(proof.thresholds)[0].all()
    assert "--flag weapon" in collapse_warning(proof.worst_classes(["safe", "weapon"]))


def test_fusion_does_not_outvote_the_full_models_flag():
    scores = np.array([[[1, 0]], [[0.7, 0.3]]], np.float32)
    _, answers = ExitAnswers.from_scores(scores, FLAGGING).replay((1, 0.75))
    assert FLAGGING.flagged(answers).all()


def test_a_plan_with_few_flagged_images_is_not_taken_for_a_slow_one():
    few, many = (expected_speedup(FLAGGED.select(np.arange(n)), COSTS, 0.017) for n in (700, 9000))
    assert few > many / 2 > 3
