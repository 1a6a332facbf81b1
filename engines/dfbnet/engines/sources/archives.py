"""The members of a tar file, such as a WebDataset shard, in one pass."""

import itertools
import os
import tarfile
from collections.abc import Callable, Iterator
from io import BufferedReader
from typing import Any, Self

from msgspec.structs import replace

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError, ImageError, ImageTooLargeError, UnreadableError
from dfbnet.engines.images.source_file import (
    HEAD_BYTES,
    NOT_AN_IMAGE,
    Skipped,
    SourceFile,
    begins_as_archive,
    begins_as_image,
    is_hidden,
    kind_of,
    read_failure,
)
from dfbnet.engines.sources.compression import decompressed

# A few bytes of an archive can claim any size, and a job holds several copies of several members.
MAX_MEMBER_BYTES, MAX_SPARSE_BYTES = 64 << 20, 16 << 20
MAX_HEADER_BYTES, MAX_NAME_LENGTH, MAX_MEMBERS = 1 << 20, 4096, 3_000_000

# After the block that marks the end: a second one, and what fills the record.
_MAX_PADDING = tarfile.RECORDSIZE
_CHUNK = 1 << 20
NESTED = "an archive inside an archive; unpack the outer one"
_DAMAGED = "the archive is damaged, cut short or not a tar file"


class _ZerosError(UnreadableError):
    """Unexpected zeros, which may have begun inside the previous member."""


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end, and silently drops the rest."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from error
        except (ValueError, IndexError, RecursionError) as error:
            raise tarfile.ReadError(str(error)) from error


class _BoundedReader:
    """The file that tarfile reads. It only seeks forward, and gives at most `allowance` bytes."""

    def __init__(self, stream: BufferedReader) -> None:
        self.allowance = MAX_HEADER_BYTES
        self._stream, self._position = stream, 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowance:
            raise _over_limit(f"a header of over {MAX_HEADER_BYTES >> 20} MiB")
        content = self._stream.read(size)
        self.allowance -= len(content)
        self._position += len(content)
        return content

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("a size is negative")
        if position > self._position and self._stream.seekable():
            self._position = self._stream.seek(position)
        while skipped := self._stream.read(min(_CHUNK, position - self._position)):
            self._position += len(skipped)

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True


def members(
    archive: SourceFile, wanted: Callable[[SourceFile], bool] = lambda _: True
) -> Iterator[SourceFile]:
    """Each `wanted` member, with its content. If a name is repeated, the last member wins.

    Raises `UnreadableError` where the archive is damaged. Members with `awaits_checksum` may be
    used only once the iterator has ended without an error.
    """
    try:
        with storage.open_location(archive.location) as stream:
            plain = decompressed(stream)
            yield from _members(
                archive, _BoundedReader(plain), wanted, is_compressed=plain is not stream
            )
    except tarfile.TarError as error:
        raise UnreadableError(_DAMAGED) from error
    except DfbnetError:
        raise
    except Exception as error:  # Each storage library has its own types.
        raise read_failure(archive, error) from error


def _members(
    archive: SourceFile, reader: Any, wanted: Callable[[SourceFile], bool], is_compressed: bool
) -> Iterator[SourceFile]:
    tar = tarfile.TarFile(fileobj=reader, tarinfo=_StrictHeader)
    # Each member is held back until the header after it has been seen.
    last: list[SourceFile] = []
    for count in itertools.count(1):
        try:
            header = _next_header(tar, reader)
        except Exception as error:
            yield from map(_unless_zeroed, last) if isinstance(error, _ZerosError) else last
            raise
        yield from last
        last.clear()
        if header is None:
            return
        if count > MAX_MEMBERS:
            raise _over_limit(f"over {MAX_MEMBERS:,} members")
        path = os.path.normpath(header.name).lstrip("/")
        kind = "other" if is_hidden(path) or header.isdev() else kind_of(path)
        names = f"{archive.name}/{path}", f"{archive.location}/{path}"
        stamp = f"{header.size} {header.mtime}"
        member = SourceFile(*names, kind, header.size, stamp, awaits_checksum=is_compressed)
        # GNU tar stores a file that it is given twice as a link to itself.
        is_repeat = header.islnk() and os.path.normpath(header.linkname).lstrip("/") == path
        if not (header.isdir() or is_repeat) and wanted(member):
            reader.allowance = header.size
            last.append(replace(member, content=_content(tar, header, path)))


def _next_header(tar: tarfile.TarFile, reader: _BoundedReader) -> tarfile.TarInfo | None:
    reader.allowance = MAX_HEADER_BYTES
    if (header := tar.next()) is None:
        _check_end(reader)
    elif len(header.name) > MAX_NAME_LENGTH:
        raise _over_limit(f"a name of over {MAX_NAME_LENGTH:,} characters")
    elif not 0 <= header.size < 2**63:
        raise UnreadableError(_DAMAGED)
    # tarfile would keep every header in memory.
    tar.members.clear()  # type: ignore[attr-defined]
    tar.pax_headers = {}
    return header


def _check_end(reader: _BoundedReader) -> None:
    """Zeros mark the end, so two joined archives look just like one with a zeroed member."""
    rest = reader.read(_MAX_PADDING + 1)
    if any(rest):
        raise _ZerosError(
            "the archive goes on after zeros that mark its end, so it is damaged, or several were "
            "joined; fetch it again, or unpack it with `tar --ignore-zeros -xf`"
        )
    if len(rest) > _MAX_PADDING:
        raise _ZerosError(
            "the archive has more zeros than mark its end, as an unfinished download has; fetch it "
            "again, or repack it, in one go and with tar's default blocking factor"
        )


def _unless_zeroed(member: SourceFile) -> SourceFile:
    if isinstance(member.content, bytes) and member.content.endswith(b"\0"):
        return replace(member, content=UnreadableError("the archive's damage may begin in it"))
    return member


def _over_limit(what: str) -> UnreadableError:
    return UnreadableError(f"the archive has {what}, which is the limit; unpack it")


def _content(tar: tarfile.TarFile, header: tarfile.TarInfo, path: str) -> bytes | ImageError:
    if is_hidden(path):
        return Skipped("hidden")
    if (kind := kind_of(path)) == "other":
        return Skipped(NOT_AN_IMAGE)
    if kind != "unknown" and (header.islnk() or header.issym()):
        return ImageError("it is a link; pack with tar's --dereference and --hard-dereference")
    if kind == "archive":
        return UnreadableError(f"it is {NESTED}")
    if not (header.isfile() and (file := tar.extractfile(header))):
        return Skipped("a link or a device inside an archive")
    head = file.read(HEAD_BYTES) if kind == "unknown" else b""
    if kind == "unknown" and not begins_as_image(head):
        return (
            UnreadableError(f"it is {NESTED}") if begins_as_archive(head) else Skipped(NOT_AN_IMAGE)
        )
    what, limit = "a member", MAX_MEMBER_BYTES
    if header.issparse():
        what, limit = "a sparse member", MAX_SPARSE_BYTES
    if header.size > limit:
        return ImageTooLargeError(
            f"the file has {header.size:,} bytes, and the limit for {what} of an archive is "
            f"{limit >> 20} MiB; unpack it"
        )
    return head + file.read()
