"""The members of a zip file."""

import lzma
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import BufferedReader

from msgspec.structs import replace

from dfbnet.engines.errors import ImageError, UnreadableError
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.sources.archive_members import Wanted, check_count, content_of, member_at

ZIP_SUFFIXES, ZIP_SIGNATURES = (".zip", ".cbz"), (b"PK\3\4", b"PK\5\6")

_IS_ENCRYPTED, _IS_UTF8 = 0x1, 0x800
# zipfile decompresses all the bzip2 or LZMA that it reads, and 32 bytes can become 45 MB.
_UNBOUNDED, _SMALL_READ = (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA), 32


def zip_members(
    archive: SourceFile, stream: BufferedReader, wanted: Wanted
) -> Iterator[SourceFile]:
    """Each member has its own checksum, so a damaged one fails alone."""
    if not stream.seekable():
        raise UnreadableError("a zip file needs a server that answers range requests; download it")
    try:
        opened = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise UnreadableError(
            f"the archive is damaged, cut short, split into parts or not a zip file ({error})"
        ) from error
    check_count(len(entries := opened.infolist()))
    for entry in entries:
        if (path := _path(entry)).endswith("/"):
            continue
        member = member_at(archive, path, entry.file_size, entry.CRC)
        if wanted(member):
            yield replace(member, content=member.content or _content(opened, entry, member))


def _path(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without the flag for it, and PowerShell writes backslashes."""
    path = entry.filename
    if not entry.flag_bits & _IS_UTF8:
        with suppress(UnicodeError):
            path = path.encode("cp437").decode()
    return path.replace("\\", "/")


def _content(
    opened: zipfile.ZipFile, entry: zipfile.ZipInfo, member: SourceFile
) -> bytes | ImageError:
    if stat.S_ISLNK(entry.external_attr >> 16):
        if member.kind == "unknown":
            return Skipped("a link inside an archive")
        return ImageError("it is a link; pack without zip's --symlinks")
    if entry.flag_bits & _IS_ENCRYPTED:
        return UnreadableError("it is encrypted; unpack the archive with its password")
    try:
        with opened.open(entry) as file:
            assert isinstance(file, zipfile.ZipExtFile)
            is_unbounded = entry.compress_type in _UNBOUNDED
            return content_of(member, partial(_read_slowly, file) if is_unbounded else file.read)
    except NotImplementedError:
        method = zipfile.compressor_names.get(entry.compress_type, entry.compress_type)  # type: ignore[attr-defined]
        return UnreadableError(f"its compression ({method}) is not read; unpack the archive")
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeError) as error:
        return UnreadableError(f"it is damaged in the archive ({str(error) or 'cut short'})")


def _read_slowly(file: zipfile.ZipExtFile, size: int) -> bytes:
    file.MIN_READ_SIZE, content = _SMALL_READ, bytearray()
    try:
        while len(content) < size and (piece := file.read1(min(_SMALL_READ, size - len(content)))):
            content += piece
    except OSError as error:
        # bz2's error has the type of a failure of storage.
        raise zipfile.BadZipFile(error) if str(error) == "Invalid data stream" else error from None
    return bytes(content)
