"""The Python interface."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.budget.auditor import Auditor, route_of
from dfbnet.engines.budget.info import budget_info
from dfbnet.engines.errors import ImageError, ScoreError
from dfbnet.engines.images.decoder_pool import CHUNK
from dfbnet.engines.images.decoding import MAX_PIXELS, decode
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.images.normalised import from_normalised
from dfbnet.engines.images.pixels import ImageSource, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.image_stream import Input
from dfbnet.engines.runtime.row import ImageRow, Route, Routing
from dfbnet.engines.runtime.task import Scores, to_logits
from dfbnet.engines.runtime.thresholds import Thresholds, ThresholdsLike, parse_thresholds

_ONE_IMAGE = (bytes, str, Image.Image)


class Classifier:
    """Classifies images with a bundle. Threads may share one, and then share batches."""

    def __init__(self, model: Model, auditor: Auditor | None = None) -> None:
        """Use `Classifier.load`."""
        self._model, self._auditor = model, auditor
        self._close = weakref.finalize(self, _close, model, auditor)

    @classmethod
    def load(
        cls,
        bundle: str | os.PathLike[str],
        *,
        backend: str = "auto",
        device: DeviceChoice = None,
        threads: int | None = None,
        main_only: bool = False,
        decode_on: DecodeOn = "auto",
        fixed_thresholds: bool = False,
    ) -> Self:
        """Opens a bundle on a back end that reproduces its stored scores.

        `device` is a GPU's number or "cpu". `threads` counts only on a CPU. `decode_on` says where
        `stream` decodes JPEGs: with "auto", on the GPU too whenever the CPU's cores are busy.

        Exits that were added to a model, or certified, run under an error budget, which audits some
        images at random and moves the thresholds. `fixed_thresholds` turns that bound off.
        """
        model = Model.load(
            bundle,
            backend=backend,
            device=device,
            threads=threads,
            main_only=main_only,
            decode_on=decode_on,
        )
        return cls(model, None if fixed_thresholds else Auditor.by_default(model, "local"))

    @property
    def labels(self) -> tuple[str, ...]:
        return self._model.bundle.manifest.labels

    @property
    def thresholds(self) -> Thresholds:
        """The thresholds that the next image would get."""
        return self._auditor.route().thresholds if self._auditor else self._model.thresholds

    @property
    def error_budget(self) -> dict[str, Any] | None:
        """What a server shows as `steering` in `/model`. None if no budget holds a bound."""
        info = self._auditor and budget_info(self._auditor)
        return info.model_dump() if info else None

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
        _require_many(images, "classify")
        model, next_route = self._model, self._routing(thresholds)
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
            route = next_route()
            rows = model.chain.complete(pixels, [route.thresholds] * len(pixels), route.on_answer)
            predictions += map(self._predict, rows)
            if len(pixels) < CHUNK:
                return predictions

    def logits(self, images: ArrayLike, thresholds: ThresholdsLike = None) -> Scores:
        """Stands in for the model's `forward`: a batch of normalised NCHW images to logits.

        Their softmax, or their sigmoids, are the probabilities of the exit that answered. For a
        filter they are its raw outputs, side by side, and NaN for an image that left early.
        """
        manifest, batch = self._model.bundle.manifest, np.asarray(images)
        height, width, channels = manifest.preprocessing.shape
        if batch.shape[1:] != (channels, height, width) or batch.dtype.kind != "f":
            raise ImageError(
                f"logits takes floats of shape (N, {channels}, {height}, {width}), "
                f"not {batch.dtype} of shape {batch.shape}"
            )
        pixels = []
        try:
            for image in batch:
                pixels.append(from_normalised(image, manifest.preprocessing, channels_last=False))
        except ImageError as error:
            raise ImageError(f"images[{len(pixels)}]: {error}") from error
        scores = [answer.scores for answer in self.classify(pixels, thresholds)]
        rows = np.array(scores, np.float32).reshape(-1, manifest.score_count)
        return to_logits(rows, manifest.task).astype(np.float32)

    def stream(
        self, images: Iterable[ImageSource], thresholds: ThresholdsLike = None
    ) -> Iterator[Prediction | ImageError | ScoreError]:
        """Like `classify`, for any number of images. An error takes the place of a bad one.

        It reads ahead of the answers, by up to a few thousand images, and decodes on all cores.
        """
        _require_many(images, "stream")
        return self._answers(images, self._routing(thresholds))

    def _routing(self, thresholds: ThresholdsLike) -> Callable[[], Route]:
        """Invalid thresholds raise now, not when the first image runs."""
        own = None if thresholds is None else parse_thresholds(thresholds, self._model.thresholds)
        return partial(route_of, self._model, self._auditor, own)

    def _predict(self, row: ImageRow) -> Prediction:
        return self._model.predict(row, has_budget=self._auditor is not None)

    def _answers(
        self, images: Iterable[ImageSource], routing: Routing
    ) -> Iterator[Prediction | ImageError | ScoreError]:
        for row in self._model.run_files(map(_copied, images), routing):
            if isinstance(row.result, ImageError | ScoreError):
                yield row.result
            else:
                yield self._predict(row)

    def close(self) -> None:
        """Frees the device's memory now, where garbage collection would do it later."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(model: Model, auditor: Auditor | None) -> None:
    model.close()
    if auditor:
        auditor.close()


def _require_many(images: Iterable[ImageSource], method: str) -> None:
    if isinstance(images, _ONE_IMAGE):
        raise TypeError(f"{method} takes a list of images; write [image] for one")


def _copied(image: ImageSource) -> Input:
    """Copies the image: a generator may reuse its buffer or close its file before decoding."""
    if isinstance(image, np.ndarray):
        return image.copy()
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        try:
            upright = decode(image, 0, MAX_PIXELS).copy()
        except ImageError as error:
            return error.bare()
        # Otherwise its EXIF orientation would be applied a second time.
        upright.info = {}
        return upright
    return image
