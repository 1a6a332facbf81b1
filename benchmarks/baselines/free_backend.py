"""dfbnet with a back end that takes no time, which shows the most that it could feed a GPU."""

import os
import sys
from collections.abc import Sequence
from unittest.mock import patch

import numpy as np

from baselines.full_model import arguments
from dfbnet.cli import main
from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.backends.selection import BACKENDS
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import Graph
from dfbnet.engines.runtime.interfaces import Binding, Launch
from dfbnet.engines.runtime.probes import Probes


class FreeBackend:
    """Always answers the first class. The chain still copies the pixels in and the scores out."""

    def __init__(self, bundle: Bundle, graphs: Sequence[Graph], device: HostDevice) -> None:
        self._device = device

    def prepare(self, binding: Binding, batch: int) -> Launch:
        scores = self._device.arrays[binding.scores]
        scores[:] = np.eye(1, scores.shape[1])
        return lambda: None


if __name__ == "__main__":
    if sys.argv[1] != "classify":
        folder, port, _, _ = arguments()
        sys.argv[1:5] = ["serve", folder, "--host", "127.0.0.1", "--port", str(port), "--main-only"]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    BACKENDS.update(dict.fromkeys(BACKENDS, "baselines.free_backend:FreeBackend"))
    patch.object(Probes, "verify").start()
    main()
