"""An ONNX graph of any size. Protobuf holds 2 GB, so the weights of a larger one lie beside it."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data

from dfbnet.engines.errors import DfbnetError

# The rest of protobuf's 2 GB is left for the nodes and the metadata.
MAX_FILE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - 2**26
# Smaller tensors stay in the graph, where shape inference can read them.
_SMALLEST_APART = 1024
_PAGE = 4096
_ERRORS_RAISED_NOT_LOGGED = 4
_QUANTISED = ("Quantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits")


@dataclass(frozen=True)
class OnnxGraph:
    model: onnx.ModelProto
    # The content of the one file that `model` names for its external data, if it has any.
    weights: NDArray[np.uint8] | None = None

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self:
        """Takes ownership of `model`, which must hold all its weights."""
        tensors = model.graph.initializer
        if sum(map(_most_bytes, tensors)) <= MAX_FILE_BYTES:
            return cls(model)
        large = [t for t in tensors if t.HasField("raw_data") and _most_bytes(t) >= _SMALLEST_APART]
        offsets = np.cumsum([0, *(math.ceil(_most_bytes(t) / _PAGE) * _PAGE for t in large)])
        weights, lengths = np.zeros(offsets[-1], np.uint8), []
        for tensor, offset in zip(large, offsets, strict=False):
            lengths.append(len(content := tensor.raw_data))
            weights[offset : offset + len(content)] = np.frombuffer(content, np.uint8)
            tensor.ClearField("raw_data")
        # Named for its content, so that a hash of the graph covers the weights too.
        location = f"weights.{hashlib.sha256(weights.data).hexdigest()[:12]}.data"
        for tensor, offset, length in zip(large, offsets, lengths, strict=False):
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
        # A message keeps the memory of a cleared field for as long as it lives.
        return cls(onnx.load_model_from_string(model.SerializeToString()), weights)

    @classmethod
    def parse(cls, content: bytes, weights: NDArray[np.uint8] | None = None) -> Self:
        graph = cls(onnx.load_model_from_string(content), weights)
        given = [] if weights is None else graph._external()
        external = sum(map(uses_external_data, _get_all_tensors(graph.model)))
        if external > len(given) or len({ExternalDataInfo(item).location for item in given}) > 1:
            raise DfbnetError("a checkpoint cannot hold an ONNX graph that reads other files")
        return graph

    def copy(self) -> Self:
        """The copy shares the weights."""
        return type(self)(onnx.load_model_from_string(self.model.SerializeToString()), self.weights)

    def take_in_weights(self) -> onnx.ModelProto:
        """Moves the weights into the model, which may then be too large to serialise."""
        for tensor in self._external():
            assert self.weights is not None
            place = ExternalDataInfo(tensor)
            tensor.raw_data = self.weights[place.offset or 0 :][: place.length].tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return self.model

    def session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ERRORS_RAISED_NOT_LOGGED
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self.weights is not None and (external := self._external()):
            options.add_external_initializers_from_files_in_memory(
                [ExternalDataInfo(external[0]).location], [self.weights], [len(self.weights)]
            )
        content = self.model.SerializeToString()
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    @property
    def is_quantised(self) -> bool:
        return any(map(is_quantised, all_nodes(self.model.graph)))

    def _external(self) -> list[TensorProto]:
        return list(filter(uses_external_data, self.model.graph.initializer))


def is_quantised(node: onnx.NodeProto) -> bool:
    return any(word.lower() in node.op_type.lower() for word in _QUANTISED)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The graph's nodes, including those in the bodies of loops and branches."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def _most_bytes(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
