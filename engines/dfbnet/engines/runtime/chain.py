"""The chain loop: run a segment, decide, answer the rows that left, queue the rest."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from math import isfinite
from time import monotonic

import numpy as np

from dfbnet.engines.errors import BackendError, ScoreError, first_line
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.decision import answers_by_outcome, passes
from dfbnet.engines.runtime.interfaces import JpegDecoder
from dfbnet.engines.runtime.row import AnswerHook, ImageRow, Withheld, when_finished
from dfbnet.engines.runtime.scheduler import Scheduler
from dfbnet.engines.runtime.task import Scores, Task
from dfbnet.engines.runtime.thresholds import Thresholds
from dfbnet.engines.runtime.workspace import Workspace

log = logging.getLogger(__name__)

_NOT_FINITE = (
    "the full model's scores are not finite; if the bundle is fp16, export it with --precision fp32"
)


class Chain:
    """Any thread may submit rows, and any may run the loop, one at a time.

    A caller runs the loop on its own thread, which saves a lone image two thread switches, and
    takes along whatever others have submitted meanwhile.
    """

    def __init__(
        self,
        workspace: Workspace,
        task: Task,
        scheduler: Scheduler[ImageRow] | None = None,
    ) -> None:
        self.workspace = workspace
        self.task = task
        # The device's JPEG decoder, once it has passed its probes.
        self.decoder: JpegDecoder | None = None
        # Submits a row again, with pixels from the CPU. Whoever submits a `Jpeg` must set it.
        self.decode_again: Callable[[ImageRow], None]
        # Once set, every row gets it: after a device error no later result can be trusted.
        self.failure: BackendError | None = None
        # When the step that is running began, by `monotonic`.
        self.step_started: float | None = None
        self._scheduler = scheduler or Scheduler[ImageRow](workspace.batches, workspace.waste)
        self._lock = threading.Lock()

    def with_batch_size(self, batch_size: int) -> "Chain":
        """A chain that shares this workspace, so the two must not run at the same time."""
        workspace = self.workspace
        if batch_size >= workspace.max_batch:
            return self
        batches = [batch_size] * workspace.segments
        return Chain(workspace, self.task, Scheduler(batches, workspace.waste))

    def submit(self, rows: Sequence[ImageRow]) -> None:
        # An audit that starts again goes first, as answers are being given meanwhile.
        self._scheduler.add(rows, first=len(rows) == 1 and rows[0].withheld is not None)

    def backlog(self) -> int:
        """The rows that wait for the first segment, and one more while a step runs."""
        return self._scheduler.unstarted() + (self.step_started is not None)

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Takes steps until no row waits, or `until` holds.

        It launches whatever is due before it waits for a result, so a GPU works while it decides.
        """
        workspace, next_step = self.workspace, self._scheduler.next_step
        with self._lock:
            # Rows that neither the scheduler nor the workspace holds at the moment.
            rows: list[ImageRow] = []
            try:
                if self.failure is None:
                    with workspace.device:
                        while not until():
                            self.step_started, is_busy = monotonic(), workspace.is_busy
                            if workspace.can_launch and (step := next_step(is_busy)):
                                self._launch(step.segment, rows := step.rows)
                            elif is_busy:
                                segment, rows, scores = workspace.collect()
                                self._settle(segment, rows, scores)
                            else:
                                break
            except Exception as error:
                log.error("The back end failed, and must be loaded again: %s", first_line(error))
                log.debug("It failed here", exc_info=True)
                self.failure = BackendError(f"the back end failed: {error}")
                self._abandon(self.failure, rows)
            except BaseException:
                # Ctrl-C can land between two copies. The buffers are suspect; the device is not.
                self._abandon(BackendError("the chain was interrupted"), rows)
                raise
            finally:
                self.step_started = None
            if self.failure is not None:
                self._abandon(self.failure)

    def complete(
        self,
        pixels: Sequence[Pixels],
        thresholds: Sequence[Thresholds],
        on_answer: AnswerHook | None = None,
    ) -> list[ImageRow]:
        """Runs images to their end, each with its own thresholds."""
        jobs = zip(pixels, thresholds, strict=True)
        rows = [ImageRow(*job, on_answer=on_answer) for job in jobs]
        finished: list[object] = []
        when_finished(rows, finished.append)
        self.submit(rows)
        self.run(until=lambda: bool(finished))
        return rows

    def close(self) -> None:
        with self._lock:
            self.failure = BackendError("the classifier is closed")
            self._abandon(self.failure)
            self.workspace.device.close()

    def _launch(self, segment: int, rows: list[ImageRow]) -> None:
        if segment == 0:
            rows[:] = [row for row in rows if not row.dropped()]
        if rows:
            self.workspace.launch(segment, rows)

    def _decide(
        self, segment: int, is_last: bool, rows: list[ImageRow], scores: Scores
    ) -> Iterable[tuple[ImageRow, Scores, int, float, bool]]:
        """Each row with its scores, its top class, its gate, and whether that passes."""
        if len(rows) == 1:
            # With plain numbers, since each NumPy call would show in a lone image's latency.
            row, own = rows[0], scores[0]
            top, gate = self.task.judge_one(own, segment, is_last, row)
            return [(row, own, top, gate, passes(gate, row.thresholds[segment]))]
        tops, gates = self.task.judge(scores, segment, is_last, rows)
        passing = passes(gates, np.array([row.thresholds[segment] for row in rows]))
        return zip(rows, scores, tops.tolist(), gates.tolist(), passing.tolist(), strict=True)

    def _settle(self, segment: int, rows: list[ImageRow], scores: Scores) -> None:
        """Answers the rows that leave here, and queues the others."""
        is_last = segment == self.workspace.segments - 1
        survivors, gone, to_decode = list[ImageRow](), list[ImageRow](), list[ImageRow]()
        for row, own, top, gate, has_passed in self._decide(segment, is_last, rows, scores):
            row.scores.append(own)
            row.top, row.gate = top, gate
            if not (is_last or (has_passed and isfinite(gate) and not row.withheld)):
                (gone if row.dropped() else survivors).append(row)
                continue
            if not isfinite(gate):
                row.finish(ScoreError(_NOT_FINITE))
            elif isinstance(row.pixels, Jpeg) and has_passed and self.task.must_be_exact(top):
                row.ran_twice = True
                to_decode.append(row)
            elif not self._answer(segment, row, is_last, not (has_passed or row.withheld)):
                if isinstance(row.pixels, Jpeg):
                    to_decode.append(row)
                elif not is_last:
                    survivors.append(row)
                    continue
                else:
                    row.top, row.gate = top, gate
                    row.finish(own)
            gone.append(row)
        self.workspace.forget(segment, gone)
        if survivors:
            self._scheduler.advance(segment, survivors)
        for row in to_decode:
            row.scores = []
            self.decode_again(row)

    def _answer(self, segment: int, row: ImageRow, is_last: bool, is_fused: bool) -> bool:
        """False if the answer is withheld for an audit."""
        answer = row.scores[-1] if is_last else self.task.early_answer(row.scores[-1])
        if is_fused:
            answer, row.fused = answers_by_outcome(self.task, row.scores)[-1], True
            row.top, row.gate = self.task.judge_one(answer, segment, True, row)
        row.result = answer
        # The pixels of an unwanted row may already be those of another image.
        if row.on_answer and not (row.withheld or row.unwanted) and row.on_answer(row):
            row.withheld = Withheld(answer, segment, row.top, row.gate, is_fused)
            row.result, row.fused = None, False
            return False
        row.reply(row)
        return True

    def _abandon(self, error: BackendError, in_hand: Sequence[ImageRow] = ()) -> None:
        for row in (*in_hand, *self.workspace.abandon(), *self._scheduler.clear()):
            if row.result is None:
                row.finish(error)
