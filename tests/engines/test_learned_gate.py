"""The learned gate: what it reads, and that the chain and stored scores agree on it."""

import numpy as np
import pytest

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.task_spec import GateSpec, GateWeights
from dfbnet.engines.calibration.logistic import fit_logistic
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks.one_label import LearnedOneLabel
from helpers import add_flag, edit_manifest


def gate_of(*by_exit):
    zeros = dict.fromkeys(GateWeights.model_fields, 0)
    return {"kind": "learned", "weights": [zeros | weights for weights in by_exit]}


def gates(scores, *by_exit):
    task = LearnedOneLabel(GateSpec(**gate_of(*by_exit)))
    return ExitAnswers.from_scores(np.array(scores, np.float32), task).confidences


def log_odds(chance):
    return np.log(chance / (1 - chance))


SCORES = [0.1, 0.6, 0.3]
TWO_EXITS = gate_of({"odds": 0.5, "margin": 0.5}, {"bias": -1, "same_top": 1, "earlier_odds": 1})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bias", 1),
        ("odds", np.log(1.5)),
        ("margin", np.log(2)),
        ("lead", np.log(0.6) - np.log(SCORES).mean()),
        ("spread", np.log(SCORES).std()),
        ("same_top", 0),
        ("earlier_odds", 0),
    ],
)
def test_each_weight_multiplies_what_its_name_says(name, expected):
    early, last = gates([[SCORES], [SCORES]], {name: 1})
    assert (log_odds(early[0]), last[0]) == pytest.approx((expected, 0.6), abs=1e-6)


def test_a_later_exit_counts_the_one_before_only_where_it_concurs():
    scores = [[SCORES, SCORES[::-1], [0.6, 0.3, 0.1]], [SCORES] * 3, [SCORES] * 3]
    _, second, _ = gates(scores, {"odds": 1}, {"same_top": 1, "earlier_odds": 2})
    concurs = 1 + 2 * log_odds(0.6)
    assert log_odds(second) == pytest.approx([concurs, concurs, 0], abs=1e-6)


def test_a_gate_lies_between_0_and_1_and_shows_scores_that_are_not_finite():
    scores = np.array([[1, 0, 0], [np.nan, 0.5, 0.5]], np.float32)
    for weight in (100, -100):
        task = LearnedOneLabel(GateSpec(**gate_of({"odds": weight})))
        sure, broken = task.gate_at(scores, 0, is_last=False)
        assert (0 < sure < 1, np.isnan(broken)) == (True, True)
        # Stored scores pass such an image on, as the chain does.
        assert gates([scores, scores], {"odds": weight})[0].tolist() == [sure, 0]


@pytest.mark.parametrize("batch", [1, 64])
def test_the_chain_leaves_where_stored_scores_say(own_bundle, pixels, scores, batch):
    version = Bundle.open(own_bundle).manifest.version
    edit_manifest(own_bundle, gate=TWO_EXITS)
    assert Bundle.open(own_bundle).manifest.version != version
    record = ExitAnswers.from_scores(scores, LearnedOneLabel(GateSpec(**TWO_EXITS)))
    first = np.quantile(record.confidences[0], 0.7) + 1e-5
    second = np.median(record.confidences[1, record.confidences[0] <= first]) + 1e-5
    taken, _ = record.replay(thresholds := (first, second, 0))
    assert set(taken) == {0, 1, 2}
    with Classifier.load(own_bundle, device="cpu") as classifier:
        batches = (pixels[start : start + batch] for start in range(0, len(pixels), batch))
        answers = [item for part in batches for item in classifier.classify(part, thresholds)]
    assert [item.exit - 1 for item in answers] == taken.tolist()
    top = scores[taken, np.arange(len(taken))].max(axis=1)
    np.testing.assert_allclose([item.confidence for item in answers], top, atol=1e-4)


def test_a_gate_that_does_not_fit_its_bundle_is_refused(own_bundle):
    edit_manifest(own_bundle, gate=gate_of({}))
    with pytest.raises(DfbnetError, match="weights for each early exit"):
        Bundle.open(own_bundle)
    add_flag(own_bundle, 0, 0.5)
    edit_manifest(own_bundle, gate=TWO_EXITS)
    with pytest.raises(DfbnetError, match="the gate learned does not suit this task"):
        Bundle.open(own_bundle)


def test_a_fit_recovers_from_offsets_that_are_sure_and_wrong():
    outcomes = np.arange(1000) % 4 > 0
    (weight,) = fit_logistic(np.ones((1000, 1)), outcomes, np.array([1e-3]), offsets=25)
    assert 25 + weight == pytest.approx(np.log(3), abs=0.01)
