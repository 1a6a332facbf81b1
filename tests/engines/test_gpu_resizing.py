"""The GPU's pixels against the CPU's, from the real nvImageCodec and our own kernels' source."""

import io
from contextlib import closing, contextmanager
from typing import get_args

import numpy as np
import pytest
from PIL import ExifTags, Image

from dfbnet.engines.backends.decoding import gpu_resizer
from dfbnet.engines.backends.decoding.gpu_decoder import GpuDecoder
from dfbnet.engines.backends.decoding.selection import PROBES, TOLERANCE
from dfbnet.engines.backends.devices import kernels
from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.driver import GpuProperties
from dfbnet.engines.bundle.geometry_steps import parse_steps
from dfbnet.engines.bundle.model_metadata import Interpolation, Preprocessing
from dfbnet.engines.images import framing
from dfbnet.engines.images.jpeg import for_gpu
from dfbnet.engines.images.pixels import to_pixels
from helpers import CAT
from standin import can_decode

pytestmark = can_decode


@pytest.fixture
def driver_library():
    return "cuda-bindings"


def preprocessing_of(**fields):
    return Preprocessing(mean=(0, 0, 0), std=(1, 1, 1), **fields)


def jpeg_of(image, orientation=1, **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(file, "JPEG", exif=exif, **{"quality": 90} | options)
    return file.getvalue()


def noise(random, width, height):
    return Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))


@contextmanager
def decoder_for(preprocessing):
    with closing(device := CudaDevice(0)):
        yield GpuDecoder(device, preprocessing)


def gaps(preprocessing, files):
    """For each file, the largest distance from the CPU's pixels, in levels."""
    with decoder_for(preprocessing) as decoder:
        images = decoder.decode([for_gpu(file, preprocessing) for file in files])
        pixels = [decoder.read(image).astype(int) for image in images]
    return [
        abs(own - to_pixels(file, preprocessing)).max()
        for own, file in zip(pixels, files, strict=True)
    ]


@pytest.fixture
def width_first(monkeypatch):
    """Which of its passes Pillow takes first, for a tall image, depends on its version."""
    resize = Image.Image.resize

    def in_two_steps(image, size, method, box=None):
        left, top, right, bottom = box or (0, 0, *image.size)
        image = resize(image, (size[0], image.height), method, (left, 0, right, image.height))
        return resize(image, size, method, (0, top, size[0], bottom))

    monkeypatch.setattr(Image.Image, "resize", in_two_steps)


@pytest.mark.parametrize("method", get_args(Interpolation))
def test_every_preprocessing_and_orientation_gives_the_cpus_pixels(gpu, width_first, method):
    random = np.random.default_rng(0)
    for _ in range(12):
        size, width = random.integers(20, 40, 2).tolist()
        preprocessing = preprocessing_of(
            size=size,
            width=random.choice([None, width]),
            resize=random.choice([None, size, size + 9]),
            squash=random.random() < 0.3,
            interpolation=method,
            channels=random.choice(["rgb", "bgr", "grey"]),
            resize_rounding=random.choice(["nearest", "down"]),
            crop_rounding=random.choice(["nearest", "down"]),
        )
        # A shorter side under 120 is never decoded at a smaller size. One image is a strip.
        sides = [*random.integers(12, 120, (6, 2)).tolist(), (20, 300), preprocessing.cut[::-1]]
        files = [jpeg_of(noise(random, *own), n) for n, own in enumerate(sides, 1)]
        assert max(gaps(preprocessing, files)) <= method.startswith("opencv"), preprocessing


@pytest.mark.parametrize("method", get_args(Interpolation))
def test_every_step_gives_the_cpus_pixels(gpu, width_first, method):
    random = np.random.default_rng(0)
    for steps, resize in {
        "pad=white": None,
        "crop-height=0.7,20 pad=10,200,90": 37,
        "crop-square=0.8": 28,
        "crop-width=30 letterbox=114,20,250": None,
        "border=red": 19,
    }.items():
        preprocessing = preprocessing_of(
            size=28,
            width=random.choice([None, 35]),
            resize=resize,
            steps=parse_steps(steps),
            interpolation=method,
            channels=random.choice(["rgb", "grey"]),
        )
        sides = [*random.integers(12, 110, (6, 2)).tolist(), (20, 300), preprocessing.cut[::-1]]
        files = [jpeg_of(noise(random, *own), n) for n, own in enumerate(sides, 1)]
        assert max(gaps(preprocessing, files)) <= method.startswith("opencv"), preprocessing


