"""One image on its way through the chain, and how to wait for a list of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.engines.runtime.interfaces import DeviceImage
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.thresholds import Thresholds

# Sees a row's answer before its reply. True asks for an audit: that answer is withheld, and the row
# gets the full model's, on pixels that the CPU decoded.
AnswerHook: TypeAlias = Callable[["ImageRow"], bool]
NO_PIXELS = np.empty(0, np.uint8)


def _no_reply(_: "ImageRow") -> None:
    pass


class Withheld(NamedTuple):
    """The answer that an audited row would have had."""

    scores: Scores
    exit_index: int
    top: int
    gate: float
    fused: bool


@dataclass(slots=True, eq=False)
class ImageRow:
    # A `Jpeg` is decoded on its way to the chain, which only a `ChainPool` does.
    pixels: Prepared
    thresholds: Thresholds
    # Called once, on whichever thread is running the chain. It must not block or raise.
    reply: Callable[["ImageRow"], None] = _no_reply
    on_answer: AnswerHook | None = None
    # No GPU may decode it.
    cpu_only: bool = False
    # One entry for each exit that has run.
    scores: list[Scores] = field(default_factory=list)
    result: Scores | DfbnetError | None = None
    fused: bool = False
    # The top class and gate at the exit that ran last, or of the result once there is one.
    top: int = -1
    gate: float = 0
    withheld: Withheld | None = None
    # It reached the full model on the GPU's pixels, and then ran again: see `Task.must_be_exact`.
    ran_twice: bool = False
    # Its file is an animation or has several pages. Only an `ImageStream` finds that out.
    has_later_frames: bool = False
    # Set from any thread, when no one waits for the answer any more.
    unwanted: bool = False
    # The pixels of a `Jpeg`, from the GPU's decoder until the first segment takes them.
    decoded: DeviceImage | None = None

    @classmethod
    def failed(cls, error: DfbnetError) -> Self:
        """Holds the place of an image that never reached the chain."""
        return cls(NO_PIXELS, (), result=error)

    def finish(self, result: Scores | DfbnetError) -> None:
        if self.decoded:
            self.decoded.free()
        self.result, self.decoded = result, None
        self.reply(self)

    def restore(self) -> None:
        """Gives an audited row its withheld answer back, for audits that only measure."""
        assert self.withheld
        self.result, exit_index, self.top, self.gate, self.fused = self.withheld
        del self.scores[exit_index + 1 :]

    def dropped(self) -> bool:
        """Finishes the row if it is unwanted. Audits continue, or deadlines would bias them."""
        if self.unwanted and not self.withheld:
            self.finish(DfbnetError("the request was cancelled"))
            return True
        return False

    def answer(self) -> Scores:
        """The scores of a finished row, or the error that it met."""
        if isinstance(self.result, DfbnetError):
            raise self.result.bare()
        assert self.result is not None
        return self.result


def when_finished(rows: list[ImageRow], on_done: Callable[[list[ImageRow]], None]) -> None:
    """Calls `on_done(rows)` on the thread that finishes the last. Call it before submitting them.

    To block on them, pass a future's `set_result`. The server makes no such future, which would
    add a tenth to its time for a request.
    """
    if not (unfinished := [row for row in rows if row.result is None]):
        on_done(rows)
    # Threads can share the iterator, as `next` is atomic where `-=` is not.
    reply = partial(_count_down, reversed(range(len(unfinished))), rows, on_done)
    for row in unfinished:
        row.reply = reply


def _count_down(
    left: Iterator[int],
    rows: list[ImageRow],
    on_done: Callable[[list[ImageRow]], None],
    row: ImageRow,
) -> None:
    # In a reference cycle, the row's pixels would wait for the garbage collector.
    row.reply = _no_reply
    if not next(left):
        on_done(rows)


def cancel_rows(rows: list[ImageRow]) -> None:
    """From any thread. The chain drops each row at its next step, unless it is being audited."""
    for row in rows:
        row.unwanted = True


class Route(NamedTuple):
    """How rows are to be run."""

    thresholds: Thresholds
    on_answer: AnswerHook | None = None
    cpu_only: bool = False

    def row(self, pixels: Prepared) -> ImageRow:
        return ImageRow(pixels, self.thresholds, _no_reply, self.on_answer, self.cpu_only)


# Fixed thresholds, or a function that gives each batch its route once it is decoded.
Routing: TypeAlias = Thresholds | Callable[[], Route]
