"""A file that a source holds, wherever it lies, and whether it is an image."""

import os
import re
from pathlib import Path
from typing import Literal, Self, TypeAlias

from msgspec import Struct

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError, ImageError, ImageTooLargeError, shortage
from dfbnet.engines.images.decoding import SUFFIXES

# Only its first bytes can tell what an unknown file is.
Kind: TypeAlias = Literal["image", "archive", "unknown", "other"]

MAX_FILE_BYTES = 2**30
HEAD_BYTES = 512
NOT_AN_IMAGE = "not an image"

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# What often lies beside photos, and so is not worth a request. Raw photos would pass for TIFFs.
_OTHERS = """
    cls csv db html idx ini json jsonl log md npy npz parquet pdf progress progress-wal pt pth py
    pkl scores tsv txt xml xmp yaml yml zip avi mov mp4 wav arw cr2 cr3 dng nef orf pef raf rw2 srw
"""
_KINDS: dict[str, Kind] = dict.fromkeys(_OTHERS.split(), "other")
_KINDS |= {suffix[1:]: "image" for suffix in SUFFIXES}
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|P[1-6]\s+[#\d]"
    rb"|....ftyp(avi[fs]|hei[cxms]|hev[cxms]|m[is]f1)",
    re.DOTALL,
)
# A larger file of unknown kind is not fetched before its first bytes have been seen.
_WORTH_A_LOOK_FIRST = 16 << 20


class Skipped(ImageError):
    """A file is left out, and that is no failure. The message is the reason."""

    code = "skipped"


class StorageError(ImageError):
    """Remote storage failed, through no fault of the file."""

    code = "storage_failed"


class SourceFile(Struct, frozen=True):
    # As the user would write it.
    name: str
    # An absolute path, or a URL.
    location: str
    kind: Kind = "image"
    size: int | None = None
    # It differs once the file has been replaced, and is empty where that cannot be told.
    stamp: str = ""
    # An archive's member comes with its bytes, and a file that cannot be used with the reason.
    content: bytes | ImageError | None = None

    @classmethod
    def found(cls, name: str, location: str, size: int | None, change_mark: str = "") -> Self:
        if (kind := kind_of(name)) == "other":
            return cls.skipped(name, NOT_AN_IMAGE)
        # Not a photo's time, which changes when a folder is copied, and would have all done again.
        stamp = "" if size is None else f"{size} {change_mark}" if kind == "archive" else str(size)
        return cls(name, location, kind, size, stamp)

    @classmethod
    def skipped(cls, name: str, reason: str) -> Self:
        return cls(name, name, "other", content=Skipped(reason))

    def __str__(self) -> str:
        return self.name

    @property
    def needs_fetching(self) -> bool:
        return self.content is None and storage.is_url(self.location)

    def read_bytes(self) -> bytes:
        """It raises `ImageError`, and `Skipped` if an unknown file turns out to be no image."""
        is_large = (self.size or 0) > _WORTH_A_LOOK_FIRST
        if self.kind == "unknown" and is_large:
            _require_image(self.head())
        check_size(self.size or 0)
        content = self._read(None)
        if self.kind == "unknown":
            _require_image(content)
        return content

    def head(self) -> bytes:
        return self._read(HEAD_BYTES)[:HEAD_BYTES]

    def _read(self, most: int | None) -> bytes:
        if isinstance(self.content, ImageError):
            raise self.content.bare()
        if self.content is not None:
            return self.content
        try:
            if storage.is_url(self.location):
                return self._fetch(most)
            with open(self.location, "rb", buffering=0) as file:  # noqa: PTH123, for speed.
                return file.read(most or -1)
        except (OSError, ValueError) as error:
            raise read_failure(self, error) from error

    def _fetch(self, most: int | None) -> bytes:
        if self.size is None:
            return storage.read_url(self.location, most)
        if not self.size:
            return b""
        # Without an end, s3fs would first ask for the size. One byte more shows if it has grown.
        content = storage.read_url(self.location, most or self.size + 1)
        return content if len(content) <= self.size else storage.read_url(self.location, most)


# What the steps that read a sample again and again hold of each image.
ImageFile: TypeAlias = Path | SourceFile


def kind_of(name: str) -> Kind:
    if (name := name.lower()).endswith(_ARCHIVES):
        return "archive"
    _, dot, suffix = name.rpartition(".")
    return _KINDS.get(suffix, "unknown") if dot else "unknown"


def is_hidden(path: str) -> bool:
    """Whether any part of a relative path is."""
    return any(
        part == "__MACOSX" or (part.startswith(".") and part not in (os.curdir, os.pardir))
        for part in path.split("/")
    )


def begins_as_image(content: bytes) -> bool:
    return _SIGNATURE.match(content) is not None


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageTooLargeError(f"the file has {size:,} bytes, and the limit is 1 GiB")


def read_failure(file: SourceFile, error: Exception) -> DfbnetError:
    is_refusal = isinstance(error, FileNotFoundError | PermissionError)
    kind = StorageError if storage.is_url(file.location) and not is_refusal else ImageError
    return shortage(error) or kind(f"cannot read {file}: {storage.reason(error)}")


def _require_image(content: bytes) -> None:
    if not begins_as_image(content):
        raise Skipped(NOT_AN_IMAGE)
