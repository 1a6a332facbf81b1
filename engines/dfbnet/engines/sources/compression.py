"""gzip, bzip2 and xz, read strictly: a file ends without an error only if all its checksums hold.

`gzip.open` skips any run of zeros, and `bz2.open` and `lzma.open` take damage at the start of a
later stream for the end of the file. `lzma.open` also has no memory limit.
"""

import bz2
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from dfbnet.engines.errors import UnreadableError

# `xz -9` takes 65 MiB.
_XZ_MEMORY = 256 << 20
_CHUNK = 1 << 16


class DecompressionError(UnreadableError):
    """Nothing that was decompressed before this error can be trusted."""


class _GzipDecompressor:
    """zlib's decompressor, with the interface of bz2's and lzma's."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        content = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = len(content) < max_length
        return content


_Start: TypeAlias = Callable[[], _GzipDecompressor | bz2.BZ2Decompressor | lzma.LZMADecompressor]

_BY_SIGNATURE: dict[bytes, _Start] = {
    rb"\x1f\x8b": _GzipDecompressor,
    rb"BZh[1-9]1AY&SY": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\0": partial(lzma.LZMADecompressor, memlimit=_XZ_MEMORY),
}


def decompressed(stream: io.BufferedReader) -> io.BufferedReader:
    """Returns `stream` itself if it is not compressed."""
    head = stream.peek()
    for signature, start in _BY_SIGNATURE.items():
        if re.match(signature, head):
            return io.BufferedReader(_Streams(stream, start), _CHUNK)
    return stream


class _Streams(io.RawIOBase):
    """Compressed streams in sequence, as parallel compressors write them."""

    def __init__(self, source: io.BufferedReader, start: _Start) -> None:
        self._source, self._start, self._decompressor = source, start, start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while (packed := self._next_input()) is not None:
            try:
                content = self._decompressor.decompress(packed, min(len(buffer), _CHUNK))
            except (zlib.error, lzma.LZMAError, OSError) as error:  # The last is bz2's.
                raise _damaged(error) from error
            if content:
                buffer[: len(content)] = content
                return len(content)
        return 0

    def _next_input(self) -> bytes | None:
        if self._decompressor.eof:
            return self._next_stream()
        if not self._decompressor.needs_input:
            return b""
        if not (packed := self._source.read(_CHUNK)):
            raise _damaged("it is cut short")
        return packed

    def _next_stream(self) -> bytes | None:
        padded = self._decompressor.unused_data
        padded += self._source.read(max(0, _CHUNK - len(padded)))
        # bsdtar pads what it writes to a pipe to a whole record.
        if len(padded) - len(packed := padded.lstrip(b"\0")) >= tarfile.RECORDSIZE:
            raise _damaged("part of it is filled with zeros")
        if not packed:
            return None
        self._decompressor = self._start()
        return packed


def _damaged(cause: object) -> DecompressionError:
    return DecompressionError(f"the archive does not decompress ({cause}); fetch or pack it again")
