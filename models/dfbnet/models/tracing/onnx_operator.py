"""A user's ONNX graph, as one operator of a program.

PyTorch runs it through ONNX Runtime. An export leaves a placeholder, where `export/imported.py`
puts the graph's own nodes. So the graph is never translated, and stays the user's very model.
"""

import hashlib
from typing import Any

import onnx
import onnxruntime
import torch
from onnx.external_data_helper import _get_all_tensors, uses_external_data
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from dfbnet.engines.errors import DfbnetError

NAME = "dfbnet.onnx_graph.default"
PLACEHOLDER = "ImportedGraph"
_ERRORS_RAISED_NOT_LOGGED = 4

# The graph that ran last. A process seldom has two, and each holds a copy of its weights.
_sessions: dict[str, onnxruntime.InferenceSession] = {}


class OnnxNetwork(nn.Module):
    """`graph` takes float32 NCHW images, any number at once, and gives `width` numbers for each."""

    graph: Tensor

    def __init__(self, graph: onnx.ModelProto, width: int, multiply_adds_per_pixel: float) -> None:
        super().__init__()
        content = bytearray(graph.SerializeToString())
        self.register_buffer("graph", torch.frombuffer(content, dtype=torch.uint8))
        digest = hashlib.sha256(content).hexdigest()
        self.width, self.multiply_adds_per_pixel = width, multiply_adds_per_pixel
        self._facts = (digest, opset_of(graph), width, multiply_adds_per_pixel)

    def forward(self, images: Tensor) -> Tensor:
        return call(images, self.graph, *self._facts)


def call(images: Tensor, graph: Tensor, digest: str, opset: int, width: int, work: float) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            f"dfbnet::{PLACEHOLDER}",
            [images, graph],
            {"is_half": images.dtype == torch.float16},
            dtype=images.dtype,
            shape=(images.shape[0], width),
            version=1,
        )
    output: Tensor = _run(images, graph, digest, opset, width, work)
    return output


def opset_of(graph: onnx.ModelProto) -> int:
    return max(int(item.version) for item in graph.opset_import if item.domain in ("", "ai.onnx"))


def parse(content: bytes) -> onnx.ModelProto:
    graph = onnx.load_model_from_string(content)
    if any(map(uses_external_data, _get_all_tensors(graph))):
        raise DfbnetError("a checkpoint cannot hold an ONNX graph that reads other files")
    return graph


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_RAISED_NOT_LOGGED
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


@torch.library.custom_op("dfbnet::onnx_graph", mutates_args=())
def _run(images: Tensor, graph: Tensor, digest: str, opset: int, width: int, work: float) -> Tensor:
    if (session := _sessions.get(digest)) is None:
        parse(content := graph.cpu().numpy().tobytes())
        _sessions.clear()
        session = _sessions[digest] = open_session(content)
    feed = {session.get_inputs()[0].name: images.detach().float().cpu().contiguous().numpy()}
    return torch.from_numpy(session.run(None, feed)[0]).to(images)


@_run.register_fake
def _shape(images: Tensor, graph: Tensor, digest: str, opset: int, width: int, _: float) -> Tensor:
    return images.new_empty(images.shape[0], width)


@register_flop_formula(torch.ops.dfbnet.onnx_graph)
def _flops(shape: torch.Size, *others: Any, **_: Any) -> int:
    rows, _channels, height, width = shape
    return round(2 * rows * height * width * float(others[-1]))
