"""Runs a bundle before it is published. With TensorRT, that builds its engines."""

import logging
from collections.abc import Sequence

from dfbnet.engines.backends.devices.discovery import find_gpu, open_driver
from dfbnet.engines.backends.selection import DeviceChoice, candidates, open_chain
from dfbnet.engines.backends.tensorrt.library import NotInstalledError, import_tensorrt
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.errors import BackendError

log = logging.getLogger(__name__)


def places_to_run(
    backend: str, device: DeviceChoice, precision: Precision
) -> list[tuple[str, DeviceChoice]]:
    """Back ends and devices, best first."""
    best, gpu = candidates(backend, device)[0]
    if backend != "auto" or gpu is None:
        return [(best, "cpu" if gpu is None else gpu)]
    on_cpu: list[tuple[str, DeviceChoice]] = [("onnxruntime", "cpu")]
    try:
        import_tensorrt(find_gpu(open_driver(), gpu), precision)
    except BackendError as error:
        if not isinstance(error, NotInstalledError):
            log.warning("No engines are built: %s", error)
        return on_cpu
    return [(best, gpu), *on_cpu]


def run_once(bundle: Bundle, places: Sequence[tuple[str, DeviceChoice]]) -> str:
    """Returns the back end that reproduced the probes."""
    (backend, device), *others = places
    try:
        for graphs in (bundle.manifest.segments, (bundle.manifest.main_stream,)):
            open_chain(bundle, graphs, backend, device, threads=None)[1].close()
    except BackendError as error:
        if not others:
            raise
        log.warning("No engines are built: %s", error)
        return run_once(bundle, others)
    return backend
