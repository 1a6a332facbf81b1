"""Thresholds, images and folders, as users give them."""

import numpy as np
import pytest
from PIL import Image

from dfbnet.engines import DfbnetError, ImageError, ThresholdError
from dfbnet.engines.images.folders import class_folders, find_images, match_labels
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.runtime.thresholds import resolve_thresholds
from helpers import PREPROCESSING, encode

DEFAULTS = (0.9, 0.8, 0.0)


@pytest.mark.parametrize(
    "given",
    ["0.5,0.8,1", " .5, 0.8 ,1e0 ", "[0.5, null, 1]", [0.5, None, 1], np.array([0.5, 0.8, 1])],
)
def test_thresholds_are_read(given):
    assert resolve_thresholds(given, DEFAULTS) == (0.5, 0.8, 1.0)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("0.5,0.5", "needs 3 numbers, one per exit, but has 2; the defaults are 0.9,0.8,0"),
        ("0.5,99,0", "threshold 2 must be a number from 0 to 1, not 99"),
        ("nan,0,0", "not nan"),
        ("0,0,-0.1", "threshold 3"),
        ("0,,0", "not ''"),
        ([True, 0, 0], "not True"),
        (["0.5", 0, 0], "not '0.5'"),
        ([10**400, 0, 0], "threshold 1"),
    ],
)
def test_bad_thresholds_name_the_cause(given, cause):
    with pytest.raises(ThresholdError, match=cause):
        resolve_thresholds(given, DEFAULTS)


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP"])
def test_lossless_files_give_their_pixels(kind, pixels):
    decoded = to_pixels(encode(pixels[0], kind, lossless=True), PREPROCESSING)
    np.testing.assert_array_equal(decoded, pixels[0])


@pytest.mark.parametrize("kind", [bytearray, memoryview])
def test_a_file_may_be_in_any_buffer(kind, pixels):
    np.testing.assert_array_equal(to_pixels(kind(encode(pixels[0])), PREPROCESSING), pixels[0])


def test_a_wide_image_is_cut_to_its_centre(pixels):
    wide = np.pad(pixels[0], ((0, 0), (30, 30), (0, 0)))
    np.testing.assert_array_equal(to_pixels(wide, PREPROCESSING), pixels[0])


def test_a_photo_is_turned_upright(pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = encode(np.rot90(pixels[0]).copy(), exif=exif)
    np.testing.assert_array_equal(to_pixels(sideways, PREPROCESSING), pixels[0])


def test_transparency_is_laid_on_white():
    assert (to_pixels(encode(Image.new("RGBA", (5, 5), (9, 9, 9, 0))), PREPROCESSING) == 255).all()


def test_16_bit_grey_keeps_its_shade():
    assert (to_pixels(encode(np.full((5, 5), 100 * 257, np.uint16)), PREPROCESSING) == 100).all()


def test_bad_images_name_the_cause(pixels, tmp_path):
    for source, cause in (
        (b"", "empty"),
        (b"hello", "not an image"),
        (encode(pixels[7])[:150], "cut short"),
        (tmp_path / "gone.png", "No such file"),
        (pixels[0] / 255, "must be uint8"),
    ):
        with pytest.raises(ImageError, match=cause):
            to_pixels(source, PREPROCESSING)
    with pytest.raises(ImageError, match="more than 100 pixels"):
        to_pixels(encode(pixels[0]), PREPROCESSING, max_pixels=100)


def test_folders_as_people_have_them(tmp_path):
    wanted = ["Dog/2024/b.JPG", "cat/a.png"]
    for name in (*wanted, ".DS_Store", "cat/._a.png", "cat/notes.txt", "__MACOSX/cat/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    found = find_images(tmp_path)
    assert found == [tmp_path / name for name in wanted]
    assert match_labels(class_folders(tmp_path, found), ["bird", "cat", "dog"]) == [2, 1]


def test_accents_match_however_they_are_stored_and_case_decides_only_if_it_must():
    assert match_labels(["cafe\u0301", "Crane", "crane"], ["crane", "Crane", "Caf\xe9"]) == [
        2,
        1,
        0,
    ]
    with pytest.raises(DfbnetError, match="more than one label"):
        match_labels(["CRANE"], ["crane", "Crane"])


def test_a_folder_that_matches_no_label_gets_suggestions():
    with pytest.raises(DfbnetError, match=r"'cats' matches no label.*nearest are cat"):
        match_labels(["cats"], ["bird", "cat"])
