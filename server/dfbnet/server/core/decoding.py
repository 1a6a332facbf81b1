"""A request's images, from the event loop to the decoders and back."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.decoder_pool import Decoded, DecoderPool
from dfbnet.engines.images.gpu_share import GpuShare
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.server.core.inputs import Image
from dfbnet.server.core.waiting import call_from_thread, resolve

# The default limit. Each thread can hold a whole image, and more would only wait for the GIL.
_MOST_THREADS = 8
# With this many requests waiting, the decoders are what limits the server.
_BACKLOG = 4
# The longest that decoded images are then held back.
_GATHER_SECONDS = 0.02


def default_decoders(processes: int = 1) -> int:
    return min(-(-usable_cores() // processes), _MOST_THREADS)


class Decoding:
    """Under a backlog, requests return to the event loop in groups.

    Decoding flushes the core's caches, so a loop that woke for each would be several times slower.
    """

    def __init__(self, threads: int | None, gpu: GpuShare) -> None:
        threads = threads or default_decoders()
        self._pool, self._gpu = DecoderPool(threads), gpu
        self._enough = gpu.cpu_turns * threads
        # By request, how many images the CPU has still to decode. The threads remove entries.
        self._kept: dict[asyncio.Future[None], int] = {}
        self._finished = deque[asyncio.Future[None]]()
        self._gathering: asyncio.TimerHandle | None = None
        self._has_progressed = True

    @contextmanager
    def sharing(self, images: Sequence[Image]) -> Iterator[int]:
        """How many images the CPU keeps. Within this block, the GPU has capacity for the rest."""
        kept = max(0, self._enough - sum([*self._kept.values()]))
        sizes = [len(image) for image in images[kept:] if isinstance(image, bytes | str)]
        claimed = self._gpu.claim(sizes)
        try:
            yield kept if claimed else len(images)
        finally:
            self._gpu.release(claimed)

    async def decode(
        self, images: Sequence[Image], prepare: Callable[[Image, bool], Prepared], kept: int
    ) -> Decoded:
        """`prepare` is told, for each image after the first `kept`, to leave it to the GPU."""
        if not images:
            return []
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if kept:
            self._kept[woken] = kept
        jobs = [(image, place >= kept) for place, image in enumerate(images)]
        decoding = self._pool.decode(partial(self._noting_progress, prepare), jobs)
        decoding.add_done_callback(partial(self._on_done, woken))
        if not self._gathering:
            self._gather_if_behind()
        try:
            await woken
        except asyncio.CancelledError:
            decoding.cancel()
            raise
        if isinstance(error := decoding.exception(), DfbnetError):
            raise error.bare()
        return decoding.result()

    def is_stalled(self) -> bool:
        """Whether images have waited since the last call, with no thread free to begin one."""
        is_waiting = self._pool.backlog() > 0
        had_progressed, self._has_progressed = self._has_progressed, not is_waiting
        return is_waiting and not had_progressed

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _noting_progress(
        self, prepare: Callable[[Image, bool], Prepared], job: tuple[Image, bool]
    ) -> Prepared:
        self._has_progressed = True
        return prepare(*job)

    def _on_done(self, woken: asyncio.Future[None], _: object) -> None:
        """On any thread. It appends before it checks the timer, which clears before it delivers."""
        self._kept.pop(woken, None)
        self._finished.append(woken)
        if not self._gathering or self._pool.backlog() < _BACKLOG:
            call_from_thread(woken.get_loop(), self._deliver)

    def _gather_if_behind(self) -> None:
        if self._pool.backlog() >= _BACKLOG:
            self._gathering = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._on_time)

    def _on_time(self) -> None:
        self._gathering = None
        self._deliver()
        self._gather_if_behind()

    def _deliver(self) -> None:
        while self._finished:
            resolve(self._finished.popleft(), None)
