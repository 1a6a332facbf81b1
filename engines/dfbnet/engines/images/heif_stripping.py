"""Zeroing everything except the main image in a HEIC or AVIF file.

The file is full of offsets, so nothing moves. As a PNG, a phone's photo would be ten times larger.
"""

import struct

from dfbnet.engines.images.heif_container import HeifBox, HeifContainer

_STRUCTURE = (b"ftyp", b"hdlr", b"dinf", b"pitm", b"iloc", b"iinf", b"iref", b"iprp")
_PROPERTIES = b"hvcC av1C ispe pixi irot imir clap auxC pasp a1op a1lx lsel clli mdcv".split()


def blank_metadata(content: bytes) -> bytes:
    """Raises ValueError, LookupError or struct.error for a layout that it does not know."""
    file, bare = HeifContainer(content), bytearray(len(content))
    (meta,) = file.find(b"meta")

    def drop(box: HeifBox) -> None:
        bare[box.start + 4 : box.start + 8] = b"free"
        bare[box.data : box.end] = bytes(box.end - box.data)

    bare[meta.data : meta.data + 4] = content[meta.data : meta.data + 4]
    for box in (*file.children(file.root), *file.children(meta)):
        end = box.end if box.kind in _STRUCTURE else box.data
        bare[box.start : end] = content[box.start : end]
        if box.kind not in (b"meta", b"mdat", b"idat", *_STRUCTURE):
            drop(box)
    for properties in file.find(b"meta", b"iprp", b"ipco"):
        for box in file.children(properties):
            # The other kinds of `colr` hold an ICC profile.
            is_coding = box.kind == b"colr" and content.startswith(b"nclx", box.data)
            if not (is_coding or box.kind in _PROPERTIES):
                drop(box)

    needed = _needed_items(file)
    for item, kind, name in file.items():
        bare[name] = bytes(len(content[name]))
        if item not in needed:
            # Decoders skip an unknown type, but would refuse EXIF that is all zeros.
            bare[kind] = b"free"
    spans = [span for item, spans in file.extents() if item in needed for span in spans]
    # An open span would include the metadata. The sum bounds the work.
    if not all(s.stop for s in spans) or sum(s.stop - s.start for s in spans) > len(content):
        raise ValueError("items overlap")
    for span in spans:
        bare[span] = content[span]
    return bytes(bare)


def _needed_items(file: HeifContainer) -> set[int]:
    """The main image, its auxiliary images (such as alpha), and their tiles."""
    (primary,) = file.find(b"meta", b"pitm")
    pending, uses = [int.from_bytes(file.payload(primary)[4:])], dict[int, list[int]]()
    for table in file.find(b"meta", b"iref"):
        number = "I" if file.payload(table)[0] else "H"
        for box in file.children(table):
            source, count = struct.unpack_from(f">{number}H", file.payload(box))
            for target in struct.unpack_from(f">{number}H{count}{number}", file.payload(box))[2:]:
                if box.kind == b"dimg":
                    uses.setdefault(source, []).append(target)
                elif box.kind == b"auxl":
                    uses.setdefault(target, []).append(source)
    needed = set()
    while pending:
        needed.add(item := pending.pop())
        pending += uses.pop(item, ())
    return needed
