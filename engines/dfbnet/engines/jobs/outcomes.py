"""What a job hands to those who label, and what comes back."""

import os

from msgspec import Struct

from dfbnet.engines.images.digests import digest
from dfbnet.engines.images.source_file import SourceFile


class Assignment(Struct, frozen=True):
    # The file's number in the journal.
    number: int
    file: SourceFile
    # For an archive, the members that are done, by `member_key`.
    done: frozenset[int] = frozenset()


class Audit(Struct, array_like=True, gc=False):
    # How many answers it stands for.
    weight: float
    # 1 if the answer changed, or the share of its tags that did.
    loss: float
    lost_a_flag: bool


class Answer(Struct, array_like=True, gc=False):
    exit: int
    fused: bool
    # The likeliest first.
    classes: list[int]
    probabilities: list[float]
    tags: list[int]
    tag_probabilities: list[float]
    audit: Audit | None = None


class Member(Struct, array_like=True, gc=False):
    """Of an archive, as the journal stores it."""

    # Not bytes, which sqlite3 is slow to bind.
    name: bytearray
    location: bytearray
    size: int
    stamp: str


class Outcome(Struct, array_like=True, gc=False):
    """It has an answer, an error or a reason for skipping. With none, an archive has ended."""

    # None for an archive's member, which the journal learns of only now.
    number: int | None
    member: Member | None = None
    answer: Answer | None = None
    error: str | None = None
    skipped: str | None = None
    # The error is the storage's.
    is_outage: bool = False


def member_key(path_in_archive: str, stamp: str) -> int:
    return digest(os.fsencode(f"{path_in_archive}\0{stamp}"))
