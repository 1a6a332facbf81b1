"""nvImageCodec: JPEG files in, RGB images in a GPU's memory out."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

from dfbnet.engines.backends.devices.bindings_driver import import_bindings
from dfbnet.engines.backends.devices.driver import GpuProperties
from dfbnet.engines.backends.libraries import check_build
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import BackendError, first_line
from dfbnet.engines.images.jpeg import Jpeg

# Without this, nvJPEG repeats each chroma value, and is up to 79 levels away from libjpeg-turbo.
_OPTIONS = ":fancy_upsampling=1"
# Freed memory that the GPU's pool keeps. By default the pool releases it all at each wait.
_POOL_BYTES = 256 << 20
# For the part of the work that a GPU with no decoding hardware leaves to the host.
_MAX_THREADS = 4


class RgbImage(NamedTuple):
    """A decoded image in GPU memory, not yet upright."""

    address: int
    line_bytes: int
    # The memory is freed with this object, in stream order.
    owner: object


class Codec:
    def __init__(self, properties: GpuProperties) -> None:
        library = import_nvimgcodec()
        check_build("nvImageCodec", library.__cuda_version__ // 1000, properties)

        def decoder_on(kind: Any) -> Any:
            # One decoder per kind. If they share one, a batch that fails in hardware can crash the
            # fallback, and the first batch's size caps the hardware's share of all later batches.
            return library.Decoder(
                device_id=properties.index,
                max_num_cpu_threads=min(usable_cores(), _MAX_THREADS),
                backends=[library.Backend(kind)],
                options=_OPTIONS,
            )

        # Never its CPU back ends: what the GPU declines goes to our decoders, with their limits.
        self._in_cuda = decoder_on(library.BackendKind.HYBRID_CPU_GPU)
        self._in_hardware = None
        with suppress(RuntimeError):  # Not every GPU has it.
            self._in_hardware = decoder_on(library.BackendKind.HW_GPU_ONLY)
        self.uses_hardware = self._in_hardware is not None
        _keep_freed_memory(properties)
        # The orientation is the one that Pillow read, which also looks in XMP.
        self._params = library.DecodeParams(
            apply_exif_orientation=False, color_spec=library.ColorSpec.SRGB
        )

    def decode(self, jpegs: Sequence[Jpeg], stream: int) -> list[RgbImage | None]:
        """The images are ready for later work on the stream. None for a file that is declined."""
        images: list[RgbImage | None] = [None] * len(jpegs)
        for decoder in (self._in_hardware if self.uses_hardware else None, self._in_cuda):
            left = [place for place, image in enumerate(images) if image is None]
            if decoder is not None and left:
                files = [jpegs[place].content for place in left]
                decoded = decoder.decode(files, params=self._params, cuda_stream=stream)
                for place, image in zip(left, decoded, strict=True):
                    images[place] = _checked(jpegs[place], image)
        return images


def codec_name() -> str:
    return f"nvImageCodec {import_nvimgcodec().__version__}"


@cache
def import_nvimgcodec() -> Any:
    # By default it prints a warning for each file that it declines.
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
    """On import, nvImageCodec complains of missing libraries for formats that we never use."""
    kept, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(nowhere)


def _keep_freed_memory(properties: GpuProperties) -> None:
    """This affects only speed, so a failure is ignored."""
    cuda = import_bindings()
    threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    status, pool = cuda.cuDeviceGetDefaultMemPool(cuda.CUdevice(properties.index))
    if not status and int(cuda.cuMemPoolGetAttribute(pool, threshold)[1] or 0) < _POOL_BYTES:
        cuda.cuMemPoolSetAttribute(pool, threshold, cuda.cuuint64_t(_POOL_BYTES))


def _checked(jpeg: Jpeg, image: Any) -> RgbImage | None:
    """The kernels trust the size in the header, so the library must have read the same."""
    if image is None:
        return None
    layout = image.__cuda_array_interface__
    if (tuple(layout["shape"]), layout["typestr"]) != ((jpeg.height, jpeg.width, 3), "|u1"):
        return None
    line_bytes = layout["strides"][0] if layout["strides"] else 3 * jpeg.width
    return RgbImage(layout["data"][0], line_bytes, image)
