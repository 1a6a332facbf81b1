"""The members of a tar file, in one pass."""

import itertools
import tarfile
from collections.abc import Iterator
from io import BufferedReader
from typing import Any, Self

from msgspec.structs import replace

from dfbnet.engines.errors import ImageError, UnreadableError
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.sources.archive_members import (
    Wanted,
    check_count,
    content_of,
    member_at,
    normalised,
    over_limit,
)
from dfbnet.engines.sources.compression import decompressed

MAX_HEADER_BYTES = 1 << 20

# After the block that marks the end: a second one, and what fills the record.
_MAX_PADDING = tarfile.RECORDSIZE
_CHUNK = 1 << 20
_MAX_LABEL_BYTES = 256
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
            raise over_limit(f"a header of over {MAX_HEADER_BYTES >> 20} MiB")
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


def tar_members(
    archive: SourceFile, stream: BufferedReader, wanted: Wanted
) -> Iterator[SourceFile]:
    """Every member. One that is not `wanted` has no content."""
    try:
        plain = decompressed(stream)
        yield from _members(
            archive, _BoundedReader(plain), wanted, is_compressed=plain is not stream
        )
    except tarfile.TarError as error:
        raise UnreadableError(_DAMAGED) from error


def _members(
    archive: SourceFile, reader: Any, wanted: Wanted, is_compressed: bool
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
        check_count(count)
        member = member_at(archive, header.name, header.size, header.mtime)
        # GNU tar stores a file that it is given twice as a link to itself.
        is_repeat = header.islnk() and normalised(header.linkname) == normalised(header.name)
        if not (header.isdir() or is_repeat):
            reader.allowance = header.size
            content = (member.content or _content(tar, header, member)) if wanted(member) else None
            label = _label(tar, header) if header.name.endswith(".cls") else None
            last.append(
                replace(member, content=content, label=label, awaits_checksum=is_compressed)
            )


def _next_header(tar: tarfile.TarFile, reader: _BoundedReader) -> tarfile.TarInfo | None:
    reader.allowance = MAX_HEADER_BYTES
    if (header := tar.next()) is None:
        _check_end(reader)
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


def _content(
    tar: tarfile.TarFile, header: tarfile.TarInfo, member: SourceFile
) -> bytes | ImageError:
    if member.kind != "unknown" and (header.islnk() or header.issym()):
        return ImageError("it is a link; pack with tar's --dereference and --hard-dereference")
    if not (header.isfile() and (file := tar.extractfile(header))):
        return Skipped("a link or a device inside an archive")
    return content_of(member, file.read, header.issparse())


def _label(tar: tarfile.TarFile, header: tarfile.TarInfo) -> str | None:
    """WebDataset keeps a sample's class in a member of its own."""
    is_short = header.isfile() and header.size <= _MAX_LABEL_BYTES
    content = file.read() if is_short and (file := tar.extractfile(header)) else b""
    return content.decode(errors="replace").strip() if b"\0" not in content else None
