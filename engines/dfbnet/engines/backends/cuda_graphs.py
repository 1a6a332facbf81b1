"""CUDA graphs, which turn the many kernel launches of a segment into one."""

import importlib
import os
from typing import Any

from dfbnet.engines.backends.cuda import CudaDevice
from dfbnet.engines.backends.interfaces import Launch
from dfbnet.engines.errors import BackendError


def graphs_wanted() -> bool:
    """They can be turned off, to measure what they gain or to rule them out as a fault."""
    return os.environ.get("DFBNET_CUDA_GRAPHS") != "0"


def capture(device: CudaDevice, enqueue: Launch) -> Launch:
    """Records what `enqueue` puts on the device's stream. Shapes and addresses are baked in."""
    # pycuda has no graphs.
    driver = importlib.import_module("cuda.bindings.driver")
    stream = driver.CUstream(device.stream_handle)

    # A first run allocates and loads kernels, which must not be part of the recording.
    enqueue()
    device.synchronize()

    # Relaxed, so that other threads, which may be serving another model, are not disturbed.
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    _checked(driver.cuStreamBeginCapture(stream, mode))
    try:
        enqueue()
    finally:
        # A stream left capturing would refuse all later work.
        ended = driver.cuStreamEndCapture(stream)
    graph = _checked(ended)
    try:
        executable = _checked(driver.cuGraphInstantiate(graph, 0))
    finally:
        driver.cuGraphDestroy(graph)
    device.resources.callback(driver.cuGraphExecDestroy, executable)

    def replay() -> None:
        _checked(driver.cuGraphLaunch(executable, stream))

    return replay


def _checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns (status, value) and never raises."""
    if result[0]:
        raise BackendError(f"a CUDA graph call failed with {result[0].name}")
    return result[-1]
