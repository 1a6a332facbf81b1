"""Image formats, by their suffixes and first bytes: those that are decoded, and the others."""

import re

# Pillow knows many more, and some of those (EPS) hand the bytes to another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

_DECODED_SUFFIXES = """
    jpg jpeg jpe jfif mpo png apng webp gif bmp tif tiff avif heic heif hif ppm pgm pbm pnm
"""
_DECODED = (
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|P[1-6]\s+[#\d]"
    rb"|....ftyp(avi[fs]|hei[cxms]|hev[cxms]|m[is]f1)"
)
# These count as images too, so that each gets an error and is not skipped.
_OTHER_SUFFIXES = "jxl jp2 j2k jpf jpx jxr wdp psd psb exr qoi dds ico tga pcx svg dcm"
_OTHERS = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "JPEG XR": rb"II\xbc\x01",
    "Photoshop": rb"8BPS\0",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "QOI": rb"qoif\0",
    "DDS": rb"DDS \x7c\0",
    "ICO": rb"\0\0\x01\0[\x01-\x20]\0...\0[\0\x01]\0",
    "PCX": rb"\x0a[\0\2-\5]\x01[\x01\x02\x04\x08]",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg",
    "DICOM": rb".{128}DICM\x02\0",
}

SUFFIXES = frozenset(f"{_DECODED_SUFFIXES} {_OTHER_SUFFIXES}".split())
HEAD_BYTES = 512
_ANY = re.compile(b"|".join([_DECODED, *_OTHERS.values()]), re.DOTALL)


def begins_as_image(content: bytes) -> bool:
    return _ANY.match(content, 0, HEAD_BYTES) is not None


def other_format(content: bytes) -> str | None:
    """The name of the file's format, if that is one which is not decoded."""
    head = content[:HEAD_BYTES]
    return next((name for name, start in _OTHERS.items() if re.match(start, head, re.DOTALL)), None)
