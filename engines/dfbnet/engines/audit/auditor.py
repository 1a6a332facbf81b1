"""An audit: an image that has its answer goes on to the last exit, and the two are compared."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.row import NO_PIXELS, ImageRow
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.thresholds import leaving_at


@dataclass(frozen=True)
class Finding:
    # 1 if the answer changed, or the share of its tags that did.
    loss: float
    # By their numbers among the task's flags.
    lost_flags: list[int]
    # The main stream's top class or tags, where the answer lacks them.
    lost_classes: list[int] = field(default_factory=list)


@dataclass
class Findings:
    """An auditor's totals. Each audit counts for as many answers as it stands for."""

    answers: int = 0
    audits: int = 0
    changed: float = 0
    by_class: Counter[int] = field(default_factory=Counter)


# It hears None if the main stream failed.
OnResult: TypeAlias = Callable[[Finding | None], None]


class Auditor(ABC):
    """A subclass chooses the answers to audit, and keeps the results. Chains may share one."""

    def __init__(self, model: Model, risk: Risk = "disagreement") -> None:
        self._task = model.chain.task
        self.risk = risk
        self._exits = model.bundle.manifest.exits
        self._to_last_exit = leaving_at(self._exits - 1, self._exits)
        # By label: the audited images that the main stream flags, and whose answer did not.
        self.flags_lost = dict.fromkeys(self._task.flag_labels, 0)
        # Held around `_choose`, and around what that returns.
        self._lock = threading.Lock()
        self._findings = Findings()

    @abstractmethod
    def _choose(self, row: ImageRow) -> OnResult | None:
        """Sees every answer. None leaves it unaudited."""

    def _holds_back(self, row: ImageRow) -> bool:
        """Whether an image that is about to leave early must go to the last exit instead."""
        return False

    def findings(self) -> Findings:
        with self._lock:
            return replace(self._findings, by_class=self._findings.by_class.copy())

    def on_answer(self, row: ImageRow) -> ImageRow | None:
        """The chain's hook. An audit's row holds no pixels, and cannot be given up."""
        answered = row.answer()
        with self._lock:
            if len(row.scores) < self._exits and self._holds_back(row):
                row.thresholds = self._to_last_exit
                return row
            self._findings.answers += 1
            if (on_result := self._choose(row)) is None:
                return None
            if len(row.scores) == self._exits:
                on_result(self._compare(answered, row.scores[-1]))
                return None

        def settle(main: ImageRow) -> None:
            failed = isinstance(main.result, DfbnetError)
            with self._lock:
                on_result(None if failed else self._compare(answered, main.answer()))

        return ImageRow(NO_PIXELS, self._to_last_exit, settle, scores=[*row.scores])

    def _compare(self, answered: Scores, main: Scores) -> Finding:
        task = self._task
        ours, theirs = task.decide(answered), task.decide(main)
        lost = np.flatnonzero(task.flagged(theirs) & ~task.flagged(ours)).tolist()
        for flag in lost:
            self.flags_lost[task.flag_labels[flag]] += 1
        if not (loss := float(task.losses(ours, theirs, self.risk))):
            return Finding(0, lost)
        images, classes = task.classes_in(np.asarray(theirs)[None])
        is_kept = task.gives(np.asarray(ours)[None], images, classes)
        return Finding(loss, lost, classes[~is_kept].tolist())

    def _count(self, weight: float, finding: Finding | None) -> None:
        if finding:
            self._findings.audits += 1
            self._findings.changed += weight * finding.loss
            for class_id in finding.lost_classes:
                self._findings.by_class[class_id] += round(weight)
