"""What a job hands to its labeller, and what comes back."""

import os

import numpy as np
from msgspec import Struct

from dfbnet.engines.images.digests import digest
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.runtime.task import Scores


class Assignment(Struct, frozen=True):
    # The file's number in the journal.
    number: int
    file: SourceFile
    # For an archive, the members that are done, by `member_key`.
    done: frozenset[int] = frozenset()
    # In a revisit: the only members to read, by the keys of their `header_stamp`.
    wanted: frozenset[int] | None = None


class Extent(Struct, frozen=True):
    """What a run has found to do so far."""

    files: int = 0
    archive_bytes: int = 0
    # The members of those archives that earlier runs finished.
    members_done: int = 0


class StoredAudit(Struct, array_like=True, gc=False):
    # How many answers it stands for, where all had the same chance.
    weight: float
    # 1 if the answer changed, or the share of its tags that did.
    loss: float
    lost_a_flag: bool
    # The exit whose answer the full model's replaced, from 1. 0 if the row kept its answer.
    replaced: int = 0
    # By their numbers: flags that only the full model raised, and that only the answer did.
    lost_flags: list[int] = []
    false_flags: list[int] = []
    # The image ran through the chain a second time; and its file was read again for that.
    ran_twice: bool = False
    is_revisit: bool = False
    # False if the exit did not repeat its answer, so the change may be the file's.
    is_same_file: bool = True


class StoredAnswer(Struct, array_like=True, gc=False):
    exit: int
    fused: bool
    # The likeliest first.
    classes: list[int]
    probabilities: list[float]
    tags: list[int]
    tag_probabilities: list[float]
    audit: StoredAudit | None = None
    # The first answer's `doubt_at`. Release 5f0f3d1 stored neither this nor the later fields.
    doubt: int | None = None
    # The job's stake when it was labelled, and its chance of an audit then. 0 outside the bound.
    stake: float = 0
    chance: float = 0
    # The CRC of a loose local file, to recognise it once its timestamps have changed.
    crc: int | None = None
    # A filter's row of outputs in float32, if the full model gave it.
    outputs: bytes | None = None
    ran_twice: bool = False
    has_later_frames: bool = False

    def raw_outputs(self) -> Scores | None:
        return None if self.outputs is None else np.frombuffer(self.outputs, np.float32)


class Member(Struct, array_like=True, gc=False):
    """An archive's member, as the journal stores it."""

    # Not bytes, which sqlite3 is slow to bind.
    name: bytearray
    location: bytearray
    size: int
    # Its header's size and time, and then its content's CRC, which release 5f0f3d1 did not store.
    stamp: str
    awaits_checksum: bool = False
    extra: bytearray | None = None


class Outcome(Struct, array_like=True, gc=False):
    """A file's answer, error or reason for skipping. With none of them, an archive has ended."""

    # None for an archive's member, which the journal learns of only now.
    number: int | None
    member: Member | None = None
    answer: StoredAnswer | None = None
    error: str | None = None
    skipped: str | None = None
    # Remote storage failed, through no fault of the file.
    is_outage: bool = False
    # In a revisit: each exit's top class and its probability, and last those of fusion.
    tops: list[tuple[int, float]] | None = None
    # The member is what an earlier run found, so its row stands.
    is_unchanged: bool = False
    # The archive does not decompress.
    is_corrupt: bool = False


def header_stamp(stamp: str) -> str:
    return " ".join(stamp.split()[:2])


def member_key(path_in_archive: str, stamp: str) -> int:
    return digest(os.fsencode(f"{path_in_archive}\0{stamp}"))
