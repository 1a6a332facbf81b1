"""A job's proof, replayed on made-up scores: it holds whatever the files, and wastes little."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.jobs.bound.evidence import JobEvidence, net_charge
from dfbnet.engines.jobs.bound.promise import Promise, chance_for
from dfbnet.engines.jobs.bound.rounds import DOUBTS, RevisitRound, Rounds
from dfbnet.engines.jobs.outcomes import StoredAnswer, StoredAudit
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from helpers import metadata_of
from support.job_replay import ReplayedJob, ScoredSet

SURE, UNSURE, HARD, SURE_AND_WRONG, UNSURE_AND_WRONG, FLAGGED = range(6)
EARLY, FULL = [0.001, 0.06, 0.4, 0.001, 0.06, 0.9], [0, 0, 0, 1, 1, 1]
SCORES = np.float32([[[1 - p, p] for p in own] for own in (EARLY, FULL)])
PROMISE = Promise(Goal("disagreement", 0.05, 0.95))
COSTS = np.array([0.1, 1.1])


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def new_job(task=ONE_LABEL, promise=PROMISE):
    return ReplayedJob(ScoredSet(SCORES, task, promise), (0.9, 0), (0.5, 0))


def files_of(counts):
    files = [image for image, count in counts.items() for _ in range(count)]
    return random.sample(files, len(files))


def usual_files(count):
    shares = {SURE: 0.6, UNSURE: 0.19, UNSURE_AND_WRONG: 0.01, HARD: 0.2}
    return files_of({image: round(share * count) for image, share in shares.items()})


@given(st.lists(st.floats(1e-4, 1.3), min_size=1, max_size=4), st.floats(0, 1))
def test_a_changed_row_multiplies_the_martingale_by_one_on_average(stakes, more):
    mean, missed, before = 0, 1, 0
    for stake in stakes:
        chance = chance_for(stake) + more * (1 - chance_for(stake)) / 2
        mean += missed * chance * math.exp(-net_charge(chance, stake, before))
        missed, before = missed * (1 - chance), before + stake
    assert mean + missed * math.exp(before) == pytest.approx(1)


def test_the_same_holds_of_the_evidence_through_rounds_at_a_lower_stake():
    """Over many changed rows, so a level or a charge that is out of step would show."""
    stake, rows, products = 0.2, [], []
    rounds = [RevisitRound(4000, 1, stake, 2.5, DOUBTS), RevisitRound(8000, 2, stake, 3, DOUBTS)]
    for number in range(1, 8001):
        level = 2.5 if number > 4000 else number % 2
        answer = StoredAnswer(1, False, [], [], [], [], None, 5, stake * (level > 0))
        answer.chance = chance_for(stake * level)
        if random.random() < answer.chance:
            answer.audit = StoredAudit(1, 1, False, replaced=1)
        elif Rounds(rounds).wants(number, answer, 2):
            answer.audit = StoredAudit(1, 1, False, replaced=1, is_revisit=True)
        rows.append((number, answer))
    later = [(9000, StoredAnswer(2, False, [], [], [], [], None, 0, stake / 2))]
    for row in rows[::3]:
        own = JobEvidence(PROMISE, [], 2, rounds, [row, *later])
        staked = sum(own.stake * level * count for (level, _), count in own.unchecked.items())
        products.append(math.exp(staked - own.charges[0]))
    for part in np.array_split(products, 2):
        assert part.mean() == pytest.approx(1, abs=0.015)


@pytest.mark.parametrize("wrong", [33, 60])
def test_outputs_are_seldom_past_the_bound_when_sure_answers_turn_wrong_at_the_end(wrong):
    past = saved = 0
    for _ in range(60):
        evidence = (job := new_job()).run([SURE] * (500 - wrong) + [SURE_AND_WRONG] * wrong)
        assert evidence.is_enough and len(job.history.rounds) <= 4
        past, saved = past + (job.losses()[0] > 25), saved + (job.cost(COSTS) < 1)
    assert past <= 3
    assert saved > 0


def test_a_large_job_like_its_sample_reads_nothing_twice_and_keeps_its_speed():
    (job := new_job()).run(usual_files(20_000))
    assert job.history.rounds == []
    assert job.cost(COSTS) < (0.1 + 0.2) / 0.85


def test_a_hopeless_job_costs_one_pass_of_the_chain():
    (job := new_job()).run([SURE_AND_WRONG] * 5000)
    assert job.losses()[0] <= 250
    assert job.cost(COSTS) < 1.1 * COSTS[1]


def test_going_back_takes_the_least_certain_rows_and_a_sample_of_the_others():
    job = new_job()
    job.label_outside_bound(files_of({SURE: 4000, UNSURE: 500, UNSURE_AND_WRONG: 500}), (0.9, 0))
    assert job.run([]).is_enough and job.losses()[0] <= 250
    redone = job.outcomes() == 1
    assert redone[np.equal(job.files, UNSURE)].all()
    assert 0 < redone[np.equal(job.files, SURE)].mean() < 0.3


def test_a_job_that_was_smaller_than_expected_adds_audits():
    (job := new_job()).label(usual_files(2000), expected=10**6)
    assert job.proof.complete().is_enough
    assert 0 < job.read_again < 1000


def test_files_that_are_added_later_build_on_the_earlier_audits():
    (job := new_job()).run(usual_files(500))
    job.run(usual_files(10_000))
    read_again = job.read_again
    for _ in range(5):
        assert job.run(usual_files(100)).is_enough
    assert job.read_again == read_again
    assert (job.outcomes()[-500:] == 0).mean() > 0.6


def test_lost_flags_are_bounded_although_few_answers_change():
    task = task_of(metadata_of(2, flags=[{"class_id": 1, "above": 0.5}]))
    promise, past = Promise(Goal("disagreement", 0.05, 0.95, 0.9), (0.2,)), 0
    for _ in range(30):
        job = new_job(task, promise)
        job.run(files_of({SURE: 480, FLAGGED: 100, SURE_AND_WRONG: 20}))
        past += job.losses()[1] > 12
    assert past <= 1
    # With no flag at all, a single one that was lost would make the recall 0.
    (job := new_job(task, promise)).run([SURE] * 600)
    assert job.outcomes().all()


def test_deleted_files_keep_their_rows_if_what_was_known_covers_them():
    (job := new_job()).run(usual_files(3000))
    job.deleted = {*range(1, 3001)}
    job.label_outside_bound([SURE_AND_WRONG] * 500, (0.9, 0))
    evidence = job.run([])
    assert evidence.is_enough and evidence.unread
    assert job.losses()[0] <= evidence.most[0] <= 0.05 * 3500


def test_deleted_files_that_nothing_covers_are_not_vouched_for():
    (job := new_job()).label_outside_bound([SURE] * 1000, (0.9, 0))
    job.deleted = {*range(1, 101)}
    evidence = job.run([])
    assert (evidence.is_enough, evidence.most[0]) == (False, 100)
