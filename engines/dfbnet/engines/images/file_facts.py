"""What a decoder learns of a group's files, beside their pixels."""

import zlib
from collections.abc import Callable

from msgspec import Struct

from dfbnet.engines.images.decoding import has_later_frames
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.engines.images.pixels import ImageSource, read_source
from dfbnet.engines.images.source_file import SourceFile


class FileFacts(Struct):
    """By position in the group."""

    # Of each local `SourceFile`.
    crcs: dict[int, int] = {}
    with_later_frames: set[int] = set()

    def prepare(
        self, position: int, source: ImageSource, prepare: Callable[[ImageSource], Prepared]
    ) -> Prepared:
        """Reads the file once, for both its facts and its pixels."""
        if not isinstance(content := read_source(source), bytes):
            return prepare(content)
        if isinstance(source, SourceFile) and not source.needs_fetching:
            self.crcs[position] = zlib.crc32(content)
        prepared = prepare(content)
        if has_later_frames(content):
            self.with_later_frames.add(position)
        return prepared

    def update(self, other: "FileFacts") -> None:
        self.crcs |= other.crcs
        self.with_later_frames |= other.with_later_frames
