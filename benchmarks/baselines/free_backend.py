"""dfbnet with a back end that costs nothing: the most that the rest could feed a GPU."""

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
    """It is certain of the first class. The chain still copies the pixels in and the scores out."""

    def __init__(self, bundle: Bundle, graphs: Sequence[Graph], device: HostDevice) -> None:
        self._device = device

    def prepare(self, binding: Binding, batch: int) -> Launch:
        scores = self._device.arrays[binding.scores]
        scores[:] = np.eye(1, scores.shape[1])
        return lambda: None


def make_the_back_end_free() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    BACKENDS.update(dict.fromkeys(BACKENDS, "baselines.free_backend:FreeBackend"))
    patch.object(Probes, "verify").start()


if __name__ == "__main__":
    if sys.argv[1] != "classify":
        folder, port, _, _ = arguments()
        sys.argv[1:5] = ["serve", folder, "--host", "127.0.0.1", "--port", str(port), "--main-only"]
    make_the_back_end_free()
    main()
