"""Whether a chain gets a decoder on its GPU. The decoder must first reproduce the CPU's pixels."""

import logging
from contextlib import ExitStack
from importlib import resources
from typing import get_args

import numpy as np

from dfbnet.engines.backends.decoding.codec import codec_name
from dfbnet.engines.backends.decoding.gpu_decoder import GpuDecoder
from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import BackendError, first_line
from dfbnet.engines.images.jpeg import DecodeOn, for_gpu
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.runtime.chain import Chain

log = logging.getLogger(__name__)

# Drawn by tests/draw_probe_jpegs.py: each chroma subsampling, grey, rotated and large.
PROBES = resources.files(__package__) / "probes"
# In levels of 255, at any pixel. Two correct decoders differ by 3, which a filter may sharpen.
TOLERANCE = 6


def check_decode_on(decode_on: str) -> None:
    if decode_on not in get_args(DecodeOn):
        raise BackendError(f"decode_on must be auto, cpu or gpu, not {decode_on!r}")


def add_decoder(
    chain: Chain,
    preprocessing: Preprocessing,
    decode_on: DecodeOn,
    certificate: Certificate | None = None,
) -> DecodeOn:
    """Returns where the chain's JPEGs will be decoded. An explicit choice has no fallback."""
    device = chain.workspace.device
    if decode_on == "cpu" or (decode_on == "auto" and device.gpu is None):
        return "cpu"
    try:
        if not isinstance(device, CudaDevice):
            raise BackendError("the model runs on the CPU")
        if certificate and certificate.decoder != (name := codec_name()):
            raise BackendError(
                f"the certificate does not cover {name}; `dfbnet calibrate` on this GPU proves it"
            )
        with ExitStack() as on_failure:
            on_failure.callback((decoder := GpuDecoder(device, preprocessing)).close)
            _probe_both_ways(decoder, preprocessing)
            on_failure.pop_all()
    except Exception as error:  # Each library has its own exceptions, and none is documented.
        if decode_on == "gpu":
            raise BackendError(f"cannot decode on the GPU: {first_line(error)}") from error
        log.warning("Decoding stays on the CPU: %s", first_line(error))
        return "cpu"
    chain.decoder, decoder.decoded, decoder.declined = decoder, 0, 0
    when = "" if decode_on == "gpu" else ", whenever the CPU's cores are busy"
    log.info("JPEGs are decoded on %s%s", device.name, when)
    return decode_on


def _probe_both_ways(decoder: GpuDecoder, preprocessing: Preprocessing) -> None:
    """Probes the CUDA decoder, which must pass, and then the hardware one, which is optional."""
    codec = decoder.codec
    has_hardware, codec.uses_hardware = codec.uses_hardware, False
    _probe(decoder, preprocessing)
    if has_hardware:
        codec.uses_hardware = True
        try:
            _probe(decoder, preprocessing)
        except BackendError as error:
            log.info("The GPU's decoding hardware is not used: %s", error)
            codec.uses_hardware = False


def _probe(decoder: GpuDecoder, preprocessing: Preprocessing) -> None:
    for probe in sorted(PROBES.iterdir(), key=lambda file: file.name):
        jpeg = for_gpu(content := probe.read_bytes(), preprocessing)
        # Twice in one batch, so that a second position is tested too.
        results = [
            decoder.read(image) for image in decoder.decode([jpeg] * 2 if jpeg else []) if image
        ]
        if len(results) < 2:
            raise BackendError(
                f"nvImageCodec declined the probe {probe.name}; it needs nvidia-nvjpeg, "
                "and says more with PYNVIMGCODEC_VERBOSITY=2"
            )
        gap = abs(np.array(results, np.int16) - to_pixels(content, preprocessing)).max()
        if gap > TOLERANCE:
            raise BackendError(
                f"the GPU's pixels for the probe {probe.name} are {gap} levels away from the "
                f"CPU's, and {TOLERANCE} are allowed"
            )
