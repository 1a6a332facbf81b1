"""Counts how often `dfbnet calibrate` breaks its bound.

Each draw samples the images with replacement, and calibrates on that sample alone.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.certify import certify
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.task import Classes, Floats
from dfbnet.engines.sources.labelled import labelled_images
from dfbnet.engines.terminal import track
from support.stored_scores import (
    BundleArgument,
    ClassShareOption,
    DataOption,
    DrawsOption,
    ScoresOption,
    StoredScores,
)

ACCURACY_GOAL = Goal("accuracy_loss", 0.01, 0.95)
MIN_TAG_OVERLAP = 0.98


@dataclass
class Trials:
    broken: int
    recall_broken: int
    # One entry for each draw that gave a certificate.
    speedups: list[float]


def run_trials(
    answers: ExitAnswers,
    truth: Classes | None,
    costs: Costs,
    goal: Goal,
    draws: int,
    size: int,
    weights: Floats | None = None,
) -> Trials:
    """`weights` has each image's share of the traffic, if the shares differ."""
    trials, answers = Trials(0, 0, []), replace(answers, risk=goal.risk)
    mean = partial(np.average, weights=weights, axis=0)
    truth = truth if goal.risk == "accuracy_loss" else None
    for seed in track(range(draws), str(goal)):
        drawn = np.random.default_rng(seed).choice(len(answers), size, p=weights)
        if proof := certify(
            answers.select(drawn), None if truth is None else truth[drawn], costs, goal
        ):
            on_all = ThresholdTrial.run(proof.thresholds, answers, truth)
            trials.broken += bool(mean(on_all.losses) > goal.bound)
            if goal.min_recall:
                lost = mean(on_all.lost_flags) / mean(answers.flagged)
                trials.recall_broken += bool((lost > 1 - goal.min_recall).any())
            trials.speedups.append(costs.main_ms / mean(costs.outcome_ms[on_all.outcomes]))
    return trials


def calibration(
    data: DataOption,
    bundle: BundleArgument = None,
    scores: ScoresOption = None,
    class_share: ClassShareOption = None,
    draws: DrawsOption = 1000,
    size: Annotated[int, typer.Option(help="Images in each draw.")] = 2000,
) -> None:
    """Count how often `calibrate` breaks each bound: on answers, flags, tags and accuracy."""
    stored = StoredScores.load(bundle, data, cache=scores)
    manifest, weights = stored.model.bundle.manifest, stored.weights(class_share)
    paths, truth = labelled_images(data, manifest)
    goals = [Goal.for_task(manifest.task, None, None, 0.95)]
    if manifest.task.is_multi_label:
        goals.append(Goal.for_task(manifest.task, None, MIN_TAG_OVERLAP, 0.95))
    elif truth is not None and not (manifest.task.flags or manifest.task.accept_above):
        class_of = dict(zip(paths, truth, strict=True))
        truth = np.array([class_of[path] for path in stored.paths])
        goals.append(ACCURACY_GOAL)
    for goal in goals:
        trials = run_trials(stored.answers, truth, stored.costs, goal, draws, size, weights)
        recall = f", and a recall in {trials.recall_broken}" if goal.min_recall else ""
        print(
            f"{goal}: broken in {trials.broken} of {draws} draws of {size} images{recall}; "
            f"{len(trials.speedups)} certified, at a median {np.median(trials.speedups or 1):.2f}x"
        )
