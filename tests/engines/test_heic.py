"""A HEIC file reaches a current pillow-heif, or no decoder at all."""

import io
import sys
import tomllib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from dfbnet.engines import ImageError
from dfbnet.engines.images import heic
from dfbnet.engines.images.decoding import MAX_PIXELS, decode
from helpers import CAT, ROOT, encode

PHOTO = Image.open(CAT).convert("RGB").resize((256, 128))
UNUSABLE = {
    "missing": lambda patch: patch.setitem(sys.modules, "pillow_heif", None),
    "old": lambda patch: patch.setattr(pillow_heif, "__version__", "1.5.0"),
    "old libheif": lambda patch: patch.setattr(pillow_heif, "libheif_version", lambda: "1.23.0"),
}


@pytest.fixture(scope="module")
def content():
    pillow_heif.from_pillow(PHOTO).save(file := io.BytesIO(), quality=95, thumbnails=[64])
    return file.getvalue()


@pytest.fixture(autouse=True)
def another_decoder(monkeypatch):
    """As pi-heif registers itself, if the program around dfbnet uses it."""
    monkeypatch.setattr(Image, "ID", ["HEIF", *Image.ID])
    monkeypatch.setitem(Image.OPEN, "HEIF", (lambda *_: pytest.fail("it was reached"), None))


@pytest.mark.parametrize("state", UNUSABLE)
def test_without_a_current_library_the_error_names_the_extra(content, state, monkeypatch):
    monkeypatch.setattr(pillow_heif, "HeifImageFile", lambda *_: pytest.fail("it was reached"))
    UNUSABLE[state](monkeypatch)
    with pytest.raises(ImageError, match=r"needs the heic extra: pip install '\.\[heic\]'"):
        decode(content, 12, MAX_PIXELS)
    # An AVIF may have the same major brand as a HEIC.
    avif = encode(PHOTO, "AVIF").replace(b"ftypavif", b"ftypmif1")
    assert decode(avif, 12, MAX_PIXELS).size == PHOTO.size
    with pytest.raises(ImageError, match="not an image"):
        decode(b"some other file", 12, MAX_PIXELS)


def test_the_main_image_is_decoded_and_never_its_thumbnail(content):
    found = np.asarray(decode(content, 12, MAX_PIXELS), int)
    assert np.abs(found - np.asarray(PHOTO)).mean() < 3


def test_only_the_extra_installs_a_decoder_and_one_that_is_accepted():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["heic"] == [heic.REQUIREMENT]
    assert not any("heif" in line for line in project["dependencies"])
