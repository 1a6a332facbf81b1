"""Crops and padding, against the code that each kind of model is published with."""

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import transforms as timms
from torchvision.transforms import functional

from dfbnet.engines.bundle.geometry_steps import format_steps, parse_colour, parse_steps
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.images.framing import frame, size_of
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.resizing import resize_quickly
from helpers import encode

BICUBIC = Image.Resampling.BICUBIC
_RANDOM = np.random.default_rng(0)
IMAGES = [
    Image.fromarray(_RANDOM.integers(0, 256, (height, width, 3), np.uint8))
    for width, height in ((32, 32), (97, 64), (61, 150), (20, 13), (90, 1500))
]


def with_steps(steps, **fields):
    fields = {"size": 32, "mean": (0, 0, 0), "std": (1, 1, 1), "squash": True} | fields
    return Preprocessing(steps=parse_steps(steps), **fields)


def as_wd14(image):
    square = Image.new("RGB", (side := max(image.size), side), "white")
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square.resize((32, 32), BICUBIC)


def as_speciesnet(image):
    height = max(int(image.height * 0.7), image.height - 400)
    band = functional.center_crop(functional.pil_to_tensor(image).float(), [height, image.width])
    return torch.round(functional.resize(band, [32, 32], antialias=False)).permute(1, 2, 0)


def as_timms_border(image):
    fitted = timms.ResizeKeepRatio(36, longest=1, interpolation="bicubic")(image)
    return timms.CenterCropOrPad(32, fill=(124, 116, 104))(fitted)


def cropped_first(image):
    return functional.center_crop(image, int(0.9 * min(image.size))).resize((32, 32), BICUBIC)


@pytest.mark.parametrize(
    ("theirs", "ours", "levels"),
    [
        (as_wd14, with_steps("pad=white"), 0),
        (as_speciesnet, with_steps("crop-height=0.7,400", interpolation="opencv-linear"), 1),
        (as_timms_border, with_steps("letterbox=124,116,104", resize=36), 0),
        (cropped_first, with_steps("crop-square=0.9"), 0),
    ],
)
def test_the_pixels_are_those_of_the_models_own_code(theirs, ours, levels):
    for image in IMAGES:
        expected = np.asarray(theirs(image)).astype(int)
        assert abs(to_pixels(image, ours) - expected).max() <= levels
        assert abs(to_pixels(image, ours, resize=resize_quickly) - expected).mean() <= 1


def test_a_limit_in_pixels_is_of_the_whole_jpeg():
    levels = np.linspace(0, 255, 2000)[:, None].repeat(1600, 1).astype(np.uint8)
    pixels = to_pixels(encode(Image.fromarray(levels), "JPEG"), with_steps("crop-height=0.5,400"))
    assert pixels[0, 0, 0] == pytest.approx(255 * (200 + 25) / 2000, abs=2)


def test_grey_is_padded_with_the_colours_brightness():
    pixels = to_pixels(IMAGES[2], with_steps("pad=red", channels="grey"))
    assert pixels[:, 0, 0].tolist() == [76] * 32


@pytest.mark.parametrize("size", [(1, 60_000), (3000, 2), (12_000, 5000)])
def test_padding_never_takes_more_memory_than_an_image_may(size):
    assert size_of(frame(size, with_steps("pad=white")).window) == size
    if min(size) < 10:
        pixels = to_pixels(Image.new("RGB", size), with_steps("pad=white"))
        assert (pixels.shape, (pixels == 0).sum()) == ((32, 32, 3), 32 * 3)


@pytest.mark.parametrize("text", ["none", "crop-height=0.7,400 crop-square=178 border=1,2,3"])
def test_steps_are_written_as_they_are_read_and_survive_json(text):
    stored = with_steps(text).model_dump_json()
    assert format_steps(Preprocessing.model_validate_json(stored).steps) == text
    assert ("steps" in stored) == (text != "none")


@pytest.mark.parametrize("text", ["white", "#fff", "255", "255,255,255", "(255, 255, 255)"])
def test_a_colour_as_people_write_it(text):
    assert parse_colour(text) == (255, 255, 255)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pad=256", "no colour"),
        ("pad", "no colour"),
        ("crop-height", "no step"),
        ("crop-width=0", "no step"),
        ("crop-width=nan", "no step"),
        ("trim=0.5", "no step"),
        ("pad=white crop-square", "must be the last"),
    ],
)
def test_a_bad_step_is_explained(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_steps(text)
