"""The Open Inference Protocol's messages, and its tensors in JSON and in binary."""

import math
import struct
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, model_validator
from pydantic_core import to_json

from dfbnet.server.core.errors import BadRequestError

DATATYPES = {"float32": "FP32", "float16": "FP16", "int32": "INT32", "bool": "BOOL"}
DATATYPES |= {"object": "BYTES"}
_NUMBERS: dict[str, np.dtype[Any]] = {
    "UINT8": np.dtype(np.uint8),
    "FP32": np.dtype("<f4"),
    "FP16": np.dtype("<f2"),
}
_LENGTH = struct.Struct("<I")
_VALUES_AT_ONCE = 20_000
_LARGEST_FLOAT = 3.4e38


class _Message(BaseModel):
    """The protocol lets a client add fields, and send null for any that it has no value for."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class InputParameters(_Message):
    binary_data_size: NonNegativeInt | None = None


class Input(_Message):
    name: str = Field(examples=["image"])
    datatype: Literal["BYTES", "UINT8", "FP32", "FP16"]
    shape: list[NonNegativeInt] = Field(min_length=1, max_length=4, fail_fast=True)
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = None


class OutputParameters(_Message):
    binary_data: bool | None = None
    classification: NonNegativeInt | None = None


class Output(_Message):
    name: str = Field(examples=["scores"])
    parameters: OutputParameters = OutputParameters()


class RequestParameters(_Message):
    thresholds: str | list[Any] | None = None
    binary_data_output: bool = False


class InferRequest(_Message):
    id: str | None = None
    parameters: RequestParameters = RequestParameters()
    inputs: list[Input] = Field(min_length=1, max_length=1, fail_fast=True)
    outputs: list[Output] = Field(default=[], max_length=5, fail_fast=True)


class ProtocolFailure(BaseModel):
    error: str


def read_values(tensor: Input, binary: bytes) -> Sequence[str | bytes] | NDArray[Any]:
    """`binary` is what follows the JSON in the body. Numbers come in the tensor's shape."""
    size = tensor.parameters.binary_data_size
    if (size is None) == (tensor.data is None) or (size or 0) != len(binary):
        raise BadRequestError(
            "an input needs either `data`, or a `binary_data_size` that is the length of what "
            "follows the JSON"
        )
    values: Any
    count, numbers = math.prod(tensor.shape), _NUMBERS.get(tensor.datatype)
    if tensor.data is not None:
        values = _from_json(tensor.data, tensor.datatype)
    elif numbers is None:
        values = _split(binary, count)
    else:
        values = np.frombuffer(binary, numbers) if len(binary) == count * numbers.itemsize else None
    if values is None or len(values) != count:
        raise BadRequestError(f"the data of {tensor.name!r} does not fill the shape {tensor.shape}")
    return values if numbers is None else values.reshape(tensor.shape)  # type: ignore[no-any-return]


def write_tensor(name: str, values: NDArray[Any], binary: bool) -> tuple[bytes, bytes]:
    """Returns the tensor's JSON, and its binary data."""
    head = {"name": name, "datatype": DATATYPES[values.dtype.name], "shape": list(values.shape)}
    if not binary:
        # In parts, which lets the event loop run in between.
        parts = np.array_split(values.ravel(), values.size // _VALUES_AT_ONCE + 1)
        data = b",".join(to_json(part.tolist(), inf_nan_mode="null")[1:-1] for part in parts)
        return b'%b,"data":[%b]}' % (to_json(head)[:-1], data), b""
    content = as_binary(values)
    return to_json({**head, "parameters": {"binary_data_size": len(content)}}), content


def as_binary(values: NDArray[Any]) -> bytes:
    if values.dtype != object:
        return values.astype(values.dtype.newbyteorder("<")).tobytes()
    elements = (item.encode() if isinstance(item, str) else item for item in values.ravel())
    return b"".join(_LENGTH.pack(len(element)) + element for element in elements)


def _from_json(data: list[Any], datatype: str) -> Sequence[str] | NDArray[Any]:
    """The protocol allows flat and nested lists."""
    while data and all(type(item) is list for item in data):
        data = [item for row in data for item in row]
    if datatype == "BYTES" and all(type(item) is str for item in data):
        return data
    if datatype == "UINT8" and all(type(item) is int and 0 <= item <= 255 for item in data):
        return np.array(data, np.uint8)
    if datatype.startswith("FP") and all(
        type(item) in (int, float) and abs(item) < _LARGEST_FLOAT for item in data
    ):
        return np.array(data, np.float32)
    raise BadRequestError(
        "in JSON, BYTES are base64 strings, UINT8 are integers up to 255, and FP32 finite numbers"
    )


def _split(binary: bytes, count: int) -> list[bytes]:
    """Each element is its length, then its bytes."""
    elements, start = [], 0
    for _ in range(count):
        length = int.from_bytes(binary[start : start + _LENGTH.size], "little")
        start += _LENGTH.size + length
        elements.append(binary[start - length : start])
    if start != len(binary):
        raise BadRequestError(f"the binary data is not {count} elements, each after its length")
    return elements
