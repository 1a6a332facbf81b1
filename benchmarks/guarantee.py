"""Counts how often `calibrate` breaks its bound, and times its search.

The scores of a labelled folder stand for all traffic, so the true risk of any thresholds is known.
Each draw takes a sample from them, with replacement, and calibrates on that alone.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.certify import certify
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.costs import Costs, measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.scored_images import score_images
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import ONE_LABEL, Classes, Floats
from dfbnet.engines.sources.sampling import labelled_images
from dfbnet.engines.terminal import run_program, track
from dfbnet.export import default_bundle

GOALS = (Goal("disagreement", 0.02, 0.95), Goal("accuracy_loss", 0.01, 0.95))
SEARCH_IMAGES = 50_000


@dataclass
class Trials:
    broken: int
    recall_broken: int
    # One entry for each draw that gave a certificate.
    speedups: list[float]


def run_trials(
    record: ExitAnswers,
    truth: Classes | None,
    costs: Costs,
    goal: Goal,
    draws: int,
    size: int,
    weights: Floats | None = None,
) -> Trials:
    """`weights` has each image's share of the traffic, if they are not all alike."""
    trials, record = Trials(0, 0, []), replace(record, risk=goal.risk)
    mean = partial(np.average, weights=weights, axis=0)
    truth = truth if goal.risk == "accuracy_loss" else None
    for seed in track(range(draws), str(goal)):
        drawn = np.random.default_rng(seed).choice(len(record), size, p=weights)
        if proof := certify(
            record.select(drawn), None if truth is None else truth[drawn], costs, goal
        ):
            on_all = ThresholdTrial.run(proof.thresholds, record, truth)
            trials.broken += bool(mean(on_all.losses) > goal.bound)
            if goal.min_recall:
                lost = mean(on_all.lost_flags) / mean(record.flagged)
                trials.recall_broken += bool((lost > 1 - goal.min_recall).any())
            trials.speedups.append(costs.main_ms / mean(costs.outcome_ms[on_all.outcomes]))
    return trials


def show_trials(goal: Goal, trials: Trials, draws: int, size: int) -> None:
    recall = f", and a recall in {trials.recall_broken}" if goal.min_recall else ""
    print(
        f"{goal}: broken in {trials.broken} of {draws} draws of {size} images{recall}; "
        f"{len(trials.speedups)} certified, at a median {np.median(trials.speedups or 1):.2f}x"
    )


def simulated_model(exits: int, images: int) -> tuple[ExitAnswers, Classes, Costs]:
    """Ten classes, and exits that see the same evidence ever more clearly, at a rising cost."""
    random = np.random.default_rng(0)
    truth = random.integers(10, size=images)
    evidence = np.eye(10)[truth] * random.gamma(4, 1.2, (images, 1))
    evidence += random.normal(size=evidence.shape)
    haze = np.linspace(1, 0.2, exits)[:, None, None] * random.normal(size=(exits, images, 10))
    weights = np.exp(1.5 * (evidence + haze))
    scores = (weights / weights.sum(axis=2, keepdims=True)).astype(np.float32)
    times = np.geomspace(0.15, 1.2, exits)
    return (
        ExitAnswers.from_scores(scores, ONE_LABEL),
        truth,
        Costs(np.append(times, times[-1]), main_ms=1),
    )


def guarantee(
    data: Annotated[Path, typer.Option(help="Images, in one folder per class.")],
    bundle: Annotated[Path | None, typer.Argument(help="By default, the bundled model.")] = None,
    draws: Annotated[int, typer.Option(min=1)] = 1000,
    size: Annotated[int, typer.Option(help="Images in each draw.")] = 2000,
) -> None:
    """Test the guarantee on real scores, and time the search on simulated ones."""
    with Model.load(bundle or default_bundle()) as model:
        sample = score_images(model, *labelled_images(data, model.bundle.manifest))
        with model.load_full_model() as full:
            costs = measure_costs(model, full, batch_size=1)
    if sample.truth is None:
        raise DfbnetError(f"{data} needs one folder per class")
    for goal in GOALS:
        trials = run_trials(sample.record, sample.truth, costs, goal, draws, size)
        show_trials(goal, trials, draws, size)
    for exits in (3, 6):
        simulated = simulated_model(exits, SEARCH_IMAGES)
        for goal in GOALS:
            started = perf_counter()
            certify(*simulated, goal)
            seconds = perf_counter() - started
            print(f"Search, {goal.risk}, {SEARCH_IMAGES} images, {exits} exits: {seconds:.2f} s")


if __name__ == "__main__":
    run_program(lambda: typer.run(guarantee))
