"""How many of a small class's answers the class guard saves, and what it costs in speed.

Each draw calibrates on one set of images and is tested on others, with and without the guard.
With --data, three quarters of the folder calibrate. Without it, the traffic is simulated.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from scipy.special import softmax

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.model_metadata import ModelMetadata, Preprocessing
from dfbnet.engines.calibration.certify import certify
from dfbnet.engines.evaluation.class_losses import COLLAPSE, ClassLosses
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.task import Classes, Scores
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.terminal import track
from support.stored_scores import (
    BundleArgument,
    DrawsOption,
    ScoresOption,
    StoredScores,
)

SAMPLE, UNSEEN = 2400, 40_000
# About 14 answers in a sample.
RARE_SHARE = 0.006
SIMULATED_COSTS = Costs(np.array([0.1, 1.1, 1.1]), main_ms=1)


@dataclass(frozen=True)
class GuardTrial:
    guarded: list[int]
    # On the unseen images: without the guard, and with it.
    speedups: tuple[float, float]
    lost: tuple[Classes, Classes]
    answers: Classes


def run_draws(
    metadata: ModelMetadata, pairs: Iterable[tuple[Scores, Scores]], costs: Costs
) -> Iterator[GuardTrial]:
    """Each pair has the scores of a sample and of unseen images."""
    task, goal = task_of(metadata.with_guard(None)), Goal.for_task(metadata.task, None, None, 0.95)
    for sample, unseen in pairs:
        if not (proof := certify(ExitAnswers.from_scores(sample, task), None, costs, goal)):
            continue
        chosen, plain = proof.chosen, ExitAnswers.from_scores(unseen, task)
        guarded = ExitAnswers.from_scores(unseen, task_of(metadata.with_guard(chosen.guard)))
        before, after = plain.replay(chosen.proved)[0], guarded.replay(chosen.thresholds)[0]
        yield GuardTrial(
            [*chosen.guard.cuts] if chosen.guard else [],
            (costs.speedup(before), costs.speedup(after)),
            (
                (losses := ClassLosses(plain)).lost(chosen.proved),
                ClassLosses(guarded).lost(chosen.thresholds),
            ),
            losses.answers,
        )


def speed(draws: list[GuardTrial]) -> str:
    before, after = np.array([draw.speedups for draw in draws]).T
    cost = 1 - after / before
    return (
        f"the guard acts in {sum(bool(draw.guarded) for draw in draws)} of {len(draws)} draws; "
        f"{before.mean():.2f}x without it and {after.mean():.2f}x with it, a mean cost of "
        f"{cost.mean():.1%}, and {np.quantile(cost, 0.95):.1%} at the 95th percentile"
    )


def simulated_scores(classes: int, images: int, seed: int) -> Scores:
    """Class 1 is rare, and exit 1 tends to mistake it for class 0."""
    random = np.random.default_rng(seed)
    shares = np.full(classes, (1 - RARE_SHARE) / (classes - 1))
    shares[1] = RARE_SHARE
    truth = random.choice(classes, images, p=shares)
    full = 7 * np.eye(classes)[truth] + random.normal(size=(images, classes))
    full[:, 1] -= 2
    full[truth == 1, 0] += 2
    early = 0.8 * full + 0.8 * random.normal(size=full.shape)
    early[:, 1] -= 2.5
    early[truth == 1, 0] += 2
    return np.asarray(softmax([early, full], axis=-1), np.float32)


def simulate(classes: int, count: int) -> None:
    metadata = ModelMetadata(
        name="simulated",
        labels=tuple(map(str, range(classes))),
        preprocessing=Preprocessing(size=1, mean=(0, 0, 0), std=(1, 1, 1)),
        thresholds=(1, 0),
    )
    unseen = simulated_scores(classes, UNSEEN, count)
    pairs = ((simulated_scores(classes, SAMPLE, n), unseen) for n in track(range(count), "Drawing"))
    draws = list(run_draws(metadata, pairs, SIMULATED_COSTS))
    before, after = np.array([[lost[1] / d.answers[1] for lost in d.lost] for d in draws]).T
    print(
        f"{classes} classes: the rare one loses {before.mean():.0%} without the guard and "
        f"{after.mean():.1%} with it, and over {COLLAPSE:.0%} in {(before > COLLAPSE).mean():.0%} "
        f"and {(after > COLLAPSE).mean():.0%} of the draws; {speed(draws)}"
    )


def rare_classes(
    bundle: BundleArgument = None,
    data: Annotated[Path | None, typer.Option(help="Images. By default, a simulation.")] = None,
    scores: ScoresOption = None,
    draws: DrawsOption = 200,
) -> None:
    """Measure what the class guard saves and costs."""
    if data is None:
        if bundle:
            raise typer.BadParameter("a bundle needs --data")
        for classes in (2, 20):
            simulate(classes, draws)
        return
    stored = StoredScores.load(bundle, data, cache=scores)
    pool = stored.scores
    size = pool.shape[1] * 3 // 4
    orders = (
        np.random.default_rng(n).permutation(pool.shape[1]) for n in track(range(draws), "Drawing")
    )
    pairs = ((pool[:, order[:size]], pool[:, order[size:]]) for order in orders)
    found = list(run_draws(stored.model.bundle.manifest, pairs, stored.costs))
    print(f"Samples of {size:,} images: {speed(found)}")
    counts = [
        (draw.answers[n], draw.lost[0][n], draw.lost[1][n])
        for draw in found
        for n in draw.guarded
        if n < len(draw.answers)
    ]
    if counts:
        answers, before, after = np.sum(counts, axis=0)
        print(
            f"Of {answers:,} unseen answers, the guarded classes lose {before / answers:.1%} "
            f"without the guard and {after / answers:.1%} with it"
        )
