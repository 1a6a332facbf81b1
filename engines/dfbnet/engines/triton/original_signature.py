"""A bundle under the name and tensors of the model that it replaces: `--triton-config`."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError, ImageError
from dfbnet.engines.images.normalised import from_normalised
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.task import to_logits
from dfbnet.engines.triton.config import TensorInfo, TritonConfig
from dfbnet.engines.triton.signature import Signature, check_tensor

TritonOutput: TypeAlias = Literal["logits", "probabilities"]

_FLOATS = {"FP32": np.float32, "FP16": np.float16}
_CHANNELS_FIRST = {"FORMAT_NCHW": (True,), "FORMAT_NHWC": (False,)}


def _require_a_classifier(manifest: Manifest) -> None:
    if manifest.task.is_raw:
        raise DfbnetError(
            f"--triton-config is for a classifier, and {manifest.name} has raw outputs. Leave it "
            "out: each output is then a tensor of its own name"
        )


def recorded_output(manifest: Manifest, config: TritonConfig) -> TritonOutput:
    """What the config's output holds. Only the ONNX file that a bundle came from can tell."""
    _require_a_classifier(manifest)
    recorded, name = manifest.onnx_signature, config.output.name
    if not recorded or recorded.output_name != name:
        raise DfbnetError(
            f"neither {config.path} nor the bundle says what the output {name!r} holds. Give "
            "--triton-output probabilities if that model ends in a softmax or a sigmoid, and "
            "otherwise --triton-output logits"
        )
    # The logits that are served are log-probabilities.
    return "probabilities" if recorded.output_kind == "probabilities" else "logits"


class OriginalSignature(Signature):
    """The bundle's own tensors still work by name, so a client can also ask for `exit`."""

    def __init__(self, manifest: Manifest, config: TritonConfig, gives_logits: bool) -> None:
        _require_a_classifier(manifest)
        super().__init__(manifest)
        self.name, self.max_batch_size = config.name, config.max_batch_size
        self.version = config.version
        self._config = config
        self._gives_logits = gives_logits
        self._channels_first, self._input = self._fit_input()
        self._output_row = self._fit_output()
        self.gives_one_value = set(self._output_row) <= {1}
        self.inputs, self.outputs = [self._input], [config.output]
        self._output_names.add(config.output.name)

    def config(self) -> dict[str, Any]:
        described = super().config()
        described["input"][0]["format"] = self._config.input_format
        return described

    def count_images(self, tensor: TensorInfo) -> int:
        if tensor.name != self._input.name:
            return super().count_images(tensor)
        check_tensor(self._input, tensor)
        return tensor.shape[0] if len(tensor.shape) == 4 else 1

    def is_slow_to_read(self, name: str) -> bool:
        return name == self._input.name

    def images_in(self, name: str, values: Any) -> list[bytes | str | Pixels]:
        if name != self._input.name:
            return super().images_in(name, values)
        images = values.reshape(-1, *self._input.shape[-3:])
        return [self._to_pixels(index, image) for index, image in enumerate(images)]

    def output_values(
        self, name: str, answers: Sequence[Prediction], class_count: int | None = None
    ) -> NDArray[Any]:
        declared = self._config.output
        if name != declared.name:
            return super().output_values(name, answers, class_count)
        scores = self._scores(answers)
        if self._gives_logits:
            scores = to_logits(scores, self.manifest.task).astype(np.float32)
        if self.gives_one_value:
            # The softmax of (a, b) is the sigmoid of b - a.
            scores = np.diff(scores) if self._gives_logits else scores[:, 1:]
        is_unbatched = len(self._input.shape) == 3 and len(answers) == 1
        if class_count:
            ranked = self._ranked(scores, class_count)
            return ranked[0] if len(answers) == 1 and not self.max_batch_size else ranked
        row = [scores.shape[1] if size == -1 else size for size in self._output_row]
        shape = row if is_unbatched else [len(answers), *row]
        return scores.astype(_FLOATS[declared.datatype]).reshape(shape)

    def _to_pixels(self, index: int, image: NDArray[Any]) -> Pixels:
        preprocessing = self.manifest.preprocessing
        if self._input.datatype == "UINT8":
            # Such a model did its own normalisation, as the bundle's first segment does.
            pixels = image.transpose(1, 2, 0) if self._channels_first else image
            return np.ascontiguousarray(
                pixels[..., ::-1] if preprocessing.channels == "bgr" else pixels
            )
        try:
            return from_normalised(image, preprocessing, not self._channels_first)
        except ImageError as error:
            raise ImageError(f"image {index} of {self._input.name!r}: {error}") from error

    def _fit_input(self) -> tuple[bool, TensorInfo]:
        """Whether the channels come first, and the tensor with the model's size filled in."""
        declared = self._config.input
        height, width, channels = self.manifest.preprocessing.shape
        if declared.datatype in (*_FLOATS, "UINT8") and len(declared.shape) in (3, 4):
            for first in _CHANNELS_FIRST.get(self._config.input_format, (True, False)):
                image = (channels, height, width) if first else (height, width, channels)
                if all(a in (-1, b) for a, b in zip(declared.shape[-3:], image, strict=True)):
                    return first, declared._replace(shape=(*declared.shape[:-3], *image))
        raise DfbnetError(
            f"{self._config.path} has the input {declared.datatype} {[*declared.shape]}, and "
            f"{self.manifest.name} takes FP32, FP16 or UINT8 images of "
            f"{[channels, height, width]} or {[height, width, channels]}"
        )

    def _fit_output(self) -> tuple[int, ...]:
        """The output's shape for one image."""
        declared, classes = self._config.output, len(self.manifest.labels)
        per_image = declared.shape[1:] if len(self._input.shape) == 4 else declared.shape
        sizes = [size for size in per_image if size != 1]
        is_one_value = not sizes and set(declared.shape) <= {1, -1}
        fits = sizes in ([classes], [-1]) or (is_one_value and self.manifest.is_binary)
        if declared.datatype not in _FLOATS or not fits:
            raise DfbnetError(
                f"{self._config.path} has the output {declared.datatype} {[*declared.shape]}, and "
                f"{self.manifest.name} gives {classes} scores for each image, in FP32 or FP16"
            )
        return per_image
