"""What the bound costs a batch job, and how often the job's output breaks it.

A job's files are drawn with replacement from the images. A drifted file keeps the full model's
scores, and has another image's at the early exits. The bundle stays as it was calibrated.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.budget.opening import base_thresholds, lowest_thresholds
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes, Floats, Scores
from support.job_replay import ReplayedJob, ScoredSet
from support.stored_scores import (
    BranchCostOption,
    ClassShareOption,
    DataOption,
    ScoresOption,
    StoredScores,
    with_swapped_early_scores,
)

# The number of runs for each number of files.
_LIKE_THE_SAMPLE = {3000: 100, 20_000: 20, 100_000: 10}
_DRIFTED_FILES = 3000
# How far past the bound fixed thresholds would be. Runs cycle through these and the orders.
_TIMES_THE_BOUND = (1.1, 1.5, 2, 6, 50)
_ORDERS = ("shuffled", "drift last", "by class")
# A drifted image takes its early scores from this most confident share of the images.
_DONOR_SHARES = (1, 0.25)


@dataclass(frozen=True)
class Traffic:
    """The images come first, and then a drifted copy of each for each of `_DONOR_SHARES`."""

    images: ScoredSet
    weights: Floats
    # At fixed thresholds: each image's exit; and its loss and lost flags, as (images, kinds).
    taken: Classes
    losses: Floats

    def like_the_sample(self, count: int, rng: np.random.Generator) -> Classes:
        return rng.choice(len(self.weights), count, p=self.weights)

    def drifted(self, run: int, rng: np.random.Generator) -> Classes:
        """Files drift one by one, until fixed thresholds would be so far past the bound."""
        run, times = divmod(run, len(_TIMES_THE_BOUND))
        run, order = divmod(run, len(_ORDERS))
        run, copy = divmod(run, len(_DONOR_SHARES))
        kind, promise = run % self.losses.shape[1], self.images.promise
        files = self.like_the_sample(_DRIFTED_FILES, rng)
        others = files + (1 + copy) * len(self.weights)
        allowed = promise.goal.bound * len(files)
        if kind:
            allowed = self.images.answers.flagged[files, kind - 1].sum()
            allowed *= 1 - (promise.goal.min_recall or 0)
        own = self.losses[:, kind]
        totals = own[files].sum() + np.cumsum(own[others] - own[files])
        is_past = totals > _TIMES_THE_BOUND[times] * allowed
        count = int(is_past.argmax()) + 1 if is_past.any() else len(files)
        files = np.concatenate([files[count:], others[:count]])
        if _ORDERS[order] == "by class":
            files = files[self.images.scores[-1].argmax(1)[files].argsort(kind="stable")]
        return rng.permutation(files) if _ORDERS[order] == "shuffled" else files


def _traffic(model: Model, promise: Promise, scores: Scores, weights: Floats) -> Traffic:
    rng, task = np.random.default_rng(0), model.chain.task
    ranked = (-ExitAnswers.from_scores(scores, task).confidences[0]).argsort()
    donors = (
        rng.choice(ranked[: int(share * len(ranked))], len(ranked)) for share in _DONOR_SHARES
    )
    images = ScoredSet(with_swapped_early_scores(scores, *donors), task, promise)
    taken, _ = images.answers.replay((*model.thresholds[:-1], 0))
    places = taken, np.arange(len(taken))
    losses = np.column_stack([images.losses[places], images.answers.lost_flags[places]])
    return Traffic(images, weights, taken, losses)


def _runs(
    traffic: Traffic,
    new_job: Callable[[], ReplayedJob],
    costs: Floats,
    draw: Callable[[int, np.random.Generator], Classes],
    runs: int,
) -> Iterator[tuple[float, ...]]:
    for run in range(runs):
        random.seed(run)
        files = draw(run, np.random.default_rng(run))
        evidence = (job := new_job()).run(files.tolist())
        losses = job.losses()
        yield (
            *(float((losses > evidence.allowed).any()), losses[0] / len(files)),
            *(traffic.losses[files, 0].mean(), costs[traffic.taken[files]].mean()),
            *(job.cost(costs), len(job.history.rounds), job.read_again / len(files)),
        )


def _report(title: str, runs: Iterator[tuple[float, ...]]) -> None:
    past, changed, fixed_changed, fixed_cost, cost, rounds, again = np.array([*runs]).T
    print(
        f"{title}: past the bound in {past.sum():.0f} of {len(past):,} runs; "
        f"{changed.mean():.2%} changed, against {fixed_changed.mean():.2%} at fixed thresholds; "
        f"{fixed_cost.mean() / cost.mean():.1%} of their speed, or {1 / cost.mean():.2f}x "
        f"(at worst {1 / cost.max():.2f}x); revisited in {(rounds > 0).mean():.0%}, at most "
        f"{rounds.max():.0f} times, and read {again.mean():.1%} of the files again",
        flush=True,
    )


def job_budget(
    bundle: Annotated[Path, typer.Argument(help="A certified bundle.")],
    data: DataOption,
    scores: ScoresOption = None,
    branch_cost: BranchCostOption = None,
    class_share: ClassShareOption = None,
    draws: Annotated[int, typer.Option(min=1, help="Drifted jobs. It caps the others too.")] = 1000,
) -> None:
    """Measure what the bound costs a batch job, and count the drifted outputs that break it."""
    stored = StoredScores.load(bundle, data, cache=scores, branch_costs=branch_cost)
    model, costs = stored.model, stored.exit_costs
    if not (promise := Promise.of(model.bundle)):
        raise DfbnetError(f"{bundle} has no bound; `dfbnet calibrate` gives it one")
    traffic = _traffic(model, promise, stored.scores, stored.weights(class_share))
    thresholds = base_thresholds(model, promise.goal), lowest_thresholds(model)
    replay = partial(_runs, traffic, partial(ReplayedJob, traffic.images, *thresholds), costs)
    for count, times in reversed(_LIKE_THE_SAMPLE.items()):
        draw = partial(lambda count, _, rng: traffic.like_the_sample(count, rng), count)
        _report(f"{count:,} like the sample", replay(draw, min(times, draws)))
    _report(f"{_DRIFTED_FILES:,} drifted", replay(traffic.drifted, draws))
