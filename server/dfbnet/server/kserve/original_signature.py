"""A bundle under the name and tensors of the model that it replaces: `--triton-config`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.task import to_logits
from dfbnet.engines.triton_config import TensorInfo, TritonConfig
from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.core.inputs import Image
from dfbnet.server.kserve.messages import Input, Output, read_values
from dfbnet.server.kserve.signature import Signature, check_tensor

_FLOATS = {"FP32": np.float32, "FP16": np.float16}
# In levels of 255. It covers a mean or a deviation that a client has rounded.
_OVERSHOOT = 2
# The mean distance of whole levels from a whole number, at most, even in fp16. Others have 0.25.
_ROUNDING = 0.1
_CHANNELS_FIRST = {"FORMAT_NCHW": (True,), "FORMAT_NHWC": (False,)}


class OriginalSignature(Signature):
    """The bundle's own tensors still work by name, so a client can also ask for `exit`."""

    def __init__(self, manifest: Manifest, config: TritonConfig, gives_logits: bool) -> None:
        super().__init__(manifest)
        self.name, self.max_batch_size = config.name, config.max_batch_size
        self._config = config
        self._gives_logits = gives_logits
        self._channels_first, self._input = self._fit_input()
        self._output_row = self._fit_output()
        self.inputs, self.outputs = [self._input], [config.output]
        self._output_names.add(config.output.name)

    def config(self) -> dict[str, Any]:
        described = super().config()
        described["input"][0]["format"] = self._config.input_format
        return described

    def count_images(self, tensor: Input) -> int:
        if tensor.name != self._input.name:
            return super().count_images(tensor)
        check_tensor(self._input, tensor)
        return tensor.shape[0] if len(tensor.shape) == 4 else 1

    def is_slow_to_read(self, tensor: Input) -> bool:
        return tensor.name == self._input.name or super().is_slow_to_read(tensor)

    def read_images(self, tensor: Input, binary: bytes) -> list[Image]:
        if tensor.name != self._input.name:
            return super().read_images(tensor, binary)
        images = np.asarray(read_values(tensor, binary)).reshape(-1, *tensor.shape[-3:])
        planes = images if self._channels_first else images.transpose(0, 3, 1, 2)
        return [self._to_pixels(index, image) for index, image in enumerate(planes)]

    def output_values(self, output: Output, answers: Sequence[Prediction]) -> NDArray[Any]:
        declared, count = self._config.output, output.parameters.classification
        if output.name != declared.name:
            return super().output_values(output, answers)
        scores = self._probabilities(answers)
        if self._gives_logits:
            scores = to_logits(scores, self.manifest.task).astype(np.float32)
        is_unbatched = len(self._input.shape) == 3 and len(answers) == 1
        if count:
            ranked = self._ranked(scores, count)
            return ranked[0] if len(answers) == 1 and not self.max_batch_size else ranked
        row = [scores.shape[1] if size == -1 else size for size in self._output_row]
        shape = row if is_unbatched else [len(answers), *row]
        return scores.astype(_FLOATS[declared.datatype]).reshape(shape)

    def _to_pixels(self, index: int, planes: NDArray[Any]) -> Pixels:
        """Undoes the normalisation, which the bundle's first segment does again."""
        recipe = self.manifest.preprocessing
        planes = planes[::-1] if recipe.channels == "bgr" else planes
        mean, std = (
            255 * np.array(values[: len(planes)], np.float32)[:, None, None]
            for values in (recipe.mean, recipe.std)
        )
        with np.errstate(over="ignore"):
            levels = planes * std + mean
        # Not-a-number fails every comparison.
        fits = levels.min() >= -_OVERSHOOT and levels.max() <= 255 + _OVERSHOOT
        is_only_scaled = 0 <= planes.min() < planes.max() <= 1 and _is_whole(
            np.float32(255) * planes
        )
        if not fits or (is_only_scaled and not _is_whole(levels)):
            raise BadRequestError(
                f"image {index} of {self._input.name!r} has values from {planes.min():.3g} to "
                f"{planes.max():.3g}, which were not made by this model's recipe: "
                f"(pixel / 255 - {recipe.mean}) / {recipe.std}"
            )
        return np.ascontiguousarray(np.rint(levels).clip(0, 255).transpose(1, 2, 0), np.uint8)

    def _fit_input(self) -> tuple[bool, TensorInfo]:
        """Whether the channels come first, and the tensor with the model's size filled in."""
        declared = self._config.input
        height, width, channels = self.manifest.preprocessing.shape
        if declared.datatype in _FLOATS and len(declared.shape) in (3, 4):
            for first in _CHANNELS_FIRST.get(self._config.input_format, (True, False)):
                image = (channels, height, width) if first else (height, width, channels)
                if all(a in (-1, b) for a, b in zip(declared.shape[-3:], image, strict=True)):
                    return first, declared._replace(shape=(*declared.shape[:-3], *image))
        raise DfbnetError(
            f"{self._config.path} has the input {declared.datatype} {[*declared.shape]}, and "
            f"{self.manifest.name} takes FP32 or FP16 images of {[channels, height, width]} or "
            f"{[height, width, channels]}"
        )

    def _fit_output(self) -> tuple[int, ...]:
        """Its shape for one image."""
        declared, classes = self._config.output, len(self.manifest.labels)
        per_image = declared.shape[1:] if len(self._input.shape) == 4 else declared.shape
        sizes = [size for size in per_image if size != 1]
        if declared.datatype not in _FLOATS or sizes not in ([classes], [-1]):
            raise DfbnetError(
                f"{self._config.path} has the output {declared.datatype} {[*declared.shape]}, and "
                f"{self.manifest.name} gives {classes} scores for each image, in FP32 or FP16"
            )
        return per_image


def _is_whole(levels: NDArray[Any]) -> bool:
    return bool(abs(levels - np.rint(levels)).mean() < _ROUNDING)
