"""A shard's members that are left to do, in batches that cost the main process little."""

import os
import zlib
from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.shared_files import PAGE_BYTES
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.jobs.outcomes import Assignment, Member, Outcome, member_key
from dfbnet.engines.sources.archives import members

# With one more image of up to the same size, a batch still fits an ordinary page.
_BATCH_BYTES, _BATCH_MEMBERS = PAGE_BYTES // 2, 1024


class ShardBatch(Struct):
    # For each image: the outcomes of the members before it that need no decoding, and last its own.
    records: list[list[Outcome]] = []
    # Each image's size, in bytes.
    sizes: list[int] = []
    # The outcomes of the members after the last image.
    rest: list[Outcome] = []


def shard_batches(
    shard: Assignment, column: str | None
) -> Iterator[tuple[ShardBatch, list[bytes]]]:
    """Each batch with its images. A damaged shard raises after yielding its earlier members."""
    batch, images, held, count = ShardBatch(), list[bytes](), 0, 0
    is_unchanged = partial(_is_unchanged, shard, set())
    try:
        for member in members(shard.file, partial(_is_wanted, shard), column):
            batch.rest.append(outcome := Outcome(None, stored := _as_stored(member)))
            if shard.done and is_unchanged(member, stored.stamp):
                outcome.is_unchanged = True
            elif isinstance(member.content, bytes):
                batch.records.append(batch.rest)
                batch.sizes.append(len(member.content))
                images.append(member.content)
                batch.rest, held = [], held + len(member.content)
            elif isinstance(member.content, Skipped):
                outcome.skipped = str(member.content)
            else:
                outcome.error = str(member.content)
            if (count := count + 1) == _BATCH_MEMBERS or held >= _BATCH_BYTES:
                yield batch, images
                batch, images, held, count = ShardBatch(), [], 0, 0
    except ImageError:
        yield batch, images
        raise
    yield batch, images


def _as_stored(member: SourceFile) -> Member:
    name, location = (bytearray(os.fsencode(path)) for path in (member.name, member.location))
    # Many tools give every member the same time, and every bitmap of one shape has the same size.
    crc = zlib.crc32(member.content) if isinstance(member.content, bytes) else "-"
    stamp, extra = f"{member.stamp} {crc}", bytearray(member.extra) if member.extra else None
    return Member(name, location, member.size or 0, stamp, member.awaits_checksum, extra)


def _is_wanted(shard: Assignment, member: SourceFile) -> bool:
    return shard.wanted is None or _key(shard, member, member.stamp) in shard.wanted


def _is_unchanged(shard: Assignment, replaced: set[int], member: SourceFile, stamp: str) -> bool:
    """`replaced` gathers the names whose rows this reading replaces, as a name may come again."""
    name = hash(member.name)
    # Release 5f0f3d1 knew a member by its header alone.
    keys = (_key(shard, member, known) for known in (stamp, member.stamp))
    if name in replaced or shard.done.isdisjoint(keys):
        replaced.add(name)
    return name not in replaced


def _key(shard: Assignment, member: SourceFile, stamp: str) -> int:
    return member_key(member.name.removeprefix(f"{shard.file.name}/"), stamp)
