"""nvImageCodec: JPEG files in, RGB images in a GPU's memory out."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from dfbnet.engines.backends.devices.driver import Card
from dfbnet.engines.backends.libraries import check_build
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import BackendError, first_line
from dfbnet.engines.images.jpeg import Jpeg

# Without it, nvJPEG repeats each colour sample, and is up to 79 levels away from libjpeg-turbo.
_OPTIONS = ":fancy_upsampling=1"
# Not its CPU back ends: what the GPU declines goes to our own decoders, with their limits.
_ON_THE_GPU = ("HW_GPU_ONLY", "GPU_ONLY", "HYBRID_CPU_GPU")
# For the part of the work that a GPU with no decoding hardware leaves to the host.
_MOST_THREADS = 4


class RgbImage(NamedTuple):
    """As it is stored, not yet upright."""

    address: int
    line_bytes: int
    # Its memory is freed with this, in the stream's order.
    owner: object


class Codec:
    def __init__(self, card: Card) -> None:
        library = import_nvimgcodec()
        check_build("nvImageCodec", library.__cuda_version__ // 1000, card)
        self.name = f"nvImageCodec {library.__version__}"
        self._decoder = library.Decoder(
            device_id=card.index,
            max_num_cpu_threads=min(usable_cores(), _MOST_THREADS),
            backends=[library.Backend(getattr(library.BackendKind, kind)) for kind in _ON_THE_GPU],
            options=_OPTIONS,
        )
        # The orientation is the one that Pillow read, which also looks in XMP.
        self._params = library.DecodeParams(
            apply_exif_orientation=False, color_spec=library.ColorSpec.SRGB
        )

    def decode(self, jpegs: Sequence[Jpeg], stream: int) -> list[RgbImage | None]:
        """They are ready for later work on the stream. None for a file that it declines."""
        files = [jpeg.content for jpeg in jpegs]
        images = self._decoder.decode(files, params=self._params, cuda_stream=stream)
        return [_checked(*pair) for pair in zip(jpegs, images, strict=True)]


@cache
def import_nvimgcodec() -> Any:
    # Else it prints a warning for each file that it declines.
    os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")
    try:
        with _without_stderr():
            return importlib.import_module("nvidia.nvimgcodec")
    except ImportError as error:
        raise BackendError(
            f"nvImageCodec did not load ({first_line(error)}); "
            "`pip install nvidia-nvimgcodec-cu13 nvidia-nvjpeg`"
        ) from error


@contextmanager
def _without_stderr() -> Iterator[None]:
    """As it loads, it asks for the libraries of formats that we never give it."""
    kept, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(nowhere)


def _checked(jpeg: Jpeg, image: Any) -> RgbImage | None:
    """The kernels trust the size in the header, so the library must have read the same."""
    if image is None:
        return None
    layout = image.__cuda_array_interface__
    if (tuple(layout["shape"]), layout["typestr"]) != ((jpeg.height, jpeg.width, 3), "|u1"):
        return None
    line_bytes = layout["strides"][0] if layout["strides"] else 3 * jpeg.width
    return RgbImage(layout["data"][0], line_bytes, image)
