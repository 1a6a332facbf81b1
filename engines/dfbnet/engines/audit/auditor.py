"""An audit: an image that has its answer goes on to the last exit, and the two are compared."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

from dfbnet.engines.bundle.card import ModelCard
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.runtime.chain import NO_PIXELS, ImageRow
from dfbnet.engines.runtime.task import task_of
from dfbnet.engines.runtime.thresholds import leaving_at

# Hears whether the answer differs from the main stream's, or None if the main stream failed.
OnResult: TypeAlias = Callable[[bool | None], None]


class Auditor(ABC):
    """A subclass chooses the answers to audit, and keeps the results. Chains may share one."""

    def __init__(self, card: ModelCard) -> None:
        self._task = task_of(card)
        self._exits = card.exits
        self._to_last_exit = leaving_at(card.exits - 1, card.exits)
        # Held around `_choose`, and around what that returns.
        self._lock = threading.Lock()

    @abstractmethod
    def _choose(self, row: ImageRow) -> OnResult | None:
        """Sees every answer. None leaves it unaudited."""

    def on_answer(self, row: ImageRow) -> ImageRow | None:
        """The chain's hook. The row that it returns holds no pixels, and cannot be given up."""
        task, answered = self._task, row.decision
        with self._lock:
            if (on_result := self._choose(row)) is None:
                return None
            if len(row.scores) == self._exits:
                on_result(bool(task.differ(answered, task.decide(row.scores[-1]))))
                return None

        def compare(main: ImageRow) -> None:
            failed = isinstance(main.result, DfbnetError)
            with self._lock:
                on_result(None if failed else bool(task.differ(answered, main.decision)))

        return ImageRow(NO_PIXELS, self._to_last_exit, compare, scores=[*row.scores])