def test_a_strip_is_trimmed_for_opencv_as_on_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr(framing, "_MAX_OPENCV_SIDE", 100)
    random = np.random.default_rng(0)
    files = [jpeg_of(noise(random, 13, 201), orientation) for orientation in (1, 6)]
    assert max(gaps(preprocessing_of(size=28, resize=32, interpolation="opencv-cubic"), files)) <= 1


@pytest.mark.parametrize(("side", "reduction"), [(203, 2), (395, 4), (771, 8)])
@pytest.mark.parametrize("steps", ["none", "pad=white"])
def test_a_large_jpeg_is_framed_as_the_cpus_smaller_decoding_is(gpu, side, reduction, steps):
    preprocessing = preprocessing_of(size=28, resize=32, steps=parse_steps(steps))
    photo = Image.open(CAT).convert("RGB")
    files = [jpeg_of(photo.resize((side + 70, side)), orientation) for orientation in range(1, 9)]
    assert {for_gpu(file, preprocessing).reduction for file in files} == {reduction}
    assert max(gaps(preprocessing, files)) <= 2


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos", "opencv-linear"])
@pytest.mark.parametrize("size", [12, 32, 64, 224, 384])
def test_a_correct_decoder_leaves_a_margin_on_the_probes_for_another_rounding(gpu, size, method):
    files = [probe.read_bytes() for probe in PROBES.iterdir()]
    assert max(gaps(preprocessing_of(size=size, interpolation=method), files)) <= TOLERANCE / 2


def test_a_batch_that_outgrows_a_buffer_is_split(gpu, monkeypatch):
    random, preprocessing = np.random.default_rng(0), preprocessing_of(size=32)
    files = [jpeg_of(noise(random, 60 + n, 50)) for n in range(12)]
    for limits in (
        {"MAX_GPU_PIXELS": 9000},
        {"_TABLE_BYTES": 9000},
        {"_LINE_BYTES": 0, "MAX_GPU_SIDE": 120},
    ):
        with monkeypatch.context() as patch:
            for name, limit in limits.items():
                patch.setattr(gpu_resizer, name, limit)
            gpu.forget()
            assert max(gaps(preprocessing, files)) == 0
            assert 2 < len(gpu.kernel_launches) <= 12


def test_only_files_on_which_the_decoders_must_agree_go_to_the_gpu():
    preprocessing, image = preprocessing_of(size=32), noise(np.random.default_rng(0), 64, 48)
    valid = jpeg_of(image)
    assert for_gpu(valid, preprocessing, max_pixels=64 * 48)
    assert not for_gpu(valid, preprocessing, max_pixels=64 * 48 - 1)
    # Phones append a depth map or a film.
    assert for_gpu(valid + b"and more", preprocessing).content == valid
    assert for_gpu(jpeg_of(image, restart_marker_rows=1), preprocessing)
    others = {
        "cut short": valid[:-200],
        "no header": valid[:20] + valid[-2:],
        "cut, and then another": valid[:-200] + valid,
        "a marker in its scan": valid[:-200] + b"\xff\xc0" + valid[-200:],
        "no scan": valid[: valid.index(b"\xff\xda") + 14] + valid[-2:],
        "no quantisers": valid.replace(b"\xff\xdb", b"\xff\xfe"),
        "lossless": valid.replace(b"\xff\xc0", b"\xff\xc3"),
        "progressive": jpeg_of(image, progressive=True),
        "CMYK": jpeg_of(image.convert("CMYK")),
        "stored as RGB": jpeg_of(image, keep_rgb=True),
        "a long strip": jpeg_of(image.resize((1700, 100))),
        "a PNG": CAT.read_bytes(),
        "empty": b"",
    }
    assert [name for name, file in others.items() if for_gpu(file, preprocessing)] == []


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_nvrtc_compiles_the_kernels_for_each_gpu(capability):
    assert b".text.resize_down" in kernels._compiled(GpuProperties(0, "GPU", capability, (13, 0)))
