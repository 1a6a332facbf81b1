"""What the bound costs a batch job, and how often an output is past it, on a bundle's real scores.

A job's files are drawn with replacement from `--data`. A drifted file keeps the full model's
scores, and has another photo's at the early exits. The bundle stays as it was calibrated.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.budget.opening import laxest_thresholds, usual_thresholds
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.savings import quick_prices
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes, Floats, Scores
from dfbnet.engines.terminal import run_program
from support.job_replay import Images, ReplayedJob
from support.stored_scores import exit_scores, traffic_shares, with_another_images_exits

# Files, and runs.
_LIKE_THE_SAMPLE = {3000: 100, 20_000: 20, 100_000: 10}
_DRIFTED_FILES = 3000
# How far past the bound fixed thresholds would be. Runs take these in turn, and each of the orders.
_TIMES_THE_BOUND = (1.1, 1.5, 2, 6, 50)
_ORDERS = ("shuffled", "drift last", "by class")
# Drifted photos have the early scores of one of this share of the photos, the surest.
_SUREST = (1, 0.25)


@dataclass(frozen=True)
class Traffic:
    """The photos come first, and then a drifted copy of each for each of `_SUREST`."""

    images: Images
    weights: Floats
    # Of each image at the fixed thresholds: its exit; and its loss and lost flags, (images, kinds).
    taken: Classes
    losses: Floats

    def like_the_sample(self, count: int, dice: np.random.Generator) -> Classes:
        return dice.choice(len(self.weights), count, p=self.weights)

    def drifted(self, run: int, dice: np.random.Generator) -> Classes:
        """Files drift one by one, until fixed thresholds would be so far past the bound."""
        run, times = divmod(run, len(_TIMES_THE_BOUND))
        run, order = divmod(run, len(_ORDERS))
        run, copy = divmod(run, len(_SUREST))
        kind, promise = run % self.losses.shape[1], self.images.promise
        files = self.like_the_sample(_DRIFTED_FILES, dice)
        others = files + (1 + copy) * len(self.weights)
        allowed = promise.goal.bound * len(files)
        if kind:
            allowed = self.images.record.flagged[files, kind - 1].sum()
            allowed *= 1 - (promise.goal.min_recall or 0)
        own = self.losses[:, kind]
        totals = own[files].sum() + np.cumsum(own[others] - own[files])
        is_past = totals > _TIMES_THE_BOUND[times] * allowed
        count = int(is_past.argmax()) + 1 if is_past.any() else len(files)
        files = np.concatenate([files[count:], others[:count]])
        if _ORDERS[order] == "by class":
            files = files[self.images.scores[-1].argmax(1)[files].argsort(kind="stable")]
        return dice.permutation(files) if _ORDERS[order] == "shuffled" else files


def _traffic(model: Model, promise: Promise, scores: Scores, weights: Floats) -> Traffic:
    dice, task = np.random.default_rng(0), model.chain.task
    surest = (-ExitAnswers.from_scores(scores, task).confidences[0]).argsort()
    lenders = (dice.choice(surest[: int(share * len(surest))], len(surest)) for share in _SUREST)
    images = Images(with_another_images_exits(scores, *lenders), task, promise)
    taken, _ = images.record.replay((*model.thresholds[:-1], 0))
    places = taken, np.arange(len(taken))
    losses = np.column_stack([images.losses[places], images.record.lost_flags[places]])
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
        f"(at worst {1 / cost.max():.2f}x); went back in {(rounds > 0).mean():.0%}, at most "
        f"{rounds.max():.0f} times, and read {again.mean():.1%} of the files again",
        flush=True,
    )


def job_bound(
    bundle: Path,
    data: Annotated[Path, typer.Option(help="Photos.")],
    keep_scores: Annotated[Path | None, typer.Option(help="An .npz file to reuse.")] = None,
    branch_cost: Annotated[
        list[float] | None,
        typer.Option(help="Each branch's share of the full model's time. By default, as timed."),
    ] = None,
    class_share: Annotated[
        list[float] | None, typer.Option(help="Of the files, for each folder of --data.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="On drifted files.")] = 1000,
) -> None:
    model, paths = Model.load(bundle, device="cpu"), find_images(data)
    with model:
        if not (promise := Promise.of(model.bundle)):
            raise DfbnetError(f"{bundle} has no bound; `dfbnet calibrate` gives it one")
        scores = exit_scores(model, paths, keep_scores)
        if branch_cost:
            costs = np.cumsum([*branch_cost, 1])
        else:
            prices = quick_prices(model)
            assert prices
            costs = prices.costs.outcome_ms / prices.costs.main_ms
    traffic = _traffic(model, promise, scores, traffic_shares(paths, scores, class_share))
    thresholds = usual_thresholds(model, promise.goal), laxest_thresholds(model)
    replay = partial(_runs, traffic, partial(ReplayedJob, traffic.images, *thresholds), costs)
    for count, times in reversed(_LIKE_THE_SAMPLE.items()):
        draw = partial(lambda count, _, dice: traffic.like_the_sample(count, dice), count)
        _report(f"{count:,} like the sample", replay(draw, times))
    _report(f"{_DRIFTED_FILES:,} drifted", replay(traffic.drifted, runs))


if __name__ == "__main__":
    run_program(lambda: typer.run(job_bound))
