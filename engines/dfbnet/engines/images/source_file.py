"""A file in a source (local, remote or in an archive), and whether it is an image."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self, TypeAlias

from msgspec import Struct

from dfbnet.engines import storage
from dfbnet.engines.errors import (
    DfbnetError,
    ImageError,
    ImageTooLargeError,
    UnreadableError,
    shortage,
)
from dfbnet.engines.images.formats import HEAD_BYTES, SUFFIXES, begins_as_image

# An "unknown" file is identified by its first bytes. A "folder" is one that could not be listed.
Kind: TypeAlias = Literal["image", "archive", "unknown", "other", "folder"]

MAX_FILE_BYTES = 2**30
NOT_AN_IMAGE = "not an image"
# The stamp of a file that a job must read again in its next run, changed or not.
RETRY = "retry"

# Includes formats that cannot be decompressed, so that they fail and are not skipped.
_ARCHIVES: tuple[str, ...] = (".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
_ARCHIVES += tuple(f".tar.{suffix}" for suffix in ("gz", "bz2", "xz", "zst", "lz4", "lzma"))
_ARCHIVES += (".zip", ".cbz", ".7z", ".rar", ".cbr", ".parquet")
# Files that are common beside images, and are skipped unread.
_OTHERS = """
    cls csv db html idx ini json jsonl log md npy npz pdf progress progress-wal pt pth py pkl
    scores tsv txt xml xmp yaml yml avi mov mp4 wav
"""
_KINDS: dict[str, Kind] = dict.fromkeys(_OTHERS.split(), "other")
_KINDS |= dict.fromkeys(SUFFIXES, "image")
# A larger file of unknown kind is not fetched before its first bytes have been seen.
_SNIFF_ABOVE_BYTES = 16 << 20


class Skipped(ImageError):
    """A file is left out, which does not count as a failure. The message is the reason."""

    code = "skipped"


class StorageError(UnreadableError):
    """Remote storage failed, through no fault of the file."""

    code = "storage_failed"


class SourceFile(Struct, frozen=True):
    # As the user would write it.
    name: str
    # An absolute path, or a URL.
    location: str
    kind: Kind = "image"
    size: int | None = None
    # Changes when the file is replaced. Empty if that cannot be detected.
    stamp: str = ""
    # An archive's member comes with its bytes, and a file that cannot be used with the reason.
    content: bytes | ImageError | None = None
    # A member of a compressed archive, whose checksum comes only at its end.
    awaits_checksum: bool = False
    # Its row in a table, or its key in a shard, as a JSON object; and the true label that is there.
    extra: bytes | None = None
    label: str | None = None

    @classmethod
    def found(cls, name: str, location: str, size: int | None, change_mark: str = "") -> Self:
        if (kind := kind_of(name)) == "other":
            return cls.skipped(name, NOT_AN_IMAGE)
        stamp = "" if size is None else f"{size} {change_mark}"
        return cls(name, location, kind, size, stamp)

    @classmethod
    def skipped(cls, name: str, reason: str) -> Self:
        return cls(name, name, "other", content=Skipped(reason))

    @classmethod
    def unlisted_folder(cls, name: str, location: str, error: OSError) -> Self:
        if failure := shortage(error):
            raise failure from error
        reason = UnreadableError(f"cannot list {name}: {storage.reason(error)}")
        return cls(name, location, "folder", stamp=RETRY, content=reason)

    def __str__(self) -> str:
        return storage.redacted(self.name)

    @property
    def needs_fetching(self) -> bool:
        return self.content is None and storage.is_url(self.location)

    def read_bytes(self) -> bytes:
        """Raises `ImageError`, or `Skipped` if an unknown file turns out not to be an image."""
        is_large = (self.size or 0) > _SNIFF_ABOVE_BYTES
        if self.kind == "unknown" and is_large:
            require_image(self.head())
        _check_size(self.size or 0)
        content = self._read(None)
        if self.kind == "unknown":
            require_image(content)
        return content

    def head(self) -> bytes:
        return self._read(HEAD_BYTES)[:HEAD_BYTES]

    def _read(self, limit: int | None) -> bytes:
        if isinstance(self.content, ImageError):
            raise self.content.bare()
        if self.content is not None:
            return self.content
        try:
            if storage.is_url(self.location):
                return self._fetch(limit)
            with open(self.location, "rb", buffering=0) as file:  # noqa: PTH123, for speed.
                return file.read(limit or -1)
        except (OSError, ValueError) as error:
            raise read_failure(self, error) from error

    def _fetch(self, limit: int | None) -> bytes:
        if self.size == 0:
            return b""
        # Without an end, s3fs would first ask for the size. One byte more shows if there is more.
        expected = self.size or _SNIFF_ABOVE_BYTES
        content = storage.read_url(self.location, limit or expected + 1)
        if limit or len(content) <= expected:
            return content
        if self.kind == "unknown":
            require_image(content)
        _check_size(storage.details_of(self.location)["size"] or 0)
        _check_size(len(content := storage.read_url(self.location, MAX_FILE_BYTES + 1)))
        return content


# An image of a sample, for the steps that read it more than once.
ImageFile: TypeAlias = Path | SourceFile


def kind_of(name: str) -> Kind:
    if (path := storage.without_query(name)) == name:
        return _by_suffix(name)
    # A query may name the file, or ask for an image of something else, such as a PDF.
    kinds = (kind for kind in map(_by_suffix, (path, name)) if kind in ("image", "archive"))
    return next(kinds, "unknown")


def _by_suffix(name: str) -> Kind:
    if (name := name.lower()).endswith(_ARCHIVES):
        return "archive"
    _, dot, suffix = name.rpartition(".")
    return _KINDS.get(suffix, "unknown") if dot else "unknown"


def is_parquet(name: str) -> bool:
    return any(item.lower().endswith(".parquet") for item in (name, storage.without_query(name)))


def remote_stamp(details: storage.Details) -> str:
    """A size alone does not show that a file is still the same."""
    return f"{details['size']} {mark}" if (mark := storage.change_mark(details)) else RETRY


def begins_as_archive(content: bytes) -> bool:
    head = content[:HEAD_BYTES]
    with suppress(zlib.error):
        head = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS).decompress(head, HEAD_BYTES)
    return head[257:262] == b"ustar"


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageTooLargeError(f"the file has {size:,} bytes, and the limit is 1 GiB")


def read_failure(file: SourceFile, error: Exception) -> DfbnetError:
    is_refusal = isinstance(error, FileNotFoundError | PermissionError)
    kind = StorageError if storage.is_url(file.location) and not is_refusal else UnreadableError
    # An image that is gone, such as a dead link in a list, is no longer part of the source.
    is_gone = isinstance(error, FileNotFoundError) and file.kind != "archive"
    return shortage(error) or (ImageError if is_gone else kind)(
        f"cannot read {file}: {storage.reason(error)}"
    )


def require_image(content: bytes) -> None:
    """Checks the first bytes of a file whose name does not say what it is."""
    if begins_as_image(content):
        return
    if begins_as_archive(content):
        raise UnreadableError("a tar file needs the suffix .tar, or to be a source of its own")
    raise Skipped(NOT_AN_IMAGE)
