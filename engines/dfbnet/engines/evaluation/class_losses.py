"""How many of each class's answers the cascade loses, which a bound on the average does not say."""

import shlex
from collections.abc import Collection, Sequence

import numpy as np

from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.decision import outcomes
from dfbnet.engines.runtime.task import Classes
from dfbnet.engines.validation import Frozen

# A class that loses more than this share of its answers is collapsing.
COLLAPSE = 0.15
# Fewer lost answers than this are no sign of it.
_FEWEST_LOST = 3
# The second is for when more may be collapsing.
_NAMED, _MOST_NAMED = 3, 10
# Added to each class's answers in the ranking, or one image that changed would come first.
_PRIOR_ANSWERS = 10


class ClassLoss(Frozen):
    label: str
    # The images that the main stream gives this class, and those of them that the cascade does not.
    answers: int
    lost: int
    # It loses over 15%, or faster thresholds were passed over for its sake.
    may_collapse: bool
    is_flagged: bool

    def __str__(self) -> str:
        return f"{self.label} {self.lost:,} of {self.answers:,} ({self.lost / self.answers:.0%})"


class ClassLosses:
    def __init__(self, record: ExitAnswers, truth: Classes | None = None) -> None:
        """With `truth`, only the answers that the main stream has right can be lost."""
        self._record, task = record, record.task
        images, classes = task.classes_in(record.main_answers)
        counted = np.ones(len(images), bool) if truth is None else classes == truth[images]
        self._images, self._classes = images[counted], classes[counted]
        self._kept = np.array(
            [task.gives(row, self._images, self._classes) for row in record.decisions]
        )
        self.answers = np.bincount(self._classes)

    def lost(self, thresholds: Sequence[float]) -> Classes:
        """By class, as `answers` is."""
        taken = outcomes(self._record.confidences, thresholds)[self._images]
        kept = self._kept[taken, np.arange(len(taken))]
        return np.bincount(self._classes[~kept], minlength=len(self.answers))

    def worst(
        self,
        thresholds: Sequence[float],
        labels: Sequence[str],
        guarded: Collection[int] = (),
        count: int = _NAMED,
    ) -> tuple[ClassLoss, ...]:
        """Those that may be collapsing come first. The `guarded` ones count as such."""
        answers, lost = self.answers, self.lost(thresholds)
        at_risk = (lost >= _FEWEST_LOST) & (lost > COLLAPSE * answers)
        at_risk[[*guarded]] = True
        rank = at_risk + lost / (answers + _PRIOR_ANSWERS)
        flagged = {flag.class_id for flag in self._record.task.spec.flags}
        count = max(count, min(int(at_risk.sum()), _MOST_NAMED))
        return tuple(
            ClassLoss(
                label=labels[n],
                answers=answers[n],
                lost=lost[n],
                may_collapse=at_risk.item(n),
                is_flagged=n in flagged,
            )
            for n in np.argsort(-rank, kind="stable")[:count].tolist()
            if rank[n]
        )


def class_facts(worst: Sequence[ClassLoss]) -> dict[str, str]:
    """For a summary, by heading."""
    facts = {"Lose most": ", ".join(map(str, worst)) or "no class lost an answer in the sample"}
    return facts | {"May collapse": warning} if (warning := collapse_warning(worst)) else facts


def collapse_warning(worst: Sequence[ClassLoss]) -> str:
    """The classes that may be collapsing, and what to do. Empty if there are none."""
    if not (at_risk := [item for item in worst if item.may_collapse]):
        return ""
    advice = "The bound is an average, and promises nothing of one class"
    if flags := [f"--flag {shlex.quote(item.label)}" for item in at_risk if not item.is_flagged]:
        advice += (
            f". If you act on one, prove its recall: pass {' '.join(flags)} to `dfbnet optimize`, "
            "with =P after the label if you act above a probability P"
        )
    return f"{', '.join(item.label for item in at_risk)}. {advice}"
