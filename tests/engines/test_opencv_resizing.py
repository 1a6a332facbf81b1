"""The `opencv-` interpolations give the pixels of `cv2.resize`, on one thread."""

import io
import subprocess
import sys
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.images.pixels import to_pixels
from helpers import PREPROCESSING, edit_manifest

LEVELS = {"mean": (0, 0, 0), "std": (1, 1, 1)}


@pytest.mark.parametrize("method", ["nearest", "linear", "cubic", "area", "lanczos4"])
def test_any_size_to_any_other(method):
    random = np.random.default_rng(0)
    for case in range(60):
        height, width = map(int, random.integers(1, 40, 2))
        # OpenCV has paths of its own for whole ratios.
        sides = np.multiply((height, width), case) if 0 < case < 5 else random.integers(1, 99, 2)
        channels = "grey" if case % 3 else "rgb"
        source = random.integers(0, 256, (*sides, 3)[: 2 if channels == "grey" else 3], np.uint8)
        cut = {"size": height, "width": width, "squash": True, "channels": channels}
        preprocessing = Preprocessing(**cut, **LEVELS, interpolation=f"opencv-{method}")
        interpolation = getattr(cv2, f"INTER_{method.upper()}")
        theirs = cv2.resize(source, (width, height), interpolation=interpolation)
        ours = to_pixels(Image.fromarray(source), preprocessing)
        assert np.array_equal(ours, theirs.reshape(preprocessing.shape))


@pytest.mark.parametrize(("rounding", "width"), [("down", 53), ("nearest", 54)])
def test_a_large_jpeg_is_decoded_whole_and_then_cropped(rounding, width):
    noise = np.random.default_rng(0).integers(0, 256, (600, 805, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    cut = {"size": 32, "resize": 40, "resize_rounding": rounding, "crop_rounding": "down"}
    preprocessing = Preprocessing(**cut, **LEVELS, interpolation="opencv-linear")
    left = (width - 32) // 2
    theirs = cv2.resize(np.asarray(Image.open(file)), (width, 40))[4:36, left : left + 32]
    assert np.array_equal(to_pixels(file.getvalue(), preprocessing), theirs)


def test_a_large_jpeg_is_decoded_whole_for_pillows_nearest_too():
    noise = np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    preprocessing = Preprocessing(size=32, squash=True, interpolation="nearest", **LEVELS)
    theirs = Image.open(file).resize((32, 32), Image.NEAREST)
    assert np.array_equal(to_pixels(file.getvalue(), preprocessing), theirs)


@pytest.mark.parametrize("is_tall", [False, True])
def test_a_strip_gives_its_middle_and_is_not_enlarged_whole(is_tall):
    strip = np.random.default_rng(0).integers(0, 256, (2, 2000, 3), np.uint8)
    strip, middle = (a.swapaxes(0, 1) if is_tall else a for a in (strip, strip[:, 990:1010]))
    preprocessing = Preprocessing(size=224, resize=256, interpolation="opencv-linear", **LEVELS)
    tracemalloc.start()
    try:
        pixels = to_pixels(strip, preprocessing)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert np.array_equal(pixels, to_pixels(middle, preprocessing))


def test_a_model_that_needs_opencv_does_not_load_without_it(own_bundle, pixels, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with Classifier.load(own_bundle) as classifier:
        classifier.classify([Image.fromarray(pixels[0]).resize((50, 40))])
    changed = PREPROCESSING.model_dump() | {"interpolation": "opencv-linear"}
    edit_manifest(own_bundle, preprocessing=changed)
    with pytest.raises(DfbnetError, match="pip install opencv-python-headless"):
        Classifier.load(own_bundle)


THREADS = """
from PIL import Image
from dfbnet.engines.images.resizing import import_opencv, resize_with_opencv
from dfbnet.engines.terminal import run_program

def main():
    resize_with_opencv(Image.new("RGB", (9, 9)), (5, 5), "opencv-cubic", (0, 0, 5, 5))
    print(import_opencv().getNumThreads())
"""


@pytest.mark.parametrize(
    ("program", "threads"),
    [("run_program(main)", 1), ("import cv2; cv2.setNumThreads(3); main()", 3)],
)
def test_a_command_uses_one_thread_and_a_caller_keeps_its_setting(program, threads, monkeypatch):
    monkeypatch.delenv("OPENCV_FOR_THREADS_NUM", raising=False)
    assert int(subprocess.check_output([sys.executable, "-c", THREADS + program])) == threads
