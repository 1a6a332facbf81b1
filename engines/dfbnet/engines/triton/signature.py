"""A model's own input and output tensors, and the outputs' values for a request's answers."""

from collections.abc import Container, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import TensorError
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.task import ranked
from dfbnet.engines.triton.config import TensorInfo

_FIELD_TYPES = {
    "label": "BYTES",
    "exit": "INT32",
    "fused": "BOOL",
    "tags": "BOOL",
    "accepted": "BOOL",
    "kept": "BOOL",
}


def unused_name(name: str, taken: Container[str]) -> str:
    """For a tensor of ours. A name that the user's model already has gets a prefix."""
    return f"dfbnet_{name}" if name in taken else name


def check_tensor(declared: TensorInfo, tensor: TensorInfo) -> None:
    fits = len(tensor.shape) == len(declared.shape) and all(
        ours in (-1, theirs) for ours, theirs in zip(declared.shape, tensor.shape, strict=True)
    )
    if tensor.datatype != declared.datatype or not fits:
        raise TensorError(
            f"the input {declared.name!r} is {declared.datatype} of shape {[*declared.shape]}, "
            f"not {tensor.datatype} of shape {[*tensor.shape]}"
        )


class Signature:
    # 0 is Triton's way to say that a tensor's `dims` include the batch.
    max_batch_size = 0
    version = "1"

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.name = manifest.name
        self._files = TensorInfo("image", "BYTES", (-1,))
        self._pixels = TensorInfo("pixels", "UINT8", (-1, *manifest.preprocessing.shape))
        self.inputs = [self._files, self._pixels]
        task, classes = manifest.task, len(manifest.labels)
        raw = [TensorInfo(item.name, "FP32", (-1, item.size)) for item in task.outputs]
        self.outputs = raw or [TensorInfo("scores", "FP32", (-1, classes))]
        # From a tensor's name to the field of an answer that it holds.
        self._fields: dict[str, str] = {}
        for field in ("label", "exit", "fused", *task.answer_fields):
            if field in _FIELD_TYPES:
                self._fields[name := unused_name(field, task.columns)] = field
                shape = (-1, classes) if field == "tags" else (-1,)
                self.outputs.append(TensorInfo(name, _FIELD_TYPES[field], shape))
        self._output_names = {item.name for item in self.outputs}

    def for_model(self, manifest: Manifest) -> Self:
        """For the model that answered, which a reload may have changed since the request began."""
        renewed = copy(self)
        renewed.manifest = manifest
        return renewed

    def metadata(self) -> dict[str, Any]:
        tensors = {
            side: [item._asdict() | {"shape": [*item.shape]} for item in items]
            for side, items in (("inputs", self.inputs), ("outputs", self.outputs))
        }
        return {"name": self.name, "versions": [self.version], "platform": "dfbnet", **tensors}

    def config(self) -> dict[str, Any]:
        def described(tensor: TensorInfo) -> dict[str, Any]:
            kind = f"TYPE_{tensor.datatype.replace('BYTES', 'STRING')}"
            dims = tensor.shape[1:] if self.max_batch_size else tensor.shape
            return {"name": tensor.name, "data_type": kind, "dims": [*dims]}

        return {
            "name": self.name,
            "platform": "dfbnet",
            "backend": "dfbnet",
            "max_batch_size": self.max_batch_size,
            "input": [described(item) | {"optional": len(self.inputs) > 1} for item in self.inputs],
            "output": [described(item) for item in self.outputs],
        }

    def requested(self, names: Sequence[str]) -> Sequence[str]:
        """A request that names no output gets all of them."""
        for name in names:
            if name not in self._output_names:
                raise _unknown("output", name, self.outputs)
        return names or [item.name for item in self.outputs]

    def count_images(self, tensor: TensorInfo) -> int:
        """Also validates the tensor's name, type and shape."""
        if tensor.name == self._files.name:
            is_a_column = tensor.shape[1:] == (1,)
            check_tensor(
                self._files._replace(shape=(-1, 1)) if is_a_column else self._files, tensor
            )
        elif tensor.name == self._pixels.name:
            check_tensor(self._pixels, tensor)
        else:
            raise _unknown("input", tensor.name, self.inputs)
        return tensor.shape[0]

    def is_slow_to_read(self, name: str) -> bool:
        return False

    def images_in(self, name: str, values: Any) -> list[bytes | str | Pixels]:
        """Files, or pixels. `values` has an image in each row."""
        return list(values)

    def output_values(
        self, name: str, answers: Sequence[Prediction], class_count: int | None = None
    ) -> NDArray[Any]:
        field, task = self._fields.get(name), self.manifest.task
        if not (field or task.is_raw):
            return self._ranked(self._scores(answers), class_count)
        if class_count:
            raise TensorError(f"the output {name!r} takes no class count")
        if field is None:
            if name not in task.columns:
                raise TensorError(f"the model was reloaded, and has no output {name!r} any more")
            return np.ascontiguousarray(self._scores(answers)[:, task.columns[name]])
        if field == "tags":
            return self._tags(answers)
        dtype = {"BYTES": object, "INT32": np.int32, "BOOL": np.bool_}[_FIELD_TYPES[field]]
        return np.array([getattr(answer, field) for answer in answers], dtype)

    def _scores(self, answers: Sequence[Prediction]) -> NDArray[np.float32]:
        rows = np.array([answer.scores for answer in answers], np.float32)
        return rows.reshape(-1, self.manifest.score_count)

    def _tags(self, answers: Sequence[Prediction]) -> NDArray[np.bool_]:
        raised = np.zeros((len(answers), len(self.manifest.labels)), bool)
        for row, answer in zip(raised, answers, strict=True):
            row[answer.tag_ids] = True
        return raised

    def _ranked(self, scores: NDArray[np.float32], count: int | None) -> NDArray[Any]:
        """With a count, the top classes in the format of Triton's classification extension."""
        if not count:
            return scores
        # Of two classes, one score is the second's.
        labels, best = self.manifest.labels[-scores.shape[1] :], ranked(scores, count)
        texts = [
            f"{row[index]:f}:{index}:{labels[index]}"
            for row, indices in zip(scores, best.tolist(), strict=True)
            for index in indices
        ]
        return np.array(texts, object).reshape(best.shape)


def _unknown(side: str, name: str, known: Sequence[TensorInfo]) -> TensorError:
    names = ", ".join(item.name for item in known)
    return TensorError(f"there is no {side} {name[:80]!r}; this model has {names}")
