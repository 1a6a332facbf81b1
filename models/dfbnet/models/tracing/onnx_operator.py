"""A user's ONNX graph, as one operator of a program.

PyTorch runs it through ONNX Runtime. An export leaves a placeholder, where `export/user_onnx.py`
puts the graph's own nodes. So the graph is never translated, and stays exactly the user's model.
"""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any, TypeVar

import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from dfbnet.models.tracing.onnx_graph import OnnxGraph
from dfbnet.models.tracing.onnx_opsets import opset_of

Network = TypeVar("Network", bound=nn.Module)

NAME = "dfbnet.onnx_graph.default"
PLACEHOLDER = "ImportedGraph"

# The graph that ran last. A process seldom has two, and each holds a copy of its weights.
_sessions: dict[str, onnxruntime.InferenceSession] = {}


@dataclass(frozen=True)
class OnnxCall:
    """The operator's arguments after the images, in their order."""

    content: Tensor
    digest: str
    opset: int
    width: int
    multiply_adds_per_pixel: float
    weights: Tensor | None = None

    def graph(self) -> OnnxGraph:
        weights = None if self.weights is None else self.weights.cpu().numpy()
        return OnnxGraph.parse(self.content.cpu().numpy().tobytes(), weights)


class OnnxNetwork(nn.Module):
    """`graph` takes float32 NCHW images, any number at once, and gives `width` numbers for each."""

    graph: Tensor
    weights: Tensor | None

    def __init__(self, graph: OnnxGraph, width: int, multiply_adds_per_pixel: float) -> None:
        super().__init__()
        content = bytearray(graph.model.SerializeToString())
        self.register_buffer("graph", torch.frombuffer(content, dtype=torch.uint8))
        weights = None if graph.weights is None else torch.from_numpy(graph.weights)
        self.register_buffer("weights", weights)
        digest = hashlib.sha256(content).hexdigest()
        self._facts = (digest, opset_of(graph.model), width, multiply_adds_per_pixel)

    def forward(self, images: Tensor) -> Tensor:
        return call(images, self.graph, *self._facts, self.weights)


def is_stored_graph(tensor: Tensor) -> bool:
    """Nothing changes such a tensor, and it may be gigabytes, so copies of a network share it."""
    return tensor.dtype == torch.uint8 and tensor.ndim == 1


def copy_network(network: Network) -> Network:
    return copy.deepcopy(network, {id(b): b for b in network.buffers() if is_stored_graph(b)})


def call(images: Tensor, *arguments: Any) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        called = OnnxCall(*arguments)
        return torch.onnx.ops.symbolic(
            f"dfbnet::{PLACEHOLDER}",
            [images],
            {"digest": called.digest, "is_half": images.dtype == torch.float16},
            dtype=images.dtype,
            shape=(images.shape[0], called.width),
            version=1,
        )
    output: Tensor = _run(images, *arguments)
    return output


@torch.library.custom_op("dfbnet::onnx_graph", mutates_args=())
def _run(
    images: Tensor,
    graph: Tensor,
    digest: str,
    opset: int,
    width: int,
    work: float,
    weights: Tensor | None = None,
) -> Tensor:
    if (session := _sessions.get(digest)) is None:
        _sessions.clear()
        called = OnnxCall(graph, digest, opset, width, work, weights)
        session = _sessions[digest] = called.graph().session()
    feed = {session.get_inputs()[0].name: images.detach().float().cpu().contiguous().numpy()}
    return torch.from_numpy(session.run(None, feed)[0]).to(images)


@_run.register_fake
def _shape(images: Tensor, *arguments: Any) -> Tensor:
    return images.new_empty(images.shape[0], OnnxCall(*arguments).width)


@register_flop_formula(torch.ops.dfbnet.onnx_graph)
def _flops(shape: torch.Size, *arguments: Any, **_: Any) -> int:
    rows, _channels, height, width = shape
    return round(2 * rows * height * width * OnnxCall(*arguments).multiply_adds_per_pixel)
