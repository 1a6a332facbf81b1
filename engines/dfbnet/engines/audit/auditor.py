"""An audit: an image that has its answer goes on to the last exit, and the two are compared."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import NO_PIXELS, ImageRow
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.thresholds import leaving_at


@dataclass(frozen=True)
class Finding:
    # 1 if the answer changed, or the share of its tags that did.
    loss: float
    # By their numbers among the task's flags.
    lost_flags: list[int]


# It hears None if the main stream failed.
OnResult: TypeAlias = Callable[[Finding | None], None]


class Auditor(ABC):
    """A subclass chooses the answers to audit, and keeps the results. Chains may share one."""

    def __init__(self, model: Model, risk: Risk = "disagreement") -> None:
        self._task = model.chain.task
        self._risk = risk
        self._exits = model.bundle.manifest.exits
        self._to_last_exit = leaving_at(self._exits - 1, self._exits)
        # By label: the audited images that the main stream flags, and whose answer did not.
        self.flags_lost = dict.fromkeys(self._task.flag_labels, 0)
        # Held around `_choose`, and around what that returns.
        self._lock = threading.Lock()

    @abstractmethod
    def _choose(self, row: ImageRow) -> OnResult | None:
        """Sees every answer. None leaves it unaudited."""

    def on_answer(self, row: ImageRow) -> ImageRow | None:
        """The chain's hook. The row that it returns holds no pixels, and cannot be given up."""
        answered = row.answer()
        with self._lock:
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
        return Finding(float(task.losses(ours, theirs, self._risk)), lost)
