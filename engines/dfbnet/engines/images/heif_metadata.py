"""Blanking all but the main picture in a HEIC or AVIF file (ISO 23008-12).

The file is full of offsets, so nothing moves: what is not needed becomes zeros. As a PNG, a phone's
photo would take ten times the room.
"""

import struct
from collections.abc import Iterator
from io import BytesIO
from typing import NamedTuple

_STRUCTURE = (b"hdlr", b"dinf", b"pitm", b"iloc", b"iinf", b"iref", b"iprp")
_PROPERTIES = b"hvcC av1C ispe pixi irot imir clap auxC pasp a1op a1lx lsel clli mdcv".split()


class _Box(NamedTuple):
    kind: bytes
    start: int
    # Where its header ends.
    data: int
    end: int


def blank_metadata(content: bytes) -> bytes:
    """Raises ValueError, LookupError or struct.error for a layout that it does not know."""
    top = [*_boxes(content, 0, len(content))]
    meta = {box.kind: box for box in top}[b"meta"]
    inner = [*_boxes(content, meta.data + 4, meta.end)]
    parts, bare = {box.kind: box for box in inner}, bytearray(len(content))

    def keep(start: int, end: int) -> None:
        bare[start:end] = content[start:end]

    def drop(box: _Box) -> None:
        bare[box.start + 4 : box.start + 8] = b"free"
        bare[box.data : box.end] = bytes(box.end - box.data)

    keep(meta.start, meta.data + 4)
    for box in (*top, *inner):
        keep(box.start, box.end if box.kind in (b"ftyp", *_STRUCTURE) else box.data)
        if box.kind not in (b"ftyp", b"meta", b"mdat", b"idat", *_STRUCTURE):
            drop(box)
    for group in _boxes(content, parts[b"iprp"].data, parts[b"iprp"].end):
        for box in _boxes(content, group.data, group.end) if group.kind == b"ipco" else ():
            # The other kinds of `colr` hold an ICC profile.
            is_coding = box.kind == b"colr" and content.startswith(b"nclx", box.data)
            if not (is_coding or box.kind in _PROPERTIES):
                drop(box)

    needed, listing = _needed_items(content, parts), parts[b"iinf"]
    for box in _boxes(content, listing.data + (8 if content[listing.data] else 6), listing.end):
        width = 4 if content[box.data] > 2 else 2
        # The item's number, two bytes, its type, and then its name.
        item = int.from_bytes(content[box.data + 4 : box.data + 4 + width])
        name = box.data + 10 + width
        bare[name : box.end] = bytes(box.end - name)
        if item not in needed:
            # Decoders pass over an unknown type, and would refuse EXIF that is all zeros.
            bare[name - 4 : name] = b"free"
    for item, start, end in _extents(content, parts):
        if item in needed:
            keep(start, end)
    return bytes(bare)


def _boxes(content: bytes, start: int, end: int) -> Iterator[_Box]:
    while start < end:
        size, kind = struct.unpack_from(">I4s", content, start)
        data = start + (16 if size == 1 else 8)
        size = int.from_bytes(content[start + 8 : data]) if size == 1 else size or end - start
        if not data <= start + size <= end:
            raise ValueError("a box does not fit")
        yield _Box(kind, start, data, start := start + size)


def _needed_items(content: bytes, parts: dict[bytes, _Box]) -> set[int]:
    """The main picture, its auxiliary ones (such as alpha), and their tiles."""
    full = parts[b"pitm"]
    pending, uses = [int.from_bytes(content[full.data + 4 : full.end])], dict[int, list[int]]()
    if table := parts.get(b"iref"):
        number = "I" if content[table.data] else "H"
        for box in _boxes(content, table.data + 4, table.end):
            source, count = struct.unpack_from(f">{number}H", content, box.data)
            targets = struct.unpack_from(f">{number}H{count}{number}", content[box.data : box.end])
            for target in targets[2:]:
                if box.kind == b"dimg":
                    uses.setdefault(source, []).append(target)
                elif box.kind == b"auxl":
                    uses.setdefault(target, []).append(source)
    needed = set()
    while pending:
        needed.add(item := pending.pop())
        pending += uses.pop(item, ())
    return needed


def _extents(content: bytes, parts: dict[bytes, _Box]) -> Iterator[tuple[int, int, int]]:
    """Each item's number, with the start and end of each of its pieces in the file."""
    table = BytesIO(content[parts[b"iloc"].data : parts[b"iloc"].end])

    def take(count: int) -> int:
        if len(field := table.read(count)) < count:
            raise ValueError("the table of items ends early")
        return int.from_bytes(field)

    version, widths = take(4) >> 24, take(2)
    offset, length, base, index = (widths >> shift & 15 for shift in (12, 8, 4, 0))
    id_width, total = 4 if version == 2 else 2, 0
    for _ in range(take(id_width)):
        item, is_inline = take(id_width), version and take(2) & 15
        take(2)
        origin = take(base) + (parts[b"idat"].data if is_inline else 0)
        for _ in range(take(2)):
            take(index if version else 0)
            start, size = origin + take(offset), take(length)
            # A length of 0 means all the rest, metadata included. The sum bounds the work.
            if not size or (total := total + size) > len(content):
                raise ValueError("items overlap")
            yield item, start, start + size
