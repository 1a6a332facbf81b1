"""A job's files as the stream's inputs. Shards are read in processes, several at a time.

A reader sends a batch's names, is told a page, writes the images there, and reads the next batch.
So its next message also says that the page is written. Readers move only when the stream asks for
more inputs, which bounds the pages in use.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, repeat
from multiprocessing.connection import Connection, wait
from typing import TypeAlias

import msgspec

from dfbnet.engines.child_process import LINK_ERRORS, ChildProcess
from dfbnet.engines.errors import DfbnetError, ImageError, shortage
from dfbnet.engines.images.child_pool import ChildPool
from dfbnet.engines.images.shared_files import Page, PagePool, SharedFile, write_page
from dfbnet.engines.jobs.outcomes import Assignment, Outcome
from dfbnet.engines.jobs.shard_batches import ShardBatch, shard_batches
from dfbnet.engines.runtime.image_stream import Input

# The last outcome is the input's own. The earlier ones are complete, and only keep their order.
InputRecord: TypeAlias = tuple[list[Outcome], Input]
# An encoded batch; or the shard's end, with the error if there is one.
_Reply: TypeAlias = bytes | DfbnetError | None

# It is several times as fast as pickle.
_decode_batch = msgspec.msgpack.Decoder(ShardBatch).decode


class NothingToDecode(ImageError):
    """Takes complete outcomes through the stream, so that a shard ends only after its members."""


class _OpenShard:
    def __init__(self, shard: Assignment, reader: ChildProcess, pages: PagePool) -> None:
        self.reader, self.has_ended = reader, False
        self._shard, self._pages = shard, pages
        self._being_written: tuple[ShardBatch, Page] | None = None
        self._send(shard)

    def receive(self) -> list[InputRecord]:
        try:
            reply: _Reply = self.reader.link.recv()
        except LINK_ERRORS:
            self.has_ended = True
            death = ImageError(f"the reader died on it, with status {self.reader.stop()}")
            return [_end_of(self._shard, death)]
        records = []
        if self._being_written:
            batch, page = self._being_written
            starts = accumulate(batch.sizes, initial=0)
            records += _records_of(batch, map(SharedFile, repeat(page), starts, batch.sizes))
        if isinstance(reply, bytes):
            batch = _decode_batch(reply)
            self._being_written = batch, (page := self._pages.take(sum(batch.sizes)))
            self._send(page.offset)
            return records
        if reply is not None and not isinstance(reply, ImageError):
            raise reply
        self.has_ended = True
        return [*records, _end_of(self._shard, reply)]

    def _send(self, message: Assignment | int) -> None:
        # If the reader has died, `receive` finds that out.
        with suppress(*LINK_ERRORS):
            self.reader.link.send(message)


class ShardReaders:
    """Without `pages`, shards are read by the caller, one after another."""

    def __init__(
        self, pages: PagePool | None, shards_at_once: int, column: str | None = None
    ) -> None:
        self._pages, self._shards_at_once, self._column = pages, shards_at_once, column
        self._readers = ChildPool(
            _serve, *([pages.descriptor] if pages else []), arguments=(column,)
        )

    def records(self, assignments: Iterable[Assignment]) -> Generator[InputRecord]:
        """Each shard's records are in order. Several threads may call it at once."""
        shards: list[_OpenShard] = []
        try:
            for item in assignments:
                if item.file.kind != "archive":
                    yield [Outcome(item.number)], item.file
                elif self._pages is None:
                    yield from _read_here(item, self._column)
                else:
                    shards.append(_OpenShard(item, self._readers.take()[0], self._pages))
                    while len(shards) == self._shards_at_once:
                        yield from self._receive(shards)
            while shards:
                yield from self._receive(shards)
        finally:
            # Before their pages are dropped, to which they may still be writing.
            for shard in shards:
                shard.reader.kill()
                shard.reader.stop()
                self._readers.release(shard.reader)

    def close(self) -> None:
        self._readers.close()

    def _receive(self, shards: list[_OpenShard]) -> Iterator[InputRecord]:
        """Records from each shard that has a message. Shards that end are taken off the list."""
        ready = wait([shard.reader.link for shard in shards])
        for shard in [shard for shard in shards if shard.reader.link in ready]:
            records = shard.receive()
            if shard.has_ended:
                shards.remove(shard)
                self._readers.release(shard.reader)
            yield from records


def _read_here(shard: Assignment, column: str | None) -> Iterator[InputRecord]:
    failure = None
    try:
        for batch, images in shard_batches(shard, column):
            yield from _records_of(batch, images)
    except ImageError as error:
        failure = error.bare()
    yield _end_of(shard, failure)


def _records_of(batch: ShardBatch, images: Iterable[Input]) -> list[InputRecord]:
    records = list(zip(batch.records, images, strict=True))
    return [*records, (batch.rest, NothingToDecode())] if batch.rest else records


def _end_of(shard: Assignment, failure: ImageError | None) -> InputRecord:
    return [Outcome(shard.number)], failure or NothingToDecode()


def _serve(link: Connection, column: str | None, memory_descriptor: int) -> None:
    while True:
        shard, end = link.recv(), None
        try:
            for batch, images in shard_batches(shard, column):
                link.send(msgspec.msgpack.encode(batch))
                write_page(memory_descriptor, link.recv(), images)
        except DfbnetError as error:
            end = error.bare()
        except (OSError, MemoryError) as error:
            end = shortage(error) or DfbnetError(f"a shard's reader failed: {error}")
        link.send(end)
