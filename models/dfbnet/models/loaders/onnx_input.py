"""The input of an ONNX file, and the nodes that make it from dfbnet's float32 NCHW images."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.named_preprocessing import FROM_0_TO_255
from dfbnet.models.loaders.onnx_nodes import REARRANGE, NodeWriter

IMAGES = "dfbnet_images"
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
# What an integer input is taken to mean. TensorFlow Lite's int8 is `pixel - 128`.
_NORMALISATIONS: dict[int, dict[str, Any]] = {
    TensorProto.UINT8: FROM_0_TO_255,
    TensorProto.INT8: FROM_0_TO_255 | {"mean": (128 / 255,) * 3},
    TensorProto.INT32: FROM_0_TO_255,
    TensorProto.INT64: FROM_0_TO_255,
}


@dataclass(frozen=True)
class ImageInput:
    name: str
    kind: int
    # Channels, height and width, where the file fixes them.
    shape: tuple[int | None, int | None, int | None]
    channels_last: bool
    # The batch size, if the file fixes it.
    batch: int | None
    has_batch_axis: bool

    @classmethod
    def of(cls, model: str, graph: onnx.GraphProto) -> Self:
        """Removes the weights from the inputs of `graph`."""
        weights = {item.name for item in graph.initializer}
        # Old exporters list the weights among the inputs.
        inputs = [item for item in graph.input if item.name not in weights]
        found = ", ".join(map(helper.printable_value_info, inputs)) or "nothing"
        declared = inputs[0].type.tensor_type if len(inputs) == 1 else None
        if declared is None or len(declared.shape.dim) not in (0, 3, 4):
            raise DfbnetError(
                f"{model} must take images alone, NCHW or NHWC, but takes {found}; export it so"
            )
        if declared.elem_type not in (*_FLOATS, *_NORMALISATIONS):
            raise DfbnetError(
                f"{model} must take floats or pixels, but takes {found}; export it so"
            )
        del graph.input[:]
        graph.input.extend(inputs)
        sizes = [side.dim_value if side.dim_value > 0 else None for side in declared.shape.dim]
        batch, first, middle, last = [1, *(sizes or [None] * 4)][-4:]
        channels_last = last in (1, 3) and first not in (1, 3)
        shape = (last, first, middle) if channels_last else (first, middle, last)
        return cls(inputs[0].name, declared.elem_type, shape, channels_last, batch, len(sizes) != 3)

    @property
    def dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.kind)

    @property
    def normalisation(self) -> dict[str, Any]:
        """The mean and std that the input's type implies, if any."""
        return _NORMALISATIONS.get(self.kind, {})

    def feed(self, images: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
        """The input for the unmodified file."""
        images = images.transpose(0, 2, 3, 1) if self.channels_last else images
        if self.normalisation:
            images = images.round().clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return {self.name: (images if self.has_batch_axis else images[0]).astype(self.dtype, "C")}

    def standardise(self, graph: onnx.GraphProto) -> None:
        """The same as `feed`, in the graph, which then takes images of any size."""
        writer, kind = NodeWriter(graph, "dfbnet_input"), self.kind
        order = (0, 2, 3, 1) if self.channels_last else (0, 1, 2, 3)
        images = writer.add("Transpose", IMAGES, perm=order)
        if not self.has_batch_axis:
            images = writer.add("Squeeze", images, writer.constant([0]))
        if self.normalisation and _is_only_cast(graph, self.name):
            # TensorRT has no uint8 between layers. A float holds the same values.
            kind = TensorProto.FLOAT
        elif self.normalisation:
            limits = np.float32(np.iinfo(self.dtype).min), np.float32(np.iinfo(self.dtype).max)
            images = writer.add("Clip", writer.add("Round", images), *map(writer.constant, limits))
        writer.add("Cast", images, to=kind, output=self.name)
        nodes = [*writer.nodes, *graph.node]
        del graph.node[:], graph.input[:], graph.value_info[:]
        graph.node.extend(nodes)
        graph.input.append(helper.make_tensor_value_info(IMAGES, TensorProto.FLOAT, [None] * 4))


def _is_only_cast(graph: onnx.GraphProto, name: str) -> bool:
    return all(
        node.op_type in ("Cast", "Shape")
        or (node.op_type in REARRANGE and _is_only_cast(graph, node.output[0]))
        for node in graph.node
        if name in node.input
    )
