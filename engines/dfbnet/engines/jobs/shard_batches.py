"""A shard's members that are left to do, in batches that cost the main process little."""

import os
from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.shared_files import PAGE_BYTES
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.jobs.outcomes import Assignment, Member, Outcome, member_key
from dfbnet.engines.sources.archives import members

# With one more photo of up to the same size, a batch still fits an ordinary page.
_BATCH_BYTES, _BATCH_MEMBERS = PAGE_BYTES // 2, 1024


class ShardBatch(Struct):
    # For each image: the outcomes of the members before it that need no decoding, and last its own.
    samples: list[list[Outcome]] = []
    # Each image's bytes.
    sizes: list[int] = []
    # The outcomes of the members after the last image.
    rest: list[Outcome] = []


def shard_batches(shard: Assignment) -> Iterator[tuple[ShardBatch, list[bytes]]]:
    """Each with its images. Where the shard fails, it raises after the members before that."""
    batch, images, held, count = ShardBatch(), list[bytes](), 0, 0
    try:
        for member in members(shard.file, partial(_is_left, shard)):
            batch.rest.append(outcome := _outcome_of(member))
            if isinstance(member.content, bytes):
                batch.samples.append(batch.rest)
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


def _outcome_of(member: SourceFile) -> Outcome:
    name, location = (bytearray(os.fsencode(path)) for path in (member.name, member.location))
    return Outcome(None, Member(name, location, member.size or 0, member.stamp))


def _is_left(shard: Assignment, member: SourceFile) -> bool:
    if not shard.done and shard.wanted is None:
        return True
    key = member_key(member.name.removeprefix(f"{shard.file.name}/"), member.stamp)
    return key not in shard.done if shard.wanted is None else key in shard.wanted
