"""Any number of images, in bounded memory: decoders run ahead, and keep the chains' queues full."""

import sys
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import inf, prod
from typing import Generic, Self, TypeAlias, TypeVar

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import BackendError, ImageError, ShortageError
from dfbnet.engines.images.decoder_pool import DecodeBatch, Decoded, DecoderPool, countdown
from dfbnet.engines.images.decoder_processes import (
    GROUP,
    HAS_SHARED_MEMORY,
    Crcs,
    DecoderProcesses,
    Undecoded,
)
from dfbnet.engines.images.gpu_share import GpuShare
from dfbnet.engines.images.jpeg import DecodeOn, Jpeg, Prepared, prepare
from dfbnet.engines.images.pixels import is_encoded, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.images.shared_files import SharedFile
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.chain_pool import ChainPool
from dfbnet.engines.runtime.row import NO_PIXELS, ImageRow, Route, Routing

# The caller's name for an image, which comes back with its row.
Key = TypeVar("Key")
# An error keeps the place of an image that is already known to be of no use.
Input: TypeAlias = Undecoded | ImageError

# Rows behind one that waits for a deep batch to fill, before that batch is run as it is.
_ROWS_AHEAD_OF_A_GPU, _MOST_PIXEL_BYTES = 2048, 512 << 20
# A group ends early at so many bytes of files that are already in memory, or so many errors.
_GROUP_BYTES, _GROUP_INPUTS = 16 << 20, 1024
# Processes take half a second to start, which fewer images would not repay.
_ON_THREADS = 1024


class _Group(Generic[Key]):
    def __init__(self) -> None:
        self.keys: list[Key] = []
        # For each key. None stands for the next of `rows`.
        self.errors: list[ImageError | None] = []
        self.rows: list[ImageRow] = []
        self.crcs: Crcs = {}
        self.fault: Exception | None = None
        self.done = threading.Event()
        self.free_pixels: Callable[[], None] = lambda: None
        # Of the room in the GPU's decoder.
        self.claimed = 0

    def results(self) -> list[tuple[Key, ImageRow]]:
        self.done.wait()
        if self.fault:
            raise self.fault
        for row in self.rows:
            if isinstance(row.result, BackendError | ShortageError):
                raise row.result.bare()
        rows = iter(self.rows)
        return [
            (key, ImageRow.failed(error) if error else next(rows))
            for key, error in zip(self.keys, self.errors, strict=True)
        ]

    def crcs_by_key(self) -> Iterator[tuple[Key, int]]:
        keys = [key for key, error in zip(self.keys, self.errors, strict=True) if not error]
        return ((keys[position], crc) for position, crc in self.crcs.items())


