"""dfbnet with a back end that costs nothing: the most that the rest could feed a GPU."""

import sys
from collections.abc import Sequence
from unittest.mock import patch

import numpy as np

from dfbnet.cli import main
from dfbnet.engines.backends.selection import BACKENDS
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import Graph
from dfbnet.engines.runtime.interfaces import Binding, Device, Launch
from dfbnet.engines.runtime.probes import Probes
from rivals.main_stream import arguments


class FreeBackend:
    """It is certain of the first class. The chain still copies the pixels in and the scores out."""

    def __init__(self, bundle: Bundle, graphs: Sequence[Graph], device: Device) -> None:
        self._device = device

    def prepare(self, binding: Binding, batch: int) -> Launch:
        certain = np.zeros((batch, *binding.scores.spec.shape), binding.scores.spec.dtype)
        certain[:, 0] = 1
        self._device.upload(binding.scores, list(certain), 0)
        return lambda: None


def make_the_back_end_free() -> None:
    BACKENDS.update(dict.fromkeys(BACKENDS, "rivals.free_backend:FreeBackend"))
    patch.object(Probes, "verify").start()


if __name__ == "__main__":
    if sys.argv[1] != "classify":
        folder, port, _, _ = arguments()
        sys.argv[1:5] = ["serve", folder, "--host", "127.0.0.1", "--port", str(port), "--main-only"]
    make_the_back_end_free()
    main()
