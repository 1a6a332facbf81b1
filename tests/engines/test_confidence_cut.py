"""`--accept-above`: the task against its decision as a catalogue's code would make it."""

import numpy as np
import pytest
from pydantic import ValidationError

from bound_checks.calibration import run_trials
from dfbnet.engines import Classifier
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.calibration.certify import certify
from dfbnet.engines.evaluation.claims import crossing_facts
from dfbnet.engines.evaluation.class_losses import ClassLosses
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from helpers import PREPROCESSING, add_cuts, forcing, metadata_of

COSTS = Costs(np.array([0.1, 1.1, 1.1]), 1)
CURVES = [{"slope": 2, "offset": 0}] * 2


def cut_at(*cuts, classes=4, curves=(CURVES,), **task):
    metadata = ModelMetadata(
        name="made up",
        labels=[*"abcd"[:classes]],
        preprocessing=PREPROCESSING,
        task={"accept_above": cuts, **task},
        gate={"kind": "same-decision", "curves": curves},
        thresholds=[0, 0],
    )
    return task_of(metadata)


def two_opinions(images):
    random = np.random.default_rng(0)
    odds = np.exp(7 * random.normal(size=(images, 4)) + 0.5 * random.normal(size=(2, images, 4)))
    return (odds / odds.sum(-1, keepdims=True)).astype("f")


@pytest.mark.parametrize("cuts", [(0.8,), (0.3,), (0.6, 0.95)])
@pytest.mark.parametrize("flags", [[], [{"class_id": 2, "above": 0.1}]])
def test_two_answers_agree_if_both_are_under_a_cut_or_over_it_with_one_class(cuts, flags):
    task, scores = cut_at(*cuts, flags=flags), two_opinions(2000)

    def by_hand(row):
        accepted = [row.index(max(row)) if max(row) > cut else None for cut in cuts]
        return accepted, bool(flags) and row[2] > 0.1

    ours, theirs = ([*map(by_hand, rows)] for rows in scores.tolist())
    changed = task.differ(*task.decide(scores))
    assert changed.tolist() == [a != b for a, b in zip(ours, theirs, strict=True)]
    gates = task.gate_at(scores[0], 0, False)
    assert changed[gates > np.quantile(gates, 0.75)].mean() < changed.mean() / 4
    assert (gates[task.flagged(task.decide(scores[0])).any(axis=1)] < task.least_threshold).all()


def test_a_confidence_at_the_cut_is_not_accepted():
    task = cut_at(0.5, 0.75, classes=2)
    fields = [task.fields(np.float32([top, 1 - top])) for top in (0.5, 0.75, 0.76)]
    assert fields == [{"accepted": band > 0, "band": band} for band in range(3)]
    assert cut_at(0.5, classes=2).fields(np.float32([0.6, 0.4])) == {"accepted": True}


def test_a_class_loses_only_answers_that_the_full_model_accepts():
    scores = np.float32(
        [[[0.7, 0.3], [0.4, 0.6], [0.1, 0.9]], [[0.9, 0.1], [0.6, 0.4], [0.1, 0.9]]]
    )
    losses = ClassLosses(ExitAnswers.from_scores(scores, cut_at(0.8, classes=2)))
    assert (losses.answers.tolist(), losses.lost((0, 0)).tolist()) == ([1, 1], [1, 0])


def test_the_bound_on_decisions_holds_where_that_on_the_top_class_says_nothing_of_them():
    scores, goal = two_opinions(20_000), Goal("disagreement", 0.02, 0.95)
    of_tops, of_cuts = (ExitAnswers.from_scores(scores, t) for t in (ONE_LABEL, cut_at(0.8)))
    taken, _ = of_tops.replay(certify(of_tops, None, COSTS, goal).thresholds)
    assert of_cuts.losses[taken, np.arange(len(taken))].mean() > 0.05

    crossed = (scores.max(axis=2) > 0.8).sum(axis=0) == 1
    assert of_tops.crossings(taken)[0.8] == (crossed & (taken == 0)).mean()
    assert "cross 0.9. If you act on such a cut, pass --accept-above" in str(
        crossing_facts(of_tops.crossings(taken))
    )
    assert crossing_facts(of_cuts.crossings(taken)) == {}

    trials = run_trials(of_cuts, None, COSTS, goal, draws=40, size=1500)
    assert trials.broken <= 4
    assert np.median(trials.speedups) > 1.8


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: cut_at(0.9, 0.8), "must ascend"),
        (lambda: cut_at(1), "less than 1"),
        (lambda: cut_at(0.8, curves=()), "2 curves for each early exit"),
        (
            lambda: metadata_of(3, kind="multi-label", tag_thresholds=[0.5], accept_above=[0.8]),
            "needs a task with a top class",
        ),
    ],
)
def test_a_cut_that_cannot_be_is_refused(make, problem):
    with pytest.raises(ValidationError, match=problem):
        make()


def test_an_answer_says_whether_it_is_accepted(bundle, own_bundle, pixels, scores):
    add_cuts(own_bundle, cut := float(np.median(scores[0].max(axis=1))))
    with Classifier.load(own_bundle) as classifier, Classifier.load(bundle) as with_no_cut:
        answers, (other,) = (
            classifier.classify(pixels, forcing(0)),
            with_no_cut.classify(pixels[:1]),
        )
    assert [item.accepted for item in answers] == (scores[0].max(axis=1) > cut).tolist()
    assert answers[0].to_dict()["accepted"] is answers[0].accepted
    assert (other.accepted, other.kept, other.outputs) == (None, None, None)
    assert not other.to_dict().keys() & {"accepted", "kept", "outputs"}
