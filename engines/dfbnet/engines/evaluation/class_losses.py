"""How many of each class's answers the cascade loses, which a bound on the average does not say."""

import shlex
from collections.abc import Collection, Sequence

import numpy as np

from dfbnet.engines.bundle.task_spec import GuardSpec, TaskSpec
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.decision import outcomes
from dfbnet.engines.runtime.task import Classes, Floats, Mask
from dfbnet.engines.validation import Frozen

# A class that loses more than this share of its answers is collapsing.
COLLAPSE = 0.15
# Fewer lost answers than this are no sign of it.
_FEWEST_LOST = 3
# How many classes a summary names: usually, and at most if more may be collapsing.
_NAMED, _MOST_NAMED = 3, 10
# Added to each class's answers in the ranking, or a class with one changed image would lead.
_PRIOR_ANSWERS = 10


class ClassLoss(Frozen):
    label: str
    # The images that the full model gives this class, and those of them that the cascade does not.
    answers: int
    lost: int
    # The class loses over 15%, or is guarded, or would have collapsed at faster thresholds.
    may_collapse: bool
    is_flagged: bool
    is_guarded: bool = False

    def __str__(self) -> str:
        return f"{self.label} {self.lost:,} of {self.answers:,} ({self.lost / self.answers:.0%})"


class ClassLosses:
    def __init__(self, answers: ExitAnswers, truth: Classes | None = None) -> None:
        """With `truth`, only the answers that the full model has right can be lost."""
        self._exit_answers, task = answers, answers.task
        images, classes = task.classes_in(answers.full_answers)
        counted = np.ones(len(images), bool) if truth is None else classes == truth[images]
        self._images, self._classes = images[counted], classes[counted]
        self._kept = np.array(
            [task.gives(row, self._images, self._classes) for row in answers.decisions]
        )
        self.answers = np.bincount(self._classes)

    def lost(self, thresholds: Sequence[float], guard: GuardSpec | None = None) -> Classes:
        """The number of lost answers for each class.

        With a `guard`, only a class's own cut is counted. Another class's may save a few more.
        """
        gates = self._exit_answers.confidences
        taken = outcomes(gates, thresholds)[self._images]
        kept = self._kept[taken, np.arange(len(taken))]
        if guard:
            cuts = np.array([guard.cuts.get(n, np.inf) for n in range(len(self.answers))])
            kept = kept | (self._missed_scores(guard.floors, taken) >= cuts[self._classes]).any(0)
        return np.bincount(self._classes[~kept], minlength=len(self.answers))

    def _missed_scores(self, floors: Sequence[float], last: Classes | None = None) -> Floats:
        """(early exits, answers). NaN, unless the exit loses the answer with a gate > its floor.

        `last` has each answer's last exit.
        """
        answers, early = self._exit_answers, len(floors)
        assert answers.missed_scores is not None
        would_lose = ~self._kept[:early]
        would_lose &= answers.confidences[:early, self._images] > np.array(floors)[:, None]
        if last is not None:
            would_lose &= np.arange(early)[:, None] <= last
        return np.where(would_lose, answers.missed_scores[:, self._images], np.nan)

    def worst(
        self,
        thresholds: Sequence[float],
        labels: Sequence[str],
        guard: GuardSpec | None = None,
        held_back: Collection[int] = (),
        count: int = _NAMED,
    ) -> tuple[ClassLoss, ...]:
        """Every guarded class, and then those that lose most: `count`, or more that may collapse.

        `held_back` has the classes that faster thresholds would have collapsed; they count too.
        """
        answers, lost = self.answers, self.lost(thresholds, guard)
        numbers = range(len(answers))
        is_guarded = np.isin(numbers, [*guard.cuts] if guard else []) & (answers > 0)
        at_risk = collapses(lost, answers) | is_guarded | np.isin(numbers, [*held_back])
        rank = at_risk + lost / (answers + _PRIOR_ANSWERS)
        flagged = {flag.class_id for flag in self._exit_answers.task.spec.flags}
        count = is_guarded.sum() + max(count, min((at_risk & ~is_guarded).sum(), _MOST_NAMED))
        return tuple(
            ClassLoss(
                label=labels[n],
                answers=answers[n],
                lost=lost[n],
                may_collapse=at_risk.item(n),
                is_flagged=n in flagged,
                is_guarded=is_guarded.item(n),
            )
            for n in np.argsort(-rank - is_guarded, kind="stable")[:count].tolist()
            if rank[n]
        )


def collapses(lost: Classes, answers: Classes, share: float = COLLAPSE) -> Mask:
    return (lost >= _FEWEST_LOST) & (lost > share * answers)


def class_facts(worst: Sequence[ClassLoss], task: TaskSpec) -> dict[str, str]:
    """The lines of a summary, by heading."""
    if task.is_raw:
        return {}
    guarded = [item for item in worst if item.is_guarded]
    others = [item for item in worst if not item.is_guarded]
    none = f"no {'other ' * bool(guarded)}class lost an answer in the sample"
    facts = {"Lose most": ", ".join(map(str, others)) or none}
    if guarded:
        more = f" and {len(guarded) - _MOST_NAMED:,} more" * (len(guarded) > _MOST_NAMED)
        facts["Guarded"] = (
            f"{_names(guarded[:_MOST_NAMED])}{more}, which would have lost over {COLLAPSE:.0%}. "
            f"An image that may belong to one goes on to your model. {_advice(guarded)}"
        )
    return facts | {"May collapse": warning} if (warning := collapse_warning(others)) else facts


def collapse_warning(worst: Sequence[ClassLoss]) -> str:
    """The classes that may be collapsing, and what to do. Empty if there are none."""
    at_risk = [item for item in worst if item.may_collapse][:_MOST_NAMED]
    return f"{_names(at_risk)}. {_advice(at_risk)}" if at_risk else ""


def _names(classes: Sequence[ClassLoss]) -> str:
    return ", ".join(item.label for item in classes)


def _advice(at_risk: Sequence[ClassLoss]) -> str:
    advice = "The bound is an average, and promises nothing about any one class"
    if unflagged := [item for item in at_risk[:_MOST_NAMED] if not item.is_flagged]:
        flags = " ".join(f"--flag {shlex.quote(item.label)}" for item in unflagged)
        advice += (
            f". If you act on one, prove its recall: pass {flags} to `dfbnet optimize`, "
            "with =P after the label if you act above a probability P"
        )
    return advice
