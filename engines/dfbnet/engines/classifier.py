"""The Python interface."""

import os
import weakref
from collections.abc import Iterable
from itertools import islice
from typing import Self

from PIL import Image

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.decoder_pool import CHUNK
from dfbnet.engines.images.pixels import ImageSource, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.thresholds import Thresholds, ThresholdsLike

_ONE_IMAGE = (bytes, str, Image.Image)


class Classifier:
    """Classifies images with a bundle. Threads may share one, and then share batches."""

    def __init__(self, model: Model) -> None:
        """Use `Classifier.load`."""
        self._model = model
        self._close = weakref.finalize(self, model.chain.close)

    @classmethod
    def load(
        cls,
        bundle: str | os.PathLike[str],
        *,
        backend: str = "auto",
        device: DeviceChoice = None,
        threads: int | None = None,
        main_only: bool = False,
    ) -> Self:
        """Opens a bundle on a back end that reproduces its stored scores.

        `device` is a GPU's number or "cpu". `threads` counts only on a CPU.
        """
        return cls(
            Model.load(bundle, backend=backend, device=device, threads=threads, main_only=main_only)
        )

    @property
    def labels(self) -> tuple[str, ...]:
        return self._model.bundle.manifest.labels

    @property
    def thresholds(self) -> Thresholds:
        return self._model.thresholds

    @property
    def backend(self) -> str:
        return self._model.backend

    @property
    def device(self) -> str:
        return self._model.device

    def classify(
        self, images: Iterable[ImageSource], thresholds: ThresholdsLike = None
    ) -> list[Prediction]:
        """One answer per image, in order.

        An image is encoded bytes, a path, a Pillow image, or a uint8 (height, width, 3) array.
        """
        if isinstance(images, _ONE_IMAGE):
            raise TypeError("classify takes a list of images; write [image] for one")
        model = self._model
        resolved = model.resolve(thresholds)
        preprocessing, resize = model.bundle.manifest.preprocessing, RESIZERS[model.resizing]
        predictions: list[Prediction] = []
        remaining = iter(images)
        while True:
            pixels = []
            try:
                for image in islice(remaining, CHUNK):
                    pixels.append(to_pixels(image, preprocessing, resize=resize))
            except ImageError as error:
                raise type(error)(f"images[{len(predictions) + len(pixels)}]: {error}") from error
            rows = model.chain.complete(pixels, [resolved] * len(pixels))
            predictions += map(model.predict, rows)
            if len(pixels) < CHUNK:
                return predictions

    def close(self) -> None:
        """Frees the device's memory now, where garbage collection would do it later."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
