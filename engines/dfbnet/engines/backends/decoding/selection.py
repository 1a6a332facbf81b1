"""Whether a chain gets a decoder on its GPU. It must first reproduce the CPU's pixels."""

import logging
from importlib import resources
from typing import get_args

import numpy as np

from dfbnet.engines.backends.decoding.gpu_decoder import GpuDecoder
from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.errors import BackendError, first_line
from dfbnet.engines.images.jpeg import DecodeOn, for_gpu
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.runtime.chain import Chain

log = logging.getLogger(__name__)

# Drawn by benchmarks/probe_jpegs.py: each sampling of colour, grey, a turned one and a large one.
PROBES = resources.files(__package__) / "probes"
# In levels of 255, at any pixel. Two sound decoders differ by 3, which a filter may sharpen.
TOLERANCE = 6


def check_decode_on(decode_on: str) -> None:
    if decode_on not in get_args(DecodeOn):
        raise BackendError(f"decode_on must be auto, cpu or gpu, not {decode_on!r}")


def add_decoder(
    chain: Chain, recipe: Preprocessing, decode_on: DecodeOn, objection: str | None = None
) -> DecodeOn:
    """Returns where its JPEGs will be decoded. What was asked for by name has no fallback.

    An `objection` is the caller's reason to stay on the CPU.
    """
    device = chain.workspace.device
    if decode_on == "cpu" or (decode_on == "auto" and device.gpu is None):
        return "cpu"
    try:
        if not isinstance(device, CudaDevice):
            raise BackendError("the model runs on the CPU")
        if objection:
            raise BackendError(objection)
        chain.decoder = _probed(GpuDecoder(device, recipe), recipe)
    except Exception as error:  # Each library has its own types, and none is documented.
        if decode_on == "gpu":
            raise BackendError(f"cannot decode on the GPU: {first_line(error)}") from error
        level = logging.INFO if objection else logging.WARNING
        log.log(level, "Decoding stays on the CPU: %s", first_line(error))
        return "cpu"
    when = "" if decode_on == "gpu" else ", whenever the CPU's cores fall behind"
    log.info("JPEGs are decoded on %s%s", device.name, when)
    return decode_on


def _probed(decoder: GpuDecoder, recipe: Preprocessing) -> GpuDecoder:
    try:
        for probe in sorted(PROBES.iterdir(), key=lambda file: file.name):
            jpeg = for_gpu(content := probe.read_bytes(), recipe)
            # Twice in one batch, so that a second image's place is tried too.
            for image in decoder.decode([jpeg] * 2) if jpeg else [None]:
                if image is None:
                    raise BackendError(
                        f"nvImageCodec declined the probe {probe.name}; it needs nvidia-nvjpeg, "
                        "and says more with PYNVIMGCODEC_VERBOSITY=2"
                    )
                pixels = decoder.read(image).astype(np.int16)
                if (gap := abs(pixels - to_pixels(content, recipe)).max()) > TOLERANCE:
                    raise BackendError(
                        f"the GPU's pixels for the probe {probe.name} are {gap} levels away from "
                        f"the CPU's, and {TOLERANCE} are allowed"
                    )
    except BaseException:
        decoder.close()
        raise
    return decoder
