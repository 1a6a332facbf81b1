"""A stripped image loses its metadata, and the model still sees the same pixels."""

import io

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from dfbnet.engines import ImageError
from dfbnet.engines.images import stripping
from dfbnet.engines.images.decoding import MAX_PIXELS, decode, load
from dfbnet.engines.images.stripping import without_metadata
from helpers import CAT, encode

PHOTO = Image.open(CAT).convert("RGB").resize((192, 128))
SECRET = b"12 Elm Street"
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">' + SECRET + b"</x:xmpmeta>"
SECOND_FRAME = {"save_all": True, "append_images": [PHOTO.rotate(180)]}


def tagged(kind, mode="RGB", orientation=6, **options):
    image, exif, text = PHOTO.convert(mode), Image.Exif(), PngImagePlugin.PngInfo()
    if mode == "RGBA":
        image.putalpha(PHOTO.convert("L"))
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Artist: SECRET.decode()})
    text.add_text("Address", SECRET.decode())
    options |= {"exif": exif.tobytes(), "xmp": XMP, "icc_profile": SECRET * 20}
    if kind != "HEIF":
        return encode(image, kind, comment=SECRET, pnginfo=text, **options)
    heif = pillow_heif.from_bytes(mode, image.size, image.tobytes())
    heif.save(file := io.BytesIO(), **options)
    return file.getvalue()


def stripped(content):
    bare, suffix = without_metadata(content)
    for least in (12, MAX_PIXELS):
        np.testing.assert_array_equal(*(decode(c, least, MAX_PIXELS) for c in (bare, content)))
    assert SECRET not in bare
    # A PNG's metadata may be compressed.
    assert SECRET.decode() not in repr(load(bare, 1, MAX_PIXELS).info)
    return bare, suffix


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 2, 6, 7])
def test_the_orientation_stays_and_the_pixels_are_not_encoded_again(kind, orientation):
    content = tagged(kind, orientation=orientation)
    assert content.count(SECRET) > 1
    bare, suffix = stripped(content)
    assert suffix == kind.lower()
    assert len(bare) <= len(content)
    assert content[len(content) // 2 :][:64] in bare


@pytest.mark.parametrize(
    ("kind", "mode", "options", "suffix"),
    [
        ("JPEG", "RGB", {"progressive": True}, "jpeg"),
        ("JPEG", "RGB", {"restart_marker_rows": 1}, "jpeg"),
        ("JPEG", "RGB", {"keep_rgb": True}, "jpeg"),
        ("JPEG", "CMYK", {}, "jpeg"),
        ("MPO", "RGB", SECOND_FRAME, "jpeg"),
        ("PNG", "P", {"transparency": 40}, "png"),
        ("PNG", "RGB", SECOND_FRAME, "png"),
        ("WEBP", "RGBA", {}, "webp"),
        ("WEBP", "RGBA", {"lossless": True}, "webp"),
        ("AVIF", "RGBA", {}, "avif"),
        ("HEIF", "RGBA", {"thumbnails": [64]}, "heif"),
        ("HEIF", "RGB", {"tile_size": 64}, "heif"),
        ("WEBP", "RGB", SECOND_FRAME, "png"),
        ("TIFF", "RGB", {}, "png"),
        ("TIFF", "CMYK", {}, "png"),
        ("GIF", "P", {"transparency": 40}, "png"),
        ("BMP", "RGB", {}, "png"),
        ("PPM", "L", {}, "png"),
    ],
)
def test_every_form_that_is_accepted(kind, mode, options, suffix):
    assert stripped(tagged(kind, mode, **options))[1] == suffix


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF"])
def test_what_follows_the_image_goes(kind):
    stripped(tagged(kind) + (8 + len(SECRET)).to_bytes(4) + b"mpvd" + SECRET)


def test_an_animated_avif():
    stripped(encode(PHOTO, "AVIF", xmp=XMP, **SECOND_FRAME))


def test_a_jpeg_may_lack_its_end_or_give_its_orientation_in_xmp():
    assert stripped(tagged("JPEG")[:-2])[1] == "jpeg"
    bare, _ = stripped(encode(PHOTO, "JPEG", xmp=b'<a tiff:Orientation="6">' + SECRET))
    assert decode(bare, 192, MAX_PIXELS).size == (128, 192)


def test_a_copy_that_decodes_differently_is_never_kept(monkeypatch):
    for kind in ("jpeg", "webp"):
        monkeypatch.setitem(stripping._COPIERS, kind, lambda *_: encode(PHOTO.rotate(180)))
    assert stripped(tagged("WEBP", orientation=1))[1] == "png"
    with pytest.raises(ImageError, match="does not decode the same"):
        without_metadata(tagged("JPEG"))
