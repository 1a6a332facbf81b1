"""The `opencv-` interpolations give the pixels of OpenCV itself."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.images.pixels import to_pixels

LEVELS = {"mean": (0, 0, 0), "std": (1, 1, 1)}


@pytest.mark.parametrize(
    ("method", "most"), [("nearest", 0), ("linear", 0), ("cubic", 1), ("area", 1), ("lanczos4", 1)]
)
def test_any_size_to_any_other(method, most):
    random = np.random.default_rng(0)
    for case in range(60):
        height, width = map(int, random.integers(1, 40, 2))
        # OpenCV has paths of its own for whole ratios.
        sides = np.multiply((height, width), case) if 0 < case < 5 else random.integers(1, 99, 2)
        channels = "grey" if case % 3 else "rgb"
        source = random.integers(0, 256, (*sides, 3)[: 2 if channels == "grey" else 3], np.uint8)
        cut = {"size": height, "width": width, "squash": True, "channels": channels}
        preprocessing = Preprocessing(**cut, **LEVELS, interpolation=f"opencv-{method}")
        flag = getattr(cv2, f"INTER_{method.upper()}")
        theirs = cv2.resize(source, (width, height), interpolation=flag).reshape(
            preprocessing.shape
        )
        assert (
            abs(to_pixels(Image.fromarray(source), preprocessing) - theirs.astype(int)).max()
            <= most
        )


@pytest.mark.parametrize(("rounding", "width"), [("down", 53), ("nearest", 54)])
def test_a_large_jpeg_is_decoded_whole_and_then_cropped(rounding, width):
    noise = np.random.default_rng(0).integers(0, 256, (600, 805, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    cut = {"size": 32, "resize": 40, "resize_rounding": rounding, "crop_rounding": "down"}
    preprocessing = Preprocessing(**cut, **LEVELS, interpolation="opencv-linear")
    left = (width - 32) // 2
    theirs = cv2.resize(np.asarray(Image.open(file)), (width, 40))[4:36, left : left + 32]
    assert np.array_equal(to_pixels(file.getvalue(), preprocessing), theirs)


def test_so_is_one_for_pillows_nearest():
    noise = np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    preprocessing = Preprocessing(size=32, squash=True, interpolation="nearest", **LEVELS)
    theirs = Image.open(file).resize((32, 32), Image.NEAREST)
    assert np.array_equal(to_pixels(file.getvalue(), preprocessing), theirs)
