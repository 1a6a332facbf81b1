"""What every peer serves: a bundle's main stream, with dfbnet's runtime and preprocessing.

A peer's arguments are the bundle, the port, its number of worker processes and its batch size.
"""

import sys
from typing import Any

import numpy as np

from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.images.pixels import Pixels, to_pixels

BATCH_WAIT_MS = 2


def arguments() -> tuple[str, int, int, int]:
    bundle, port, workers, batch = sys.argv[1:5]
    return bundle, int(port), int(workers), int(batch)


class MainStream:
    def __init__(self) -> None:
        bundle = Bundle.open(arguments()[0])
        self._manifest = bundle.manifest
        file = self._manifest.main_stream.file_for(on_cpu=True)
        self._session = cpu_session(bundle.path(file), threads=1)

    def decode(self, content: bytes) -> Pixels:
        return to_pixels(content, self._manifest.preprocessing)

    def answer(self, images: list[Pixels]) -> list[dict[str, Any]]:
        (scores,) = self._session.run(None, {"pixels": np.stack(images)})
        labels = self._manifest.labels
        return [{"label": labels[row.argmax()], "confidence": float(row.max())} for row in scores]
