"""The chain loop: run a segment, decide, answer the rows that left, queue the rest."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import isfinite
from time import monotonic
from typing import Self, TypeAlias

import numpy as np

from dfbnet.engines.errors import BackendError, DfbnetError, ScoreError, first_line
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.decision import leaves
from dfbnet.engines.runtime.scheduler import Scheduler, SegmentBatch
from dfbnet.engines.runtime.task import Scores, Task
from dfbnet.engines.runtime.thresholds import Thresholds
from dfbnet.engines.runtime.workspace import Workspace

log = logging.getLogger(__name__)

# Sees a row's answer before its reply. It may return a row to go on in that one's place, or that
# very row, which then goes on with no answer yet.
AnswerHook: TypeAlias = Callable[["ImageRow"], "ImageRow | None"]
NO_PIXELS = np.empty(0, np.uint8)


@dataclass(slots=True, eq=False)
class ImageRow:
    """One image on its way through the chain."""

    pixels: Pixels
    thresholds: Thresholds
    # Called once, on whichever thread is running the chain. It must not block or raise.
    reply: Callable[["ImageRow"], None]
    on_answer: AnswerHook | None = None
    # One entry for each exit that has run.
    scores: list[Scores] = field(default_factory=list)
    result: Scores | DfbnetError | None = None
    fused: bool = False
    # At the exit that ran last; and of the result, once there is one.
    top: int = -1
    gate: float = 0
    # Another row went on from here, to the last exit.
    followed: bool = False
    # Set from any thread, when no one waits for the answer any more.
    unwanted: bool = False

    @classmethod
    def failed(cls, error: DfbnetError) -> Self:
        """Holds the place of an image that never reached the chain."""
        return cls(NO_PIXELS, (), lambda _: None, result=error)

    def finish(self, result: Scores | DfbnetError) -> None:
        self.result = result
        self.reply(self)

    def dropped(self) -> bool:
        """Finishes the row if it is unwanted."""
        if self.unwanted:
            self.finish(DfbnetError("the request was given up"))
            return True
        return False

    def answer(self) -> Scores:
        """The probabilities of a finished row, or the error that it met."""
        if isinstance(self.result, DfbnetError):
            raise self.result.bare()
        assert self.result is not None
        return self.result


class Chain:
    """Any thread may submit rows, and any may run the loop, one at a time.

    A caller runs it on its own thread, which saves a lone image two thread switches, and takes
    along whatever others have submitted meanwhile.
    """

    def __init__(
        self,
        workspace: Workspace,
        task: Task,
        scheduler: Scheduler[ImageRow] | None = None,
    ) -> None:
        self.workspace = workspace
        self.task = task
        # Once set, every row gets it: after a device error no later result can be trusted.
        self.failure: BackendError | None = None
        # When the step that is running began, by `monotonic`.
        self.step_started: float | None = None
        self._scheduler = scheduler or Scheduler[ImageRow](
            workspace.segments, workspace.max_batch, workspace.waste
        )
        self._lock = threading.Lock()

    def submit(self, rows: Sequence[ImageRow]) -> None:
        self._scheduler.add(rows)

    def backlog(self) -> int:
        """The rows that wait for the first segment, and one more while a step runs."""
        return self._scheduler.unstarted() + (self.step_started is not None)

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Takes steps until no row waits, or `until` holds."""
        with self._lock:
            step = None
            try:
                if self.failure is None:
                    with self.workspace.device:
                        while not until() and (step := self._scheduler.next_step()):
                            self.step_started = monotonic()
                            self._take(step)
            except Exception as error:
                log.error("The back end failed, and must be loaded again: %s", first_line(error))
                log.debug("It failed here", exc_info=True)
                self.failure = BackendError(f"the back end failed: {error}")
                self._abandon(step, self.failure)
            except BaseException:
                # Ctrl-C can land between two copies. The buffers are suspect; the device is not.
                self._abandon(step, BackendError("the chain was interrupted"))
                raise
            finally:
                self.step_started = None
            if self.failure is not None:
                self._abandon(None, self.failure)

    def complete(
        self, pixels: Sequence[Pixels], thresholds: Sequence[Thresholds]
    ) -> list[ImageRow]:
        """Runs images to their end, each with its own thresholds."""
        # Not the rows themselves: in a cycle, their scores would wait for the collector.
        finished: list[None] = []
        jobs = zip(pixels, thresholds, strict=True)
        rows = [ImageRow(*job, lambda _: finished.append(None)) for job in jobs]
        self.submit(rows)
        self.run(until=lambda: len(finished) == len(rows))
        return rows

    def close(self) -> None:
        with self._lock:
            self.failure = BackendError("the classifier is closed")
            self._abandon(None, self.failure)
            self.workspace.device.close()

    def _take(self, step: SegmentBatch[ImageRow]) -> None:
        workspace, segment, rows = self.workspace, step.segment, step.rows
        if step.park:
            workspace.park(segment + 1, step.park)
        if segment == 0:
            rows[:] = [row for row in rows if not row.dropped()]
            workspace.upload(rows)
            if not rows:
                return
        if step.unpark:
            workspace.unpark(segment, step.unpark, len(rows) - len(step.unpark))
        scores = workspace.run(segment, len(rows), self._scheduler.upcoming)
        survivors = self._settle(segment, rows, scores)
        if survivors:
            order = workspace.compact(segment + 1, survivors)
            self._scheduler.advance(segment, [rows[position] for position in order])

    def _settle(self, segment: int, rows: list[ImageRow], scores: Scores) -> list[int]:
        """Answers the rows that leave here, and returns the positions of the others."""
        task, is_last = self.task, segment == self.workspace.segments - 1
        judged = task.top_and_gate(scores, segment, is_last, rows)
        survivors = []
        for position, row in enumerate(rows):
            row.scores.append(scores[position])
            row.top, row.gate = judged[position]
            if not isfinite(row.gate):
                row.finish(
                    ScoreError(
                        f"the scores at exit {segment + 1} are not finite; "
                        "if the bundle is fp16, export it with --precision fp32"
                    )
                )
            elif answer := leaves(row.scores, row.gate, row.thresholds):
                row.result, row.fused = answer
                if row.fused:
                    ((row.top, row.gate),) = task.top_and_gate(
                        row.result[None], segment, True, [row]
                    )
                # The pixels of an unwanted row may already be those of another image.
                if row.on_answer and not row.unwanted and (follower := row.on_answer(row)):
                    survivors.append(position)
                    if follower is row:
                        row.result = None
                        continue
                    rows[position], row.followed = follower, True
                row.reply(row)
            elif not row.dropped():
                survivors.append(position)
        return survivors

    def _abandon(self, step: SegmentBatch[ImageRow] | None, error: BackendError) -> None:
        for row in (*(step.rows if step else ()), *self._scheduler.clear()):
            if row.result is None:
                row.finish(error)
