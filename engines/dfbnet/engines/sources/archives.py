"""The members of an archive, in one pass: a tar file, a zip file, or Parquet with images inside."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from io import BufferedReader
from pathlib import Path

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError, UnreadableError
from dfbnet.engines.images.source_file import Skipped, SourceFile, is_parquet, read_failure
from dfbnet.engines.sources.archive_members import Wanted
from dfbnet.engines.sources.parquet_files import NO_IMAGES_INSIDE, ParquetTable
from dfbnet.engines.sources.tar_files import tar_members
from dfbnet.engines.sources.webdataset import KEY, as_samples
from dfbnet.engines.sources.zip_files import ZIP_SIGNATURES, ZIP_SUFFIXES, zip_members

_UNREAD = {b"7z\xbc\xaf\x27\x1c": "7-Zip", b"Rar!\x1a\x07": "RAR"}


def members(
    archive: SourceFile, wanted: Wanted = lambda _: True, column: str | None = None
) -> Iterator[SourceFile]:
    """Each `wanted` member, with its content. If a name is repeated, the last member wins.

    Raises `UnreadableError` where the archive is damaged, and `Skipped` for a table with no images
    inside. Members with `awaits_checksum` may be used only once the iterator has ended without an
    error.
    """
    try:
        with storage.open_location(archive.location) as stream:
            yield from _members(archive, stream, wanted, column)
    except DfbnetError:
        raise
    except Exception as error:  # Each storage library has its own types.
        raise read_failure(archive, error) from error


def extra_names(archive: SourceFile) -> list[str]:
    """The columns that its members have in `extra`. Empty if it cannot be read."""
    if not is_parquet(archive.name):
        return [] if _is_zip(archive) else [KEY]
    try:
        with storage.as_os_errors(), storage.open_location(archive.location) as stream:
            return ParquetTable(archive, stream).extra_names
    except (OSError, UnreadableError):
        return []


def _members(
    archive: SourceFile, stream: BufferedReader, wanted: Wanted, column: str | None
) -> Iterator[SourceFile]:
    if is_parquet(archive.name):
        if _describes_a_shard(archive):
            raise Skipped(NO_IMAGES_INSIDE)
        return ParquetTable(archive, stream).members(wanted, column)
    head = stream.peek()
    if _is_zip(archive) or head.startswith(ZIP_SIGNATURES):
        return zip_members(archive, stream, wanted)
    for signature, name in _UNREAD.items():
        if head.startswith(signature):
            raise UnreadableError(f"{name} archives are not read; unpack it")
    return as_samples(archive, tar_members(archive, stream, wanted))


def _describes_a_shard(table: SourceFile) -> bool:
    """img2dataset writes one beside each shard, and such a folder should need no extra."""
    if find_spec("pyarrow"):
        return False
    shard = table.location.removesuffix(".parquet") + ".tar"
    with suppress(OSError):
        return bool(storage.details_of(shard) if storage.is_url(shard) else Path(shard).stat())
    return False


def _is_zip(archive: SourceFile) -> bool:
    return storage.without_query(archive.name).lower().endswith(ZIP_SUFFIXES)
