"""The real frame size of an AVIF file, from its AV1 sequence headers (section 5.5 of that spec).

Pillow and OpenCV check only the size that the container claims, while the decoder allocates by the
sequence header. Neither exposes libavif's `imageSizeLimit`, which is 268 million pixels by default.
So without this check a file of a few kilobytes could take gigabytes.
"""

from collections.abc import Iterator
from itertools import chain

from dfbnet.engines.images.heif_container import MAX_PARTS, BitReader, HeifContainer

_SEQUENCE_HEADER = 1


def largest_frame(content: bytes) -> int:
    """In pixels."""
    file, sizes = HeifContainer(content), []
    units = chain.from_iterable(map(_units, chain(_still_images(file), _first_frames(file))))
    for count, (kind, payload) in enumerate(units):
        if count == MAX_PARTS:
            raise ValueError("it has too many parts")
        if kind == _SEQUENCE_HEADER:
            sizes.append(_frame_pixels(BitReader(payload)))
    if not sizes:
        raise ValueError("it has no AV1 sequence header")
    return max(sizes)


def _still_images(file: HeifContainer) -> Iterator[memoryview]:
    images = {item for item, kind, _ in file.items() if bytes(file.content[kind]) == b"av01"}
    copied = 0
    for item, spans in file.extents():
        pieces = [file.content[span] for span in spans if item in images]
        if len(pieces) > 1 and (copied := copied + sum(map(len, pieces))) > len(file.content):
            raise ValueError("its images are larger than the file")
        yield pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))


def _first_frames(file: HeifContainer) -> Iterator[memoryview]:
    """The first frame of each track of an animation."""
    for table in file.find(b"moov", b"trak", b"mdia", b"minf", b"stbl"):
        formats = map(file.payload, file.find(b"stsd", inside=table))
        if not any(bytes(entries[12:16]) == b"av01" for entries in formats):
            continue
        for sizes in map(file.payload, file.find(b"stsz", inside=table)):
            size = int.from_bytes(sizes[4:8]) or int.from_bytes(sizes[12:16])
            for kind, end in ((b"stco", 12), (b"co64", 16)):
                for offsets in map(file.payload, file.find(kind, inside=table)):
                    yield file.content[int.from_bytes(offsets[8:end]) :][:size]


def _units(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The type and payload of each open bitstream unit (OBU)."""
    stream = BitReader(data)
    while stream:
        kind, is_extended, has_size, _ = stream.take(5) & 15, *map(stream.take, (1, 1, 1))
        stream.take(8 * is_extended)
        size = 0
        for shift in range(0, 56 * has_size, 7):
            more, size = stream.take(1), size | stream.take(7) << shift
            if not more:
                break
        yield kind, stream.take_bytes(size if has_size else None)


def _frame_pixels(header: BitReader) -> int:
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
