"""What every exit said about every image, reduced to what the decision rule needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dfbnet.engines.bundle.certificate import FlagCount, Risk
from dfbnet.engines.runtime.decision import answers_by_outcome, outcomes
from dfbnet.engines.runtime.task import Classes, Confidences, Decisions, Floats, Mask, Scores, Task

_USUAL_CUTS = (0.5, 0.8, 0.9)


@dataclass(frozen=True)
class ExitAnswers:
    # The gates: (exits, images).
    confidences: Confidences
    # (exits + 1, images), with fusion's decision last.
    decisions: Decisions
    task: Task
    # What `losses` measures.
    risk: Risk = "disagreement"
    # The same images, decoded on the GPU. They too are compared with `full_answers` of this object.
    gpu_decoded: "ExitAnswers | None" = None
    # (early exits, images): `Task.missed_scores`, which a class guard is chosen from.
    missed_scores: Floats | None = None
    # The highest score of each decision.
    top_scores: Scores | None = None

    @classmethod
    def from_scores(cls, scores: Scores, task: Task) -> Self:
        """`scores` has the shape (exits, images, classes)."""
        given = np.array(answers_by_outcome(task, scores))
        decisions = task.decide(given)
        missed, full = np.ones((len(scores) - 1, scores.shape[1])), decisions[-2]
        for index, own in enumerate(scores[:-1]):
            missed[index] = task.missed_scores(own, decisions[index], full)
        gates, tops = gates_of(scores, task), given.max(axis=-1)
        return cls(gates, decisions, task, missed_scores=missed, top_scores=tops)

    def __len__(self) -> int:
        return len(self.decisions[0])

    def select(self, images: Classes) -> Self:
        confidences, decisions = self.confidences.take(images, 1), self.decisions.take(images, 1)
        other = None if self.gpu_decoded is None else self.gpu_decoded.select(images)
        missed = None if self.missed_scores is None else self.missed_scores.take(images, 1)
        tops = None if self.top_scores is None else self.top_scores.take(images, 1)
        return type(self)(confidences, decisions, self.task, self.risk, other, missed, tops)

    def followed_by(self, *others: Self) -> Self:
        def joined(name: str) -> Any:
            parts = [getattr(item, name) for item in (self, *others)]
            return None if any(part is None for part in parts) else np.hstack(parts)

        arrays = ("confidences", "decisions", "missed_scores", "top_scores")
        return replace(self, gpu_decoded=None, **{name: joined(name) for name in arrays})

    @property
    def exits(self) -> int:
        return len(self.confidences)

    @property
    def full_answers(self) -> Decisions:
        answers: Decisions = self.decisions[self.exits - 1]
        return answers

    def changed(self, answers: Decisions) -> Mask:
        """Where `answers` differ from the full model's."""
        return self.task.differ(answers, self.full_answers)

    @cached_property
    def losses(self) -> Floats:
        """The losses against the full model, in the shape of `decisions`."""
        return self.task.losses(self.decisions, self.full_answers, self.risk)

    @cached_property
    def flagged(self) -> Mask:
        """The flags that the full model raises: (images, flags)."""
        return self.task.flagged(self.full_answers)

    @cached_property
    def lost_flags(self) -> Mask:
        """The full model's flags that each outcome misses: (exits + 1, images, flags)."""
        return self.flagged & ~self.task.flagged(self.decisions)

    def flag_counts(self, taken: Classes) -> tuple[FlagCount, ...]:
        """`taken` has each image's outcome."""
        return self.count_flags(self.lost_flags[taken, np.arange(len(taken))])

    def count_flags(self, lost_flags: Mask) -> tuple[FlagCount, ...]:
        """`lost_flags` has the shape (images, flags)."""
        lost = lost_flags.sum(axis=0).tolist()
        counts = zip(self.task.flag_labels, self.flagged.sum(axis=0).tolist(), lost, strict=True)
        return tuple(FlagCount(label=label, flagged=n, lost=k) for label, n, k in counts)

    def crossings(self, taken: Classes) -> dict[float, float]:
        """For each usual cut, the share of answers on the other side of it from the full model's.

        Empty if the task has no top class, or has cuts of its own.
        """
        spec = self.task.spec
        if self.top_scores is None or spec.accept_above or spec.is_multi_label or spec.is_raw:
            return {}
        ours, theirs = self.top_scores[taken, np.arange(len(taken))], self.top_scores[-2]
        return {cut: float(((ours > cut) != (theirs > cut)).mean()) for cut in _USUAL_CUTS}

    def replay(self, thresholds: Sequence[float]) -> tuple[Classes, Decisions]:
        """Each image's outcome and answer, as the chain would give them."""
        taken = outcomes(self.confidences, thresholds)
        return taken, self.decisions[taken, np.arange(len(taken))]


def gates_of(scores: Scores, task: Task) -> Confidences:
    """(exits, images). As in the chain, a branch that is not finite passes the image on."""
    gates: list[Confidences] = []
    for index, own in enumerate(scores):
        earlier = (scores[index - 1].argmax(-1), gates[-1]) if index else None
        gates.append(task.gate_at(own, index, index == len(scores) - 1, earlier))
    confidences = np.array(gates)
    np.nan_to_num(confidences[:-1], copy=False, nan=0, posinf=0, neginf=0)
    return confidences
