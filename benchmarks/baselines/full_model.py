"""What every peer serves: a bundle's full model, with dfbnet's runtime and preprocessing.

A peer's arguments are the bundle, the port, its number of worker processes and its batch size.
"""

import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.resizing import resize_quickly

BATCH_WAIT_MS = 2


def arguments() -> tuple[str, int, int, int]:
    bundle, port, workers, batch = sys.argv[1:5]
    return bundle, int(port), int(workers), int(batch)


class PeerModel(ABC):
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    @abstractmethod
    def scores(self, images: list[Pixels]) -> Any: ...

    def decode(self, content: bytes) -> Pixels:
        return to_pixels(content, self.manifest.preprocessing, resize=resize_quickly)

    def answer(self, images: list[Pixels]) -> list[dict[str, Any]]:
        labels, scores = self.manifest.labels, self.scores(images)
        return [{"label": labels[row.argmax()], "confidence": float(row.max())} for row in scores]


class FullModel(PeerModel):
    def __init__(self, folder: str = "") -> None:
        bundle = Bundle.open(folder or arguments()[0])
        super().__init__(bundle.manifest)
        file = self.manifest.main_stream.file_for(on_cpu=True)
        self._session = cpu_session(bundle.path(file), threads=1)

    def scores(self, images: list[Pixels]) -> Any:
        return self._session.run(None, {"pixels": np.stack(images)})[0]
