"""The boxes and items of a HEIC or AVIF file (ISO 14496-12 and 23008-12).

A layout that cannot be read raises ValueError, LookupError or struct.error.
"""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

# Of the boxes in a box, of a file's items and their extents, and of the units in an AV1 stream.
MAX_PARTS = 4096


class BitReader:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def take(self, count: int) -> int:
        start, self._position = self._position // 8, self._position + count
        if (end := -(-self._position // 8)) > len(self._data):
            raise ValueError("a header ends early")
        return int.from_bytes(self._data[start:end]) >> (-self._position % 8) & ((1 << count) - 1)

    def take_bytes(self, count: int | None = None) -> memoryview:
        taken = self._data[self._position // 8 :][:count]
        self._position += 8 * len(taken)
        return taken

    def __bool__(self) -> bool:
        return self._position < 8 * len(self._data)


class HeifBox(NamedTuple):
    kind: bytes
    # Offsets in the file: of the box, of its payload, and of the byte after it.
    start: int
    data: int
    end: int


class HeifContainer:
    def __init__(self, content: bytes) -> None:
        self.content = memoryview(content)
        self.root = HeifBox(b"", 0, 0, len(content))

    def payload(self, box: HeifBox) -> memoryview:
        return self.content[box.data : box.end]

    def children(self, parent: HeifBox) -> Iterator[HeifBox]:
        """Bytes at the end of the file that make no box are ignored, as decoders ignore them."""
        start = parent.data
        if parent.kind in (b"meta", b"iref", b"iinf"):
            # A version and flags come first. `iinf` then counts its items, in 16 or 32 bits.
            start += 4 if parent.kind != b"iinf" else 8 if self.content[start] else 6
        for _ in range(MAX_PARTS):
            if start + 8 > parent.end:
                return
            size, kind = struct.unpack_from(">I4s", self.content, start)
            data = start + (16 if size == 1 else 8)
            size = int.from_bytes(self.content[start + 8 : data]) if size == 1 else size
            if not data <= (end := start + size if size else parent.end) <= parent.end:
                if parent is self.root:
                    return
                raise ValueError("a box does not fit")
            yield HeifBox(kind, start, data, start := end)
        raise ValueError("it has too many boxes")

    def find(self, kind: bytes, *deeper: bytes, inside: HeifBox | None = None) -> Iterator[HeifBox]:
        """Every box at a path of types, from the top of the file or from `inside` a box."""
        for box in self.children(inside or self.root):
            if box.kind == kind:
                yield from self.find(*deeper, inside=box) if deeper else [box]

    def items(self) -> Iterator[tuple[int, slice, slice]]:
        """Each item's id, and where its type and its name lie in the file."""
        for box in self.find(b"meta", b"iinf", b"infe"):
            # After the version and flags: the id, two more bytes, the type and the name.
            id_end = box.data + (8 if self.content[box.data] > 2 else 6)
            item = int.from_bytes(self.content[box.data + 4 : id_end])
            yield item, slice(id_end + 2, id_end + 6), slice(id_end + 6, box.end)

    def extents(self) -> Iterator[tuple[int, list[slice]]]:
        """Each item's id, and where its data lies. An open slice runs to the end of the file."""
        parts, inline = 0, next(self.find(b"meta", b"idat"), self.root)
        for box in islice(self.find(b"meta", b"iloc"), 1):
            take = BitReader(self.payload(box)).take
            version = take(32) >> 24
            offset_bits, length_bits, base_bits, index_bits = (8 * take(4) for _ in range(4))
            id_bits = 32 if version == 2 else 16
            for _ in range(take(id_bits)):
                item, is_inline, _ = take(id_bits), version and take(16) & 15, take(16)
                base, count = take(base_bits) + (inline.data if is_inline else 0), take(16)
                if (parts := parts + 1 + count) > MAX_PARTS:
                    raise ValueError("it has too many parts")
                spans = []
                for _ in range(count):
                    take(index_bits if version else 0)
                    start, length = base + take(offset_bits), take(length_bits)
                    spans.append(slice(start, start + length if length else None))
                yield item, spans