class ImageStream:
    """It borrows the chains. Several threads may `run` at once, and then share batches."""

    def __init__(
        self,
        chains: Sequence[Chain],
        preprocessing: Preprocessing,
        resizing: Resizing,
        decoders: int | None = None,
        on_threads: int = _ON_THREADS,
        decode_on: DecodeOn = "cpu",
    ) -> None:
        """Files after the first `on_threads` of a run are decoded in processes."""
        decoders = decoders or usable_cores()
        self._to_pixels = partial(to_pixels, preprocessing=preprocessing, resize=RESIZERS[resizing])
        self._preprocessing, self._gpu = preprocessing, GpuShare(decode_on, len(chains))
        self._on_threads = on_threads
        self._threads = DecoderPool(decoders)
        self._processes = (
            DecoderProcesses(decoders, preprocessing, resizing) if HAS_SHARED_MEMORY else None
        )
        # Where other processes may put files for the decoders.
        self.pages = self._processes.pages if self._processes else None
        # One group in each decoder's hands, and one for it to take next.
        self._undecoded = threading.Semaphore(2 * decoders)
        self._chains = ChainPool(chains, inf, None if decode_on == "cpu" else self._to_pixels)
        self._window = 2 * decoders + sum(_groups_ahead(chain, preprocessing) for chain in chains)

    def run(
        self,
        images: Iterable[tuple[Key, Input]],
        routing: Routing,
        note_crc: Callable[[Key, int], None] = lambda *_: None,
    ) -> Iterator[list[tuple[Key, ImageRow]]]:
        """Finished rows, in order, some at a time. That of an unreadable image holds the error.

        Their pixels are valid until the next are asked for. If `images` raises, those before it
        are finished first. Before the row of a local `SourceFile`, `note_crc` gets its bytes' CRC.
        """
        under_way = deque[_Group[Key]]()
        abandoned, started = threading.Event(), 0

        def oldest() -> Iterator[list[tuple[Key, ImageRow]]]:
            results = under_way[0].results()
            for key, crc in under_way[0].crcs_by_key():
                note_crc(key, crc)
            yield results
            under_way.popleft().free_pixels()

        def on_decoded(group: _Group[Key], decoded: Decoded | Exception) -> None:
            if not group.claimed:
                self._undecoded.release()
            finish = partial(self._finish, group.claimed, group.done)
            if isinstance(decoded, Exception):
                group.fault = group.fault or decoded
                finish()
            elif abandoned.is_set():
                finish()
            else:
                route = routing() if callable(routing) else Route(routing)
                self._to_chains(group, decoded, route, finish)

        try:
            for group, sources in _groups(images):
                under_way.append(group)
                if sources:
                    self._to_decoders(group, sources, started, partial(on_decoded, group))
                    started += len(sources)
                else:
                    group.done.set()
                while under_way and (self._is_full(under_way) or under_way[0].done.is_set()):
                    yield from oldest()
            while under_way:
                yield from oldest()
        finally:
            abandoned.set()
            for row in (row for group in under_way for row in group.rows):
                row.unwanted = True

    def gpu_decoded(self) -> int:
        """How many files the GPUs have decoded."""
        return sum(decoder.decoded for decoder in self._chains.decoders)

    def close(self) -> None:
        # A generator that was left unfinished is closed this late, when threads run no more.
        if sys.is_finalizing():
            return
        self._threads.close()
        if self._processes:
            self._processes.close()
        self._chains.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _to_decoders(
        self,
        group: _Group[Key],
        sources: list[Undecoded],
        earlier: int,
        on_done: Callable[[Decoded | Exception], None],
    ) -> None:
        """A group goes to the GPU if every decoder has one in hand and one waiting already."""
        has_turn = self._gpu.cpu_turns and self._undecoded.acquire(blocking=False)
        if not has_turn:
            group.claimed = self._gpu.claim([*map(_size, sources)])
        if not (has_turn or group.claimed):
            self._undecoded.acquire()
        to_gpu = bool(group.claimed)
        if self._processes and earlier >= self._on_threads and all(map(_is_file, sources)):
            group.free_pixels = self._processes.submit(sources, to_gpu, on_done, group.crcs)
        else:
            decode = partial(self._prepare, to_gpu, group.crcs)
            self._threads.submit(DecodeBatch([*enumerate(sources)], decode, on_done))

    def _is_full(self, under_way: deque[_Group[Key]]) -> bool:
        return len(under_way) >= self._window or self._gpu.is_overfull

    def _prepare(self, to_gpu: bool, crcs: Crcs, numbered: tuple[int, Undecoded]) -> Prepared:
        position, source = numbered
        if isinstance(source, SourceFile) and not source.needs_fetching:
            crcs[position] = zlib.crc32(source := source.read_bytes())
        source = source.read_bytes() if isinstance(source, SharedFile) else source
        return prepare(source, self._preprocessing, self._to_pixels, to_gpu)

    def _to_chains(
        self, group: _Group[Key], decoded: Decoded, route: Route, finish: Callable[[], None]
    ) -> None:
        readable = sum(not isinstance(item, ImageError) for item in decoded)
        # Not a method of the group, whose rows would then wait for the garbage collector.
        reply = partial(_row_finished, countdown(readable), finish)
        group.rows = [
            ImageRow.failed(item) if isinstance(item, ImageError) else route.row(item, reply)
            for item in decoded
        ]
        if rows := [row for row in group.rows if row.result is None]:
            self._chains.submit(rows)
        else:
            finish()

    def _finish(self, claimed: int, done: threading.Event) -> None:
        if not done.is_set():
            self._gpu.release(claimed)
            done.set()


def _size(source: Undecoded) -> int | None:
    if isinstance(source, SharedFile | SourceFile):
        return source.size
    return len(source) if isinstance(source, bytes) else None


def _is_file(source: Undecoded) -> bool:
    return isinstance(source, SharedFile) or is_encoded(source)


def _row_finished(unfinished: Iterator[int], finish: Callable[[], None], row: ImageRow) -> None:
    if isinstance(row.pixels, Jpeg):
        # The row may wait long for those before it, and a file can have megabytes.
        row.pixels = NO_PIXELS
    if not next(unfinished):
        finish()


def _groups(images: Iterable[tuple[Key, Input]]) -> Iterator[tuple[_Group[Key], list[Undecoded]]]:
    group, held = _Group[Key](), 0
    sources: list[Undecoded] = []
    try:
        for key, source in images:
            content = source.content if isinstance(source, SourceFile) else source
            group.keys.append(key)
            group.errors.append(content if isinstance(content, ImageError) else None)
            if not isinstance(content, ImageError):
                assert not isinstance(source, ImageError)
                sources.append(source)
                if isinstance(content, SharedFile):
                    held += content.size
                elif isinstance(content, bytes):
                    held += len(content)
            if len(sources) == GROUP or held >= _GROUP_BYTES or len(group.keys) == _GROUP_INPUTS:
                yield group, sources
                group, sources, held = _Group[Key](), [], 0
    except Exception as error:
        yield group, sources
        group, sources = _Group[Key](), []
        group.fault = error
    if group.keys or group.fault:
        yield group, sources


def _groups_ahead(chain: Chain, preprocessing: Preprocessing) -> int:
    rows = 2 * chain.workspace.max_batch
    if chain.workspace.device.gpu is not None:
        rows = max(rows, min(_ROWS_AHEAD_OF_A_GPU, _MOST_PIXEL_BYTES // prod(preprocessing.shape)))
    return 1 + -(-rows // GROUP)
