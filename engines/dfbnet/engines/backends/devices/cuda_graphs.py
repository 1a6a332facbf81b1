"""CUDA graphs, which turn the many kernel launches of a segment into one. pycuda has none."""

import logging
import os
from contextlib import ExitStack, suppress
from typing import Any

from dfbnet.engines.backends.devices.bindings_driver import checked, import_bindings
from dfbnet.engines.errors import first_line
from dfbnet.engines.runtime.interfaces import Launch

log = logging.getLogger(__name__)

# The first run loads and chooses kernels. In the second, ONNX Runtime lays out its memory.
_WARM_UP_RUNS = 2


class GraphRecorder:
    def __init__(self, stream: int, resources: ExitStack) -> None:
        self._stream = stream
        self._resources = resources
        # Graphs can be turned off, to measure their gain or to rule them out as a fault.
        self._wanted = os.environ.get("DFBNET_CUDA_GRAPHS") != "0"
        self._refused: set[str] = set()
        self.is_capturing = False

    @property
    def recorded_all(self) -> bool:
        return self._wanted and not self._refused

    def record(self, launch: Launch, name: str) -> Launch:
        """A replay of what `launch` queues, or else `launch` itself. Addresses are baked in."""
        if not self._wanted or name in self._refused:
            return launch
        cuda = import_bindings()
        stream = cuda.CUstream(self._stream)
        for _ in range(_WARM_UP_RUNS):
            launch()
        checked(cuda.cuStreamSynchronize(stream))
        try:
            executable = self._capture(cuda, stream, launch)
        except Exception as error:  # The launch has just run, so it is the capture that failed.
            self._refused.add(name)
            reason = first_line(error)
            log.warning("%s runs without a CUDA graph, and so more slowly: %s", name, reason)
            # The capture's error may still be pending in the library, and fail one more launch.
            with suppress(Exception):
                launch()
            return launch
        self._resources.callback(cuda.cuGraphExecDestroy, executable)

        def replay() -> None:
            checked(cuda.cuGraphLaunch(executable, stream))

        return replay

    def _capture(self, cuda: Any, stream: Any, launch: Launch) -> Any:
        # Relaxed, so that other threads, which may be serving another model, are not disturbed.
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(cuda.cuStreamBeginCapture(stream, mode))
        self.is_capturing = True
        with ExitStack() as cleanup:
            try:
                launch()
            finally:
                self.is_capturing = False
                # A stream left capturing would refuse all later work.
                status, graph = cuda.cuStreamEndCapture(stream)
                if not status:
                    cleanup.callback(cuda.cuGraphDestroy, graph)
            return checked(cuda.cuGraphInstantiate(checked((status, graph)), 0))
