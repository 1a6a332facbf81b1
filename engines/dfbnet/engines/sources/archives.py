"""The members of a tar file, such as a WebDataset shard, in one pass."""

import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from gzip import BadGzipFile
from io import BufferedReader
from lzma import LZMAError
from typing import Any, Self

from msgspec.structs import replace

from dfbnet.engines import storage
from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.source_file import (
    HEAD_BYTES,
    NOT_AN_IMAGE,
    Skipped,
    SourceFile,
    begins_as_image,
    check_size,
    is_hidden,
    kind_of,
    read_failure,
)


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end, and says nothing of the rest."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from error


def members(
    archive: SourceFile, wanted: Callable[[SourceFile], bool] = lambda _: True
) -> Iterator[SourceFile]:
    """Each that is `wanted`, with its content. It raises `ImageError` where the archive fails."""
    try:
        with storage.open_location(archive.location) as stream, _opened(stream) as tar:
            while header := tar.next():
                # It would keep them all.
                tar.members.clear()  # type: ignore[attr-defined]
                path = os.path.normpath(header.name).lstrip("/")
                kind = "other" if is_hidden(path) or not header.isfile() else kind_of(path)
                names = f"{archive.name}/{path}", f"{archive.location}/{path}"
                member = SourceFile(*names, kind, header.size, f"{header.size} {header.mtime}")
                if not header.isdir() and wanted(member):
                    yield replace(member, content=_content(tar, header, path))
    except (tarfile.TarError, EOFError, BadGzipFile, LZMAError, zlib.error) as error:
        raise ImageError("the archive is damaged, cut short or no tar file") from error
    except Exception as error:  # Each storage library has its own types.
        raise read_failure(archive, error) from error


def _opened(stream: BufferedReader) -> tarfile.TarFile:
    # Now, since tarfile would take a failed read for another kind of compression.
    stream.peek()
    return tarfile.open(fileobj=stream, tarinfo=_StrictHeader)


def _content(tar: tarfile.TarFile, header: tarfile.TarInfo, path: str) -> bytes | ImageError:
    if is_hidden(path):
        return Skipped("hidden")
    if (kind := kind_of(path)) in ("other", "archive"):
        return Skipped(NOT_AN_IMAGE if kind == "other" else "an archive inside an archive")
    if not (header.isfile() and (file := tar.extractfile(header))):
        return Skipped("a link or a device inside an archive")
    head = file.read(HEAD_BYTES) if kind == "unknown" else b""
    if kind == "unknown" and not begins_as_image(head):
        return Skipped(NOT_AN_IMAGE)
    try:
        check_size(header.size)
    except ImageError as error:
        return error.bare()
    return head + file.read()
