"""The error budget's rule, on made-up scores."""

import math

import numpy as np
import pytest

from bound_checks.server_budget import IN_FLIGHT, most_past, replay, with_disguised_flags
from dfbnet.engines.budget.rule import ErrorBudget, Terms, charge, new_state
from dfbnet.engines.budget.sampling_bounds import interval
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from helpers import metadata_of, rare_class_scores

GOAL = Goal("disagreement", 0.02, 0.95)
EASY, HARD, TREACHEROUS = np.arange(3000).reshape(3, -1)


@pytest.fixture(scope="module")
def answers():
    """Exit 1 is mostly sure; often unsure; and sure and always wrong."""
    random = np.random.default_rng(0)
    doubts = np.concatenate([random.beta(0.15, 9, 1000), random.beta(1, 3, 1000), [1e-4] * 1000])
    wrong = (random.random(3000) < doubts) | (doubts == 1e-4)
    return ExitAnswers(np.array([1 - doubts, [1] * 3000]), np.outer([1, 0, 0], wrong), ONE_LABEL)


def budget_for(goal=GOAL, base=(0.8, 0), is_certified=True, lowest=None, audit_rate=None):
    terms = Terms.of(goal, audit_rate)
    state = new_state(terms, bool(goal.min_recall), is_certified)
    budget = ErrorBudget(goal, terms, state, base, lowest or (0,) * len(base))
    budget.take_over("exits", is_certified)
    return budget


def stream(seed, *phases):
    random = np.random.default_rng(seed)
    return np.concatenate([random.choice(kind, length) for kind, length in phases])


@pytest.mark.parametrize("rate", [None, 0.3, 1])
@pytest.mark.parametrize("loss", [1, 0.3])
def test_a_charge_makes_a_supermartingale_at_every_chance(rate, loss):
    terms = Terms.of(GOAL, rate)
    stake = terms.stake
    for chance in np.linspace(terms.audit_rate, 1, 20):
        paid = loss * charge(chance, stake)
        mean = (1 - chance) * math.exp(stake * loss) + chance * math.exp(-stake * paid)
        assert mean == pytest.approx(1, abs=1e-12) if loss == 1 else mean <= 1 + 1e-12


def test_the_slack_at_two_percent_is_at_most_400_and_shrinks_with_the_bound_and_more_audits():
    tight = Goal("disagreement", 0.001, 0.95)
    assert Terms.of(GOAL, 0.5).slack < Terms.of(tight).slack < Terms.of(GOAL).slack / 4 <= 100


def test_a_low_audit_rate_does_not_widen_the_slack():
    assert Terms.of(GOAL, 0.001) == Terms.of(GOAL)


def test_it_starts_at_the_certified_thresholds_or_closed_and_never_fuses():
    assert budget_for(base=(0.9, 1, 0.75)).thresholds() == (0.9, 1, 0)
    assert budget_for(is_certified=False).thresholds() == (1, 0)


def test_a_full_budget_opens_no_further_than_the_lowest_thresholds():
    budget = budget_for(base=(0.9, 0.8, 0), lowest=(0, 0.75, 0))
    for _ in range(10_000):
        budget.earn()
    assert budget.thresholds() == pytest.approx((1 - 0.1 * 2**0.6, 0.75, 0))


def test_the_exits_tighten_and_open_again(answers):
    run = replay(budget_for(), answers, stream(0, (EASY, 10**4), (HARD, 10**4), (EASY, 10**4)), 0)
    before, during, after = (run.exits == 0).reshape(3, -1).mean(axis=1)
    assert min(before, after) > 0.85 > 2 * during > 0.1
    assert run.losses.mean() < 0.02


@pytest.mark.slow
def test_the_promise_holds_from_a_full_budget_when_confidence_means_nothing(answers):
    def excess(seed):
        budget = budget_for()
        budget.state.balance = budget.terms.cap
        run = replay(budget, answers, stream(seed, (TREACHEROUS, 1500)), seed)
        assert budget.state.alarm
        return most_past(GOAL.bound, run.losses)

    found = np.array([excess(seed) for seed in range(400)])
    assert (found > Terms.of(GOAL).slack + IN_FLIGHT).mean() <= 0.05
    assert 100 < np.median(found) <= 200


def test_the_alarm_is_for_a_budget_that_was_open_and_lasts_until_it_is_again():
    closed, budget = budget_for(is_certified=False), budget_for()
    for _ in range(2):
        closed.settle(0.025, 1)
        budget.settle(0.025, 1)
    assert (closed.state.alarm, budget.state.alarm, budget.thresholds()) == (False, True, (1, 0))
    while budget.level() < 1:
        assert budget.state.alarm
        budget.earn()
    assert not budget.state.alarm


@pytest.mark.parametrize(
    ("exits", "is_certified", "left"),
    [("exits", True, 150), ("others", True, 75), ("others", False, 0), ("exits", False, 0)],
)
def test_exits_that_are_new_or_lost_their_certificate_inherit_less(exits, is_certified, left):
    budget = budget_for()
    budget.state.balance = 150
    budget.take_over(exits, is_certified)
    assert budget.state.balance == left


def test_a_flag_keeps_its_recall_when_it_comes_to_look_like_nothing():
    task = task_of(
        metadata_of(2, flags=[{"class_id": 1, "above": 0.2}], weights=[40], sharpness=[2])
    )
    scores = rare_class_scores(count := 20_000)
    scores = with_disguised_flags(scores, scores[1, :, 1] > 0.2, np.ones(count))
    answers, images = ExitAnswers.from_scores(scores, task), np.arange(4 * count) % count
    images[count:] += count

    def excess(budget):
        run = replay(budget, answers, images, 0)
        assert (run.exits[:count] == 0).mean() > 0.7
        return (run.lost_flags - 0.05 * run.flagged).cumsum().max()

    held, free = (budget_for(Goal("disagreement", 0.05, 0.95, 0.95), (0.4, 0)) for _ in "12")
    free.level = lambda: 2 * max(0, free.state.balance) / free.terms.cap
    # The bound on changed answers would not have done it.
    assert excess(held) <= held.terms.slack < excess(free) / 2


def test_the_interval_holds_at_all_times_and_is_not_idle():
    changes, chance = np.arange(1, 5001), 0.05
    found = (np.random.default_rng(0).random((400, 5000)) < chance).cumsum(axis=1)
    ends = np.array([interval(n / chance, n / chance, chance) for n in range(400)])
    low, high = ends[found].transpose(2, 0, 1)
    assert ((changes < low) | (changes > high)).any(axis=1).mean() <= 0.05
    assert (high - low)[:, -1].mean() < 0.5 * 5000
