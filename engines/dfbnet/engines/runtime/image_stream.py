"""Any number of images, in bounded memory: decoders run ahead, and keep the chains' queues full."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from math import inf, prod
from pathlib import Path
from typing import Generic, Self, TypeAlias, TypeVar

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import BackendError, ImageError, ShortageError
from dfbnet.engines.images.decoder_pool import Decoded, DecoderPool
from dfbnet.engines.images.decoder_processes import (
    GROUP,
    HAS_SHARED_MEMORY,
    DecoderProcesses,
    Undecoded,
    size_of,
)
from dfbnet.engines.images.file_facts import FileFacts
from dfbnet.engines.images.gpu_share import GpuShare
from dfbnet.engines.images.jpeg import DecodeOn, Jpeg, Prepared, prepare
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.images.shared_files import SharedFile
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.chain_pool import ChainPool
from dfbnet.engines.runtime.row import (
    NO_PIXELS,
    ImageRow,
    Route,
    Routing,
    cancel_rows,
    when_finished,
)

# The caller's name for an image, which comes back with its row.
Key = TypeVar("Key")
# An error keeps the place of an image that is already known to be of no use.
Input: TypeAlias = Undecoded | ImageError

# Rows behind one that waits for a deep batch to fill, before that batch is run as it is.
_ROWS_AHEAD_OF_A_GPU, _MOST_PIXEL_BYTES = 2048, 512 << 20
# A group ends early at this many bytes of files in memory, or this many inputs with the errors.
_GROUP_BYTES, _GROUP_INPUTS = 16 << 20, 1024
# Processes take half a second to start, which fewer images would not repay.
_ON_THREADS = 1024


class _ImageGroup(Generic[Key]):
    """Images that go to the decoders together, and come back together."""

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self.rows: list[ImageRow] = []
        # What there is to decode, and each one's place in `keys` and `rows`.
        self.sources: list[Undecoded] = []
        self.places: list[int] = []
        self.bytes_held = 0
        self.facts = FileFacts()
        self.decoding: Future[Decoded] | None = None
        self.finished = Future[list[ImageRow]]()
        # What the input iterator raised after these images.
        self.input_error: Exception | None = None

    def add(self, key: Key, source: Input) -> None:
        content = source.content if isinstance(source, SourceFile) else source
        if isinstance(content, ImageError):
            self.rows.append(ImageRow.failed(content))
        else:
            assert not isinstance(source, ImageError)
            self.places.append(len(self.rows))
            self.rows.append(ImageRow(NO_PIXELS, ()))
            self.sources.append(source)
            if isinstance(content, SharedFile):
                self.bytes_held += content.size
            elif isinstance(content, bytes):
                self.bytes_held += len(content)
        self.keys.append(key)

    def results(self, note_crc: Callable[[Key, int], None]) -> Iterator[list[tuple[Key, ImageRow]]]:
        """Waits for the rows and yields them, once. Their pixels last as long as the group."""
        for row in self.finished.result():
            if isinstance(row.result, BackendError | ShortageError):
                raise row.result.bare()
        for position, crc in self.facts.crcs.items():
            note_crc(self.keys[self.places[position]], crc)
        for position in self.facts.with_later_frames:
            self.rows[self.places[position]].has_later_frames = True
        yield [*zip(self.keys, self.rows, strict=True)]
        if self.input_error:
            raise self.input_error

    def cancel(self) -> None:
        cancel_rows(self.rows)
        if self.decoding:
            self.decoding.cancel()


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
        # Alone, each decoder has one group in hand and one waiting. Beside a GPU, a quarter of them
        # are left to feed it, and no group waits: that would hold up all the GPU's behind it.
        self._most_alone = 2 * decoders
        self._most_beside_gpu = 0 if decode_on == "gpu" else max(2, 3 * decoders // 4)
        self._groups_on_cpu = 0
        # Notified when the CPU's decoders or the GPU's can take another group.
        self._has_room = threading.Condition()
        self._chains = ChainPool(chains, inf, None if decode_on == "cpu" else self._to_pixels)
        self._window = 2 * decoders + sum(_groups_ahead(chain, preprocessing) for chain in chains)

    def run(
        self,
        images: Iterable[tuple[Key, Input]],
        routing: Routing,
        note_crc: Callable[[Key, int], None] = lambda *_: None,
    ) -> Iterator[list[tuple[Key, ImageRow]]]:
        """Finished rows, in order, a group at a time. An unreadable image's row holds the error.

        A group's pixels are valid until the next group is asked for. If `images` raises, the
        earlier images are finished first. `note_crc` gets a local file's CRC before its row comes.
        """
        under_way, started = deque[_ImageGroup[Key]](), 0
        try:
            for group in _groups(images):
                when_finished(group.rows, group.finished.set_result)
                under_way.append(group)
                if count := len(group.sources):
                    self._start(group, routing, may_use_processes=started >= self._on_threads)
                    started += count
                while under_way and (self._is_full(under_way) or under_way[0].finished.done()):
                    yield from under_way[0].results(note_crc)
                    under_way.popleft()
            while under_way:
                yield from under_way[0].results(note_crc)
                under_way.popleft()
        finally:
            for group in under_way:
                group.cancel()

    def gpu_decoded(self) -> int:
        """How many files the GPUs have decoded."""
        return sum(decoder.decoded for decoder in self._chains.decoders)

    def close(self) -> None:
        # An unfinished generator is closed at exit, when threads no longer run.
        if sys.is_finalizing():
            return
        self._threads.shutdown()
        if self._processes:
            self._processes.close()
        self._chains.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, group: _ImageGroup[Key], routing: Routing, may_use_processes: bool) -> None:
        # The group may wait long for its turn to be yielded, and must not keep the files.
        sources, group.sources = group.sources, []
        claimed = self._await_room(sources)
        if self._processes and may_use_processes and all(map(_is_file, sources)):
            group.decoding = self._processes.decode(sources, claimed > 0, group.facts)
        else:
            prepare_one = partial(self._prepare, claimed > 0, group.facts)
            group.decoding = self._threads.decode(prepare_one, [*enumerate(sources)])
        if claimed:
            group.finished.add_done_callback(partial(self._release_gpu, claimed))
        else:
            group.decoding.add_done_callback(self._release_cpu)
        rows = [group.rows[place] for place in group.places]
        group.decoding.add_done_callback(partial(self._to_chains, group.finished, rows, routing))

    def _await_room(self, sources: Sequence[Undecoded]) -> int:
        """Returns the bytes that it claimed of the GPU's decoder, or 0 for a place on the CPU's.

        It waits for whichever is free first, since the GPU does many groups while a core does one.
        """
        sizes = [*map(size_of, sources)]
        most = self._most_beside_gpu if self._gpu.wants(sizes) else self._most_alone
        with self._has_room:
            while self._groups_on_cpu >= most:
                if claimed := self._gpu.claim(sizes):
                    return claimed
                self._has_room.wait()
            self._groups_on_cpu += 1
        return 0

    def _release_cpu(self, _: object) -> None:
        with self._has_room:
            self._groups_on_cpu -= 1
            self._has_room.notify_all()

    def _is_full(self, under_way: deque[_ImageGroup[Key]]) -> bool:
        return len(under_way) >= self._window or self._gpu.is_overfull

    def _prepare(self, to_gpu: bool, facts: FileFacts, numbered: tuple[int, Undecoded]) -> Prepared:
        position, source = numbered
        return facts.prepare(
            position,
            source.read_bytes() if isinstance(source, SharedFile) else source,
            lambda content: prepare(content, self._preprocessing, self._to_pixels, to_gpu),
        )

    def _to_chains(
        self,
        finished: Future[list[ImageRow]],
        rows: list[ImageRow],
        routing: Routing,
        decoding: Future[Decoded],
    ) -> None:
        try:
            images = decoding.result()
            route = routing() if callable(routing) else Route(routing)
        except Exception as error:
            finished.set_exception(error)
            return
        for row, image in zip(rows, images, strict=True):
            if isinstance(image, ImageError):
                row.finish(image)
            else:
                row.pixels = image
                row.thresholds, row.on_answer, row.cpu_only = route
        # The future lives as long as its group, and must not keep the GPU's files.
        images.clear()
        self._chains.submit([row for row in rows if row.result is None])

    def _release_gpu(self, claimed: int, finished: Future[list[ImageRow]]) -> None:
        with self._has_room:
            self._gpu.release(claimed)
            self._has_room.notify_all()
        if not finished.exception():
            # The rows may wait long for earlier groups, and a file can have megabytes.
            for row in finished.result():
                if isinstance(row.pixels, Jpeg):
                    row.pixels = NO_PIXELS


def _is_file(source: Undecoded) -> bool:
    """A file or a file's bytes, which is cheap to send to another process."""
    return isinstance(source, SharedFile | SourceFile | Path | str | bytes)


def _groups(images: Iterable[tuple[Key, Input]]) -> Iterator[_ImageGroup[Key]]:
    group = _ImageGroup[Key]()
    try:
        for key, source in images:
            group.add(key, source)
            if (
                len(group.sources) == GROUP
                or group.bytes_held >= _GROUP_BYTES
                or len(group.keys) == _GROUP_INPUTS
            ):
                yield group
                group = _ImageGroup()
    except Exception as error:
        group.input_error = error
    if group.keys or group.input_error:
        yield group


def _groups_ahead(chain: Chain, preprocessing: Preprocessing) -> int:
    rows = 2 * chain.workspace.max_batch
    if chain.workspace.device.gpu is not None:
        rows = max(rows, min(_ROWS_AHEAD_OF_A_GPU, _MOST_PIXEL_BYTES // prod(preprocessing.shape)))
    return 1 + -(-rows // GROUP)
