"""The statistics behind `dfbnet calibrate`, on simulated scores."""

import itertools

import numpy as np
import pytest

from bound_checks.calibration import run_trials
from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration import certify as calibration
from dfbnet.engines.calibration.bounds import (
    betting_p_value,
    binomial_p_value,
    fewest_tested,
    is_proved,
)
from dfbnet.engines.calibration.certify import certify
from dfbnet.engines.calibration.parts import Parts
from dfbnet.engines.calibration.search import candidates, with_best_fusion
from dfbnet.engines.calibration.uncertified import reach_speedup
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from simulated_exits import simulated_model

RISKS = ["disagreement", "accuracy_loss"]


@pytest.fixture(scope="module")
def world():
    return simulated_model(exits=3, images=20_000)


@pytest.mark.parametrize("risk", RISKS)
@pytest.mark.slow
def test_the_bound_breaks_no_more_often_than_allowed(world, risk, monkeypatch):
    goal = Goal(risk, 0.03, confidence=0.8)
    trials = run_trials(*world, goal, draws=60, size=600)
    assert trials.broken <= 0.2 * 60
    assert len(trials.speedups) > 50
    assert np.median(trials.speedups) > 2

    # The same count condemns a procedure that trusts what it sees, before all 60 are drawn.
    monkeypatch.setattr(calibration, "is_proved", lambda _, lost, bound, *__: lost.mean() <= bound)
    assert run_trials(*world, goal, draws=36, size=600).broken > 0.2 * 60


@pytest.mark.parametrize(("harm", "help_"), [(0.02, 0), (0.05, 0.03), (0.41, 0.39)])
def test_the_bet_is_valid_right_at_the_bound(harm, help_):
    chances = [help_, 1 - harm - help_, harm]
    samples = np.random.default_rng(0).choice(np.int8([-1, 0, 1]), (2000, 500), p=chances)
    assert np.mean([betting_p_value(row, 0.02, 0.05) <= 0.05 for row in samples]) <= 0.05


def test_the_bet_proves_half_a_point_on_4000_images():
    losses = np.random.default_rng(0).permutation(np.repeat(np.int8([1, -1, 0]), [24, 20, 3956]))
    assert is_proved("accuracy_loss", losses, 0.005, 0.95)
    assert not is_proved("accuracy_loss", losses, 0.002, 0.95)


def test_the_binomial_tail_is_exact():
    assert binomial_p_value(np.int8([0, 1, 0]), 0.1) == pytest.approx(0.9**3 + 3 * 0.1 * 0.9**2)


@pytest.mark.parametrize("risk", RISKS)
@pytest.mark.parametrize(("bound", "confidence"), [(0.01, 0.95), (0.3, 0.5), (0.002, 0.999)])
def test_the_stated_minimum_is_the_true_one(risk, bound, confidence):
    fewest = fewest_tested(risk, bound, confidence)
    proved = [
        is_proved(risk, np.zeros(n, np.int8), bound, confidence) for n in (fewest - 1, fewest)
    ]
    assert proved == [False, True]


def test_one_percent_needs_373_images_and_they_can_be_enough(world):
    answers, _, costs = world
    flawless = ExitAnswers(answers.confidences, np.zeros_like(answers.decisions), ONE_LABEL)
    goal = Goal("disagreement", 0.01, 0.95)
    with pytest.raises(DfbnetError, match=r"at least 373 images in all \(299 to test on"):
        certify(flawless.select(np.arange(372)), None, costs, goal)
    assert certify(flawless.select(np.arange(373)), None, costs, goal).tested == 299


def test_useless_branches_are_not_certified(world):
    answers, _, costs = world
    classes = answers.decisions.copy()
    classes[:2] = classes[2] + 1
    sample = ExitAnswers(answers.confidences, classes, ONE_LABEL).select(np.arange(373))
    proof = certify(sample, None, costs, Goal("disagreement", 0.01, 0.95))
    assert proof is None


def test_the_search_is_nearly_as_good_as_a_full_grid(world):
    answers, _, costs = world

    def measured(thresholds):
        taken, given = answers.replay(thresholds)
        return np.mean(given != answers.full_answers), costs.speedup(taken)

    proof = certify(answers, None, costs, Goal("disagreement", 0.02, 0.95))
    changed, speedup = measured(proof.thresholds)
    grid = [measured((*pair, 0)) for pair in itertools.product(np.linspace(0.3, 1, 36), repeat=2)]
    assert 0.015 < changed < 0.02
    assert speedup > 0.97 * max(fast for risk, fast in grid if risk <= changed)
    assert proof.thresholds[-1] == 0


