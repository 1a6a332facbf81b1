"""Flagged images are scarce: whether the sample has enough, and how many the search may take.

The search takes images from the front, and its share depends on those images alone.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.calibration.bounds import fewest_flagged, provable_share
from dfbnet.engines.calibration.certify import too_few_flagged
from dfbnet.engines.runtime.task import Classes, Task
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.export.int8.sample import IMAGES_AFTER_A_SEARCH
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.export.optimizer.scores import Outputs

# Frozen bodies are compared on at most this many, as they gain little from more.
MOST_COMPARED = 6000
# With this / bound images, a proof's margin is a fifth of its bound.
_CHANGES_AT_THE_BOUND = 60
# A multiple of the fewest flagged images that a proof needs, of which not one could be lost.
_ENOUGH = 3
_IMAGES_PER_CHECK = 250
# The chance, at each check, of a wrong forecast for the images that are still to come.
_DOUBT = 0.001


@dataclass(frozen=True)
class SearchShare:
    # Its gate has the flags' weights.
    task: Task
    # The most images that the search may take.
    images: int


def search_share(metadata: ModelMetadata, logits: Outputs, images: int, goal: Goal) -> SearchShare:
    """The search gets half or more, or as few as a quarter if the proof needs flagged images."""
    task = task_of(metadata)
    least, most = _least_share(images), images - for_the_proof(images, goal)
    if not goal.min_recall:
        return SearchShare(task, most)
    # These shape the gate, so they must be among the images that every search with flags takes.
    counted = min(least, MOST_COMPARED)
    rates = np.maximum(_flagged(task, logits, range(counted)), 1) / counted
    wanted = _ENOUGH * fewest_flagged(goal.min_recall, goal.confidence) / rates.min()
    tested = images - (taken := int(np.clip(images - wanted, least, most)))

    def allowed(count: int, bound: float) -> float:
        return provable_share(max(1, count), bound, goal.confidence) * count + 0.5

    # So the search prices a lost flag by how few losses the proof allows.
    changed = allowed(tested, goal.bound)
    weights = (changed / allowed(round(rate * tested), 1 - goal.min_recall) for rate in rates)
    gate = metadata.gate.model_copy(
        update={"flag_weights": tuple(float(f"{w:.3g}") for w in weights)}
    )
    return SearchShare(task_of(metadata.model_copy(update={"gate": gate})), taken)


def for_the_proof(images: int, goal: Goal) -> int:
    """The fewest images that the search leaves."""
    wanted = max(round(_CHANGES_AT_THE_BOUND / goal.bound), images // 10)
    return min(images - images // 2, wanted)


def require_flagged(task: Task, logits: Outputs, images: int, files: int, goal: Goal) -> None:
    """Scores the `images`, one for each group of the `files`, only until the answer is clear."""
    if not goal.min_recall:
        return
    tested = images - _least_share(images)
    needed = fewest_flagged(goal.min_recall, goal.confidence) * images / tested
    counts = np.zeros(len(task.flag_labels), np.intp)
    for start in range(0, images, _IMAGES_PER_CHECK):
        scored = min(images, start + _IMAGES_PER_CHECK)
        counts += _flagged(task, logits, range(start, scored))
        count, rest = int(counts.min()), images - scored
        # Clopper and Pearson's interval for the scarcest flag's rate.
        low = betaincinv(count, scored - count + 1, _DOUBT) if count else 0
        high = betaincinv(count + 1, scored - count, 1 - _DOUBT) if count < scored else 1
        if count + low * rest >= needed:
            return
        if count + high * rest < needed:
            flag = int(counts.argmin())
            raise NoGainError(
                too_few_flagged(task, flag, count, scored, tested, images, files, goal)
            )


def _least_share(images: int) -> int:
    """A quarter, and at least the images that set the ranges of int8, which no proof may use."""
    return max(images // 4, min(images // 2, IMAGES_AFTER_A_SEARCH))


def _flagged(task: Task, logits: Outputs, numbers: range) -> Classes:
    """How many of these images the model raises each flag for."""
    masks = [task.flagged(task.decide(task.scores(rows).numpy())) for rows in logits(numbers)]
    counts: Classes = np.concatenate(masks).sum(axis=0)
    return counts
