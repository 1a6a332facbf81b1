"""One request's images, on their way from the decoders through the chain and back."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Self, TypeAlias, TypeVar

from dfbnet.engines.errors import DfbnetError, ImageError, shortage
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.chain import NO_PIXELS, AnswerHook, ImageRow
from dfbnet.engines.runtime.thresholds import Thresholds
from dfbnet.server.core.decoders import Decoders
from dfbnet.server.core.errors import ClientGoneError, DeadlineError

Source = TypeVar("Source")
# Holds what cut the job short, if anything did.
Done: TypeAlias = asyncio.Future[Exception | None]
# Returns true once the caller no longer waits.
CallerLeft: TypeAlias = Callable[[], Awaitable[bool]]

# In seconds. Most answers come sooner, and are spared the cost of a task that watches the caller.
_UNWATCHED = 0.05


class Job:
    """Rows that are awaited together. Once its `with` block is left, they get no more work."""

    def __init__(
        self, images: int, thresholds: Thresholds, on_answer: AnswerHook | None = None
    ) -> None:
        self.done: Done = asyncio.get_running_loop().create_future()
        # Not a method: in a cycle with its rows, a job would hold their pixels for too long.
        reply = partial(_row_finished, countdown(images), self.done)
        self.rows = [ImageRow(NO_PIXELS, thresholds, reply, on_answer) for _ in range(images)]
        self.started = self.decoded = perf_counter()
        if not images:
            _settle(self.done)

    def decode(
        self,
        sources: Sequence[Source],
        to_pixels: Callable[[Source], Pixels],
        decoders: Decoders,
        then: Callable[[Sequence[ImageRow]], None],
    ) -> None:
        """The decoder that ends last passes the rows on, so the event loop wakes only once."""
        undecoded = countdown(len(sources))

        def fill(row: ImageRow, source: Source) -> None:
            try:
                if not row.dropped():
                    row.pixels = to_pixels(source)
                self.decoded = perf_counter()
            except ImageError as error:
                self.decoded = perf_counter()
                row.finish(error.bare())
            except Exception as error:
                failure = shortage(error) or error
                self.done.get_loop().call_soon_threadsafe(_settle, self.done, failure)
                return
            if not next(undecoded):
                then([row for row in self.rows if row.result is None])

        decoders.submit(partial(fill, *pair) for pair in zip(self.rows, sources, strict=True))

    async def wait(self, deadline: float, caller_left: CallerLeft | None) -> None:
        """Until every row has finished. Raises if the deadline passes, or the caller leaves."""
        done = self.done
        loop = done.get_loop()
        expiry = loop.time() + deadline

        async def watch_caller() -> None:
            if caller_left and await caller_left():
                _settle(done, ClientGoneError("the client left before its answer"))

        def expire() -> None:
            _settle(done, DeadlineError(f"no answer within the deadline of {deadline:g} s"))

        def start_watching() -> None:
            pending.extend((loop.create_task(watch_caller()), loop.call_at(expiry, expire)))

        pending: list[asyncio.Handle | asyncio.Task[None]] = []
        pending.append(loop.call_later(min(_UNWATCHED, deadline), start_watching))
        try:
            if error := await done:
                raise error.bare() if isinstance(error, DfbnetError) else error
        finally:
            while pending:
                pending.pop().cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for row in self.rows:
            row.unwanted = True


def _settle(done: Done, error: Exception | None = None) -> None:
    """The first outcome stands."""
    if not done.done():
        done.set_result(error)


def countdown(count: int) -> Iterator[int]:
    """Ends at 0. Several threads may share it, as `next` is atomic where `-=` is not."""
    return reversed(range(count))


def _row_finished(unfinished: Iterator[int], done: Done, _: ImageRow) -> None:
    if not next(unfinished) and not done.get_loop().is_closed():
        done.get_loop().call_soon_threadsafe(_settle, done)
