"""Opening HEIC files, which needs the `heic` extra."""

import io
import re

from PIL import Image

from dfbnet.engines.errors import ImageError, missing_extra

# Older versions have known heap overflows, such as CVE-2026-84383, which any upload could reach.
# A pillow-heif that was built from source has the system's libheif, so both are checked.
OLDEST_PILLOW_HEIF, OLDEST_LIBHEIF = (1, 9), (1, 23, 7)
REQUIREMENT = "pillow-heif>={}.{}".format(*OLDEST_PILLOW_HEIF)
_BRAND = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", re.DOTALL)


def is_heic(content: bytes) -> bool:
    # The last two brands are shared with AVIF, which then lists its own as a compatible brand.
    brands = content[8 : min(int.from_bytes(content[:4]), 256)]
    return bool(_BRAND.match(content)) and b"avif" not in brands and b"avis" not in brands


def open_heic(content: bytes) -> Image.Image:
    """Bypasses `Image.open`, where the calling program may have registered any decoder."""
    advice = f"{missing_extra('a HEIC image', 'heic')}, which installs {REQUIREMENT}"
    try:
        import pillow_heif

        version, libheif = pillow_heif.__version__, pillow_heif.libheif_version()
    except ImportError as error:
        raise ImageError(advice) from error
    if _numbers(version) < OLDEST_PILLOW_HEIF or _numbers(libheif) < OLDEST_LIBHEIF:
        raise ImageError(f"{advice}; {version}, with libheif {libheif}, is too old to be safe")
    image: Image.Image = pillow_heif.HeifImageFile(io.BytesIO(content))
    return image


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))
