"""The size that an AVIF file's pictures really have.

Pillow reports the container's claim, and the decoder allocates by the AV1 sequence header. This
follows ISO 14496-12 (`iinf`, `iloc`, `stco`) and section 5.5 of the AV1 specification.
"""

from collections.abc import Iterator
from itertools import islice

_SEQUENCE_HEADER = 1
# Of boxes in a box, items in a file, pieces of an item, and units in a picture.
_MOST = 4096


class _Bits:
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


def largest_frame(content: bytes) -> int:
    """In pixels."""
    file = memoryview(content)
    streams = (*_items(file), *_first_samples(file))
    units = (unit for stream in streams for unit in _units(_Bits(stream)))
    headers = (data for kind, data in _few(units) if kind == _SEQUENCE_HEADER)
    return max(map(_frame_pixels, map(_Bits, headers)), default=0)


def _few(units: Iterator[tuple[int, memoryview]]) -> Iterator[tuple[int, memoryview]]:
    yield from islice(units, _MOST)
    if next(units, None):
        raise ValueError("it has too many parts")


def _boxes(data: memoryview, *path: bytes) -> Iterator[memoryview]:
    if not path:
        yield data
        return
    for _ in range(_MOST):
        if len(data) < 8:
            return
        size, head = int.from_bytes(data[:4]) or len(data), 8
        if size == 1:
            size, head = int.from_bytes(data[8:16]), 16
        if data[4:8] == path[0]:
            yield from _boxes(data[head:size], *path[1:])
        data = data[max(size, head) :]
    raise ValueError("it has too many boxes")


def _items(file: memoryview) -> Iterator[memoryview]:
    meta = next(_boxes(file, b"meta"), file[:0])[4:]
    pictures = set()
    for listing in _boxes(meta, b"iinf"):
        for entry in map(_Bits, _boxes(listing[8 if listing[0] else 6 :], b"infe")):
            item = entry.take(32 if entry.take(32) >> 24 > 2 else 16)
            if bytes(entry.take_bytes(6)[2:]) == b"av01":
                pictures.add(item)
    budget = _MOST
    for table in map(_Bits, islice(_boxes(meta, b"iloc"), 1)):
        version = table.take(32) >> 24
        offset, length, base, index = (8 * table.take(4) for _ in range(4))
        wide = 32 if version == 2 else 16
        for _ in range(table.take(wide)):
            item, is_inline = table.take(wide), version and table.take(16) & 15
            table.take(16)
            source = (next(_boxes(meta, b"idat"), file) if is_inline else file)[table.take(base) :]
            if (budget := budget - 1 - (count := table.take(16))) < 0:
                raise ValueError("it has too many parts")
            spans = [
                (table.take(index if version else 0), table.take(offset), table.take(length))
                for _ in range(count)
            ]
            pieces = [source[start:][: size or None] for _, start, size in spans]
            if item in pictures and sum(map(len, pieces)) > len(file):
                raise ValueError("a picture is larger than its file")
            if item in pictures:
                yield pieces[0] if count == 1 else memoryview(b"".join(pieces))


def _first_samples(file: memoryview) -> Iterator[memoryview]:
    """Of an animation's tracks."""
    for table in _boxes(file, b"moov", b"trak", b"mdia", b"minf", b"stbl"):
        if not any(bytes(entries[12:16]) == b"av01" for entries in _boxes(table, b"stsd")):
            continue
        for sizes in _boxes(table, b"stsz"):
            size = int.from_bytes(sizes[4:8]) or int.from_bytes(sizes[12:16])
            for kind, end in ((b"stco", 12), (b"co64", 16)):
                yield from (file[int.from_bytes(at[8:end]) :][:size] for at in _boxes(table, kind))


def _units(stream: _Bits) -> Iterator[tuple[int, memoryview]]:
    while stream:
        kind, is_extended, has_size, _ = stream.take(5) & 15, *map(stream.take, (1, 1, 1))
        stream.take(8 * is_extended)
        size = 0
        for shift in range(0, 56 * has_size, 7):
            more, size = stream.take(1), size | stream.take(7) << shift
            if not more:
                break
        yield kind, stream.take_bytes(size if has_size else None)


def _frame_pixels(header: _Bits) -> int:
    take = header.take
    if is_reduced := take(5) & 1:
        take(5)
    delay_bits = 0
    if not is_reduced and take(1):  # Timing.
        take(64)
        if take(1):
            take(next((zeros for zeros in range(32) if take(1)), 0))
        if take(1):  # A decoder model.
            delay_bits = take(5) + 1
            take(42)
    if not is_reduced:
        has_display_delay = take(1)
        for _ in range(take(5) + 1):  # Operating points.
            take(int(take(17) & 31 > 7))
            take(2 * delay_bits + 1 if delay_bits and take(1) else 0)
            take(4 if has_display_delay and take(1) else 0)
    width_bits, height_bits = take(4) + 1, take(4) + 1
    return (take(width_bits) + 1) * (take(height_bits) + 1)