@pytest.mark.parametrize("exits", [2, 6])
def test_any_number_of_exits(exits):
    answers, truth, costs = simulated_model(exits, 3000)
    proof = certify(answers, truth, costs, Goal("accuracy_loss", 0.02, 0.95))
    assert costs.speedup(answers.replay(proof.thresholds)[0]) > 2


def test_a_single_exit_has_nothing_to_certify():
    assert certify(*simulated_model(1, 500), Goal("disagreement", 0.1, 0.95)) is None


def test_fusion_is_chosen_only_where_it_gains():
    confidences = np.float32([[0.1, 0.1], [0.6, 0.8]])
    truth = np.array([1, 1])
    helps = ExitAnswers(confidences, np.array([[0, 0], [0, 1], [1, 0]]), ONE_LABEL)
    ties = ExitAnswers(confidences, np.array([[0, 0], [0, 1], [0, 1]]), ONE_LABEL)
    assert with_best_fusion(helps, (0.9, 0.0), truth) == (0.9, 0.75)
    assert with_best_fusion(ties, (0.9, 0.0), truth) == (0.9, 0.0)


def test_a_speedup_is_reached_at_the_least_cost(world):
    answers, _, costs = world
    taken, _ = answers.replay(reach_speedup(answers, None, costs, 4))
    assert 4 <= costs.speedup(taken) < 4.1
    with pytest.raises(DfbnetError, match=r"the most that this model gives here is 6\.67"):
        reach_speedup(answers, None, costs, 7)


def test_candidates_leave_no_wide_gap_for_a_bound_to_fall_into():
    # Among the less confident half, errors are as likely anywhere, so the optimum leaps over it.
    random = np.random.default_rng(0)
    confidences = random.uniform(0.5, 1, (2, 1000))
    wrong = (confidences[0] < 0.75) & (random.random(1000) < 0.2)
    answers = ExitAnswers(confidences, np.stack([wrong, *np.zeros((2, 1000), np.intp)]), ONE_LABEL)
    found = candidates(answers, Costs(np.array([0.2, 1.2, 1.2]), main_ms=1))
    shares = [0, *(np.mean(answers.replay(thresholds)[0] == 0) for thresholds in found)]
    assert (shares[-1], np.diff(shares).max() < 0.02) == (1, True)


def with_one_popular_mistake(seed):
    """2,000 files, of which 5% are one image that exit 1 is sure of and gets wrong."""
    answers, _, costs = simulated_model(2, 2000)
    wrong = answers.decisions[0] != answers.full_answers
    popular = (answers.confidences[0] * wrong).argmax()
    files = np.where(np.random.default_rng(seed).random(2000) < 0.05, popular, np.arange(2000))
    _, firsts, inverse = np.unique(files, return_index=True, return_inverse=True)
    return answers.select(files), firsts[inverse], costs


@pytest.mark.parametrize("seed", range(10))
def test_a_repeated_image_counts_as_often_as_it_comes(seed):
    traffic, originals, costs = with_one_popular_mistake(seed)
    # Whichever part the image first falls in, and even if the branches were trained on it.
    trained_on = (np.bincount(originals)[originals] > 1) & bool(seed % 2)
    goal = Goal("disagreement", 0.02, 0.95)
    proof = certify(traffic, None, costs, goal, Parts.at_random(originals, trained_on))
    assert (traffic.replay(proof.thresholds)[1] != traffic.full_answers).mean() <= 0.02


def test_a_folder_that_was_copied_proves_no_more_than_one_copy():
    answers, _, costs = simulated_model(2, 500)
    files = np.tile(np.arange(500), 8)
    parts = Parts.at_random(files)
    assert sorted(files[[*parts.ordering.one_of_each, *parts.fresh.one_of_each]]) == [*range(500)]
    proof = certify(answers.select(files), None, costs, Goal("disagreement", 0.02, 0.95), parts)
    changed = answers.replay(proof.thresholds)[1] != answers.full_answers
    # The most that 400 different images allow.
    assert (proof.tested_groups, changed[files[parts.fresh.one_of_each]].sum() <= 3) == (400, True)
