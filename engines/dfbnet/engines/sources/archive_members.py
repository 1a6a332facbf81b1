"""What tar and zip files share: their members' names, their limits, and which ones are read."""

import os
from collections.abc import Callable
from typing import TypeAlias

from dfbnet.engines.errors import ImageError, ImageTooLargeError, UnreadableError
from dfbnet.engines.images.formats import HEAD_BYTES, begins_as_image
from dfbnet.engines.images.lookalikes import reason_to_skip
from dfbnet.engines.images.source_file import (
    NOT_AN_IMAGE,
    Skipped,
    SourceFile,
    begins_as_archive,
    is_parquet,
    kind_of,
)

# Sees a member before its content is read.
Wanted: TypeAlias = Callable[[SourceFile], bool]

# A few bytes of an archive can claim any size, and a job holds several copies of several members.
MAX_MEMBER_BYTES, MAX_SPARSE_BYTES = 64 << 20, 16 << 20
MAX_NAME_LENGTH, MAX_MEMBERS = 4096, 3_000_000
NESTED = "an archive inside an archive; unpack the outer one"


def member_at(archive: SourceFile, path: str, size: int, time: object) -> SourceFile:
    """Without its content, unless its name rules it out."""
    if len(path) > MAX_NAME_LENGTH:
        raise over_limit(f"a name of over {MAX_NAME_LENGTH:,} characters")
    path = normalised(path)
    names, kind = (f"{archive.name}/{path}", f"{archive.location}/{path}"), kind_of(path)
    reason = reason_to_skip(path) or (NOT_AN_IMAGE if kind == "other" else None)
    if not reason and kind == "archive" and is_parquet(path):
        reason = "a table inside an archive"
    if reason:
        return SourceFile(*names, "other", size, f"{size} {time}", Skipped(reason))
    return SourceFile(*names, kind, size, f"{size} {time}")


def normalised(path: str) -> str:
    return os.path.normpath(path).lstrip("/")


def content_of(
    member: SourceFile, read: Callable[[int], bytes], is_sparse: bool = False
) -> bytes | ImageError:
    """`read` gives the next so many of the member's bytes."""
    if member.kind == "archive":
        return UnreadableError(f"it is {NESTED}")
    head = read(HEAD_BYTES) if member.kind == "unknown" else b""
    if member.kind == "unknown" and not begins_as_image(head):
        return (
            UnreadableError(f"it is {NESTED}") if begins_as_archive(head) else Skipped(NOT_AN_IMAGE)
        )
    what, limit = "a member", MAX_MEMBER_BYTES
    if is_sparse:
        what, limit = "a sparse member", MAX_SPARSE_BYTES
    if (size := member.size or 0) > limit:
        return ImageTooLargeError(
            f"the file has {size:,} bytes, and the limit for {what} of an archive is "
            f"{limit >> 20} MiB; unpack it"
        )
    return head + read(size - len(head))


def check_count(members: int) -> None:
    if members > MAX_MEMBERS:
        raise over_limit(f"over {MAX_MEMBERS:,} members")


def over_limit(what: str) -> UnreadableError:
    return UnreadableError(f"the archive has {what}, which is the limit; unpack it")
