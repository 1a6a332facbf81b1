"""Each way of saving an image gives the pixels of its clean twin."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from dfbnet.engines import ImageError
from dfbnet.engines.images import pixels as images
from dfbnet.engines.images.pixels import to_pixels
from helpers import CAT, PREPROCESSING, encode

PHOTO = Image.open(CAT).convert("RGB").resize((96, 64))
# What a camera stores, for each EXIF orientation that a viewer is to undo.
STORED = {1: "", 2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
STORED |= {5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


def distance(content, twin):
    pixels, clean = (to_pixels(item, PREPROCESSING).astype(int) for item in (content, twin))
    return np.abs(pixels - clean).mean()


def save(image, kind, **options):
    if kind != "HEIF":
        return (
            encode(image, kind, quality=95, **options)
            if kind != "TIFF"
            else encode(image, kind, **options)
        )
    file = io.BytesIO()
    pillow_heif.from_bytes(image.mode, image.size, image.tobytes()).save(
        file, quality=95, **options
    )
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_orientation_is_undone(kind):
    for orientation, turn in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        stored = PHOTO.transpose(Image.Transpose[turn]) if turn else PHOTO
        assert distance(save(stored, kind, exif=exif.tobytes()), PHOTO) < 2, orientation
        assert not turn or distance(stored, PHOTO) > 8


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
        ("P", "PNG", {}),
        ("1", "BMP", {}),
        *(
            (mode, kind, {"save_all": True, "append_images": [Image.new("RGB", PHOTO.size)]})
            for mode, kind in [("RGB", "MPO"), ("P", "GIF"), ("RGB", "WEBP"), ("RGB", "TIFF")]
        ),
    ],
)
def test_modes_and_first_frames(mode, kind, options):
    image = PHOTO.convert(mode)
    assert distance(save(image, kind, **options), image.convert("RGB")) < 2


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_alpha_is_laid_on_white(kind):
    faint = PHOTO.copy()
    faint.putalpha(64)
    twin = Image.blend(Image.new("RGB", PHOTO.size, "white"), PHOTO, 64 / 255)
    assert distance(save(faint, kind), twin) < 2


def test_a_transparent_shade_of_16_bit_grey_is_white():
    content = encode(np.full((4, 4), 1000, np.uint16), transparency=1000)
    assert (to_pixels(content, PREPROCESSING) == 255).all()


@pytest.mark.parametrize("size", [(1, 1), (1, 30_000), (30_000, 2), (8000, 6000)])
def test_from_one_pixel_to_48_million(size):
    content = encode(Image.new("RGB", size, (200, 100, 50)), "JPEG", quality=95)
    assert distance(content, Image.new("RGB", (12, 12), (200, 100, 50))) < 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_half_a_file_is_an_error_and_never_half_an_image(kind):
    content = save(PHOTO, kind)
    with pytest.raises(ImageError):
        to_pixels(content[: len(content) // 2], PREPROCESSING)


def test_a_large_jpeg_is_decoded_smaller_and_gives_nearly_the_same(monkeypatch):
    content, sizes, cut = save(PHOTO.resize((960, 640)), "JPEG"), [], images._resize_and_crop
    monkeypatch.setattr(
        images, "_resize_and_crop", lambda image, *how: sizes.append(image.size) or cut(image, *how)
    )
    assert distance(content, Image.open(io.BytesIO(content))) < 0.5
    assert sizes == [(120, 80), (960, 640)]


def test_odd_exif_does_not_fail_a_valid_image():
    # The orientation is 3, and the resolution, which should be a fraction, is text.
    tags = struct.pack("<HHHII", 2, 0x0112, 3, 1, 3) + struct.pack(
        "<HHI4sI", 0x011A, 2, 4, b"abc", 0
    )
    odd = save(PHOTO.rotate(180), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert distance(odd, PHOTO) < 2
    assert distance(save(PHOTO, "PNG", exif=b"Exif\0\0nonsense"), PHOTO) < 2
