"""Finding groups of near-duplicates, and counting evidence by them."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.bounds import is_proved, is_refuted, share_interval
from dfbnet.engines.calibration.certify import certify
from dfbnet.engines.calibration.contradictions import contradictions
from dfbnet.engines.calibration.evidence import Evidence
from dfbnet.engines.calibration.parts import Parts
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.scored_images import ScoredImages
from dfbnet.engines.images import groups as grouping
from dfbnet.engines.images.groups import group_files, group_sequence, thumbnail
from dfbnet.engines.runtime.tasks import task_of
from helpers import metadata_of, rare_class_scores
from simulated_exits import simulated_model

SIDE = 48


@pytest.fixture
def random():
    return np.random.default_rng(0)


def scene(random, side=SIDE):
    blotches = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
    return np.array(blotches.resize((side, side), Image.Resampling.BICUBIC))


def with_subject(background, subject, random):
    frame, (y, x) = background.copy(), random.integers(0, SIDE - len(subject), 2)
    frame[y : y + len(subject), x : x + len(subject)] = subject
    return frame


def groups_of(images):
    return group_sequence(np.stack([thumbnail(image) for image in images]))


def test_a_subject_that_moves_before_a_fixed_background_is_one_burst(random):
    events = [(scene(random), scene(random, 18)) for _ in range(20)]
    frames = [with_subject(*event, random) for event in events for _ in range(40)]
    assert groups_of(frames).tolist() == np.repeat(np.arange(0, 800, 40), 40).tolist()


@pytest.mark.parametrize("block", [2048, 128])
def test_copies_are_found_under_any_name(random, block, monkeypatch):
    monkeypatch.setattr(grouping, "_BLOCK", block)

    def copy(pixels):
        left, top = random.integers(0, 3, 2)
        cropped = Image.fromarray(pixels[top : SIDE - 1, left : SIDE - 1])
        cropped.save(file := io.BytesIO(), "JPEG", quality=60)
        return np.asarray(Image.open(file))

    images = [scene(random) for _ in range(200)]
    found = groups_of([*images, *map(copy, images)])
    # Two that are named in sequence may be alike by chance.
    assert len({*found[:200]}) >= 195
    # In blocks, the search is approximate.
    assert (found[200:] == found[:200]).mean() >= (1 if block > 400 else 0.9)


def test_a_still_scene_of_any_length_is_one_group(random):
    stills = np.repeat([scene(random) // 2 for _ in range(3)], 200, axis=0)
    noisy = stills + random.integers(0, 8, stills.shape, np.uint8)
    assert len(set(groups_of(random.permutation(noisy)))) == 3


@pytest.mark.parametrize("background", ["white", "one camera"])
def test_different_things_on_one_background_are_not_chained(random, background):
    behind = scene(random) if background == "one camera" else np.full((SIDE, SIDE, 3), 255, "u1")
    sizes = np.bincount(
        groups_of([with_subject(behind, scene(random, 30), random) for _ in range(600)])
    )
    assert sizes @ sizes / 600 < 1.2


def test_files_are_in_sequence_by_name_however_they_are_listed(random):
    events = [(scene(random), scene(random, 22)) for _ in range(40)]
    frames = np.array([thumbnail(with_subject(*item, random)) for item in events for _ in range(5)])
    order = random.permutation(200)
    found = group_files([Path(f"{number:03}.jpg") for number in order], frames[order])
    assert order[found].tolist() == group_sequence(frames)[order].tolist()


@pytest.mark.parametrize("images", [1, 5])
def test_one_grey_image_is_one_group(images):
    assert groups_of([np.zeros((9, 9, 1), np.uint8)] * images).tolist() == [0] * images


def test_a_group_stays_in_one_part_whatever_its_size():
    groups = np.repeat(np.arange(1000), [1, 40] * 500)
    parts = Parts.at_random(groups, trained_on=np.arange(len(groups)) == 5)
    ordering, fresh = ({*groups[part.images]} for part in (parts.ordering, parts.fresh))
    assert (ordering & fresh, {*range(1000)} - ordering - fresh) == (set(), {1})
    assert len(parts.fresh.images) / len(parts.fresh) == pytest.approx(20.5, rel=0.05)


# The sizes of groups, how many there are of each, and how often each is lost as a whole.
AT_THE_BOUND = [
    ([5], [400], [0.02]),
    ([40], [400], [0.02]),
    ([1, 40], [2400, 15], [0.02, 0.02]),
    ([1, 40], [4000, 100], [0, 0.04]),
    ([1, 5], [2000, 400], [0.04, 0]),
]


@pytest.mark.parametrize("risk", ["disagreement", "tag_mismatch"])
@pytest.mark.parametrize(("sizes", "counts", "rates"), AT_THE_BOUND)
def test_neither_test_errs_more_often_than_allowed(risk, sizes, counts, rates, random):
    errors, weights, rates = [], np.repeat(sizes, counts).astype(float), np.repeat(rates, counts)
    for _ in range(400):
        order = random.permutation(len(weights))
        losses = (random.random(len(weights)) < rates[order]).astype(float)
        errors.append(
            [t(risk, losses, 0.02, 0.95, weights[order]) for t in (is_proved, is_refuted)]
        )
    # Two standard errors above 5%.
    assert np.mean(errors, axis=0).max() <= 0.072


@pytest.mark.parametrize("lost", [0, 7, 200])
def test_equal_groups_have_the_exact_interval_of_their_number(lost):
    groups = np.repeat(np.arange(200), 40)
    by_group = Evidence.of(groups, np.arange(200)).by_group(groups < lost)
    assert share_interval(*by_group, 0.95) == pytest.approx(binomtest(lost, 200).proportion_ci())


def test_a_placeholder_does_not_drown_the_other_evidence():
    answers, _, costs = simulated_model(2, 2000)
    easy = (answers.confidences[0] * (answers.decisions[0] == answers.full_answers)).argmax()
    files = np.concatenate([np.arange(2000), np.full(1000, easy)])
    goal, order = Goal("disagreement", 0.02, 0.95), np.argsort(np.arange(2000) == easy, stable=True)
    alone, among_copies = (
        certify(answers.select(item), None, costs, goal, Parts.of(item, *np.split(order, [400])))
        for item in (files[:2000], files)
    )
    assert among_copies.thresholds == alone.thresholds


@pytest.fixture(scope="module")
def flagging():
    task = task_of(metadata_of(2, flags=[{"class_id": 1, "above": 0.2}]))
    return ExitAnswers.from_scores(rare_class_scores(4000), task)


def test_twenty_bursts_with_a_flag_prove_no_recall(flagging):
    events = np.flatnonzero(flagged := flagging.flagged[:, 0])[:20]
    files = np.concatenate([np.repeat(events, 40), np.flatnonzero(~flagged)])
    goal, costs = Goal("disagreement", 0.02, 0.95, 0.95), Costs(np.array([0.1, 1.1, 1.1]), 1)
    assert certify(flagging.select(files), None, costs, goal)
    with pytest.raises(DfbnetError, match=r"At least \d\d more flagged groups are needed"):
        certify(flagging.select(files), None, costs, goal, Parts.at_random(files))


def test_lost_flags_contradict_a_certificate_unless_they_are_one_burst(flagging):
    certificate = SimpleNamespace(
        risk="disagreement", bound=0.99, confidence=0.95, min_recall=0.95, thresholds=(0.0, 0.0)
    )
    lost = flagging.lost_flags[flagging.replay(certificate.thresholds)[0], np.arange(4000), 0]
    kept = np.flatnonzero(flagging.flagged[:, 0] & ~lost)[:30]
    files = np.concatenate([kept, np.repeat(lost.argmax(), 10)])

    def found(groups):
        sample = ScoredImages([], flagging.select(files), None, [], groups)
        return list(contradictions(certificate, sample))

    (message,) = found(np.arange(40))
    assert message == "the flag class 1 is kept on 75.0% of its images, where it promises 95%"
    assert found(files) == []
