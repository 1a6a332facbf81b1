"""Converts between the protocol's protobuf messages and the types that HTTP uses too."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError
from tritonclient.grpc import service_pb2

from dfbnet.engines.validation import first_problem
from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.core.service import InferenceResult
from dfbnet.server.kserve.inference import Inference, Outputs
from dfbnet.server.kserve.messages import DATATYPES, InferRequest, as_binary

# Above the limit for a request, so that a truncated list still fails validation.
_MOST_TENSORS = 8


def read_request(request: Any) -> InferRequest:
    """Everything except the tensor's values."""
    fields = {
        "id": request.id,
        "parameters": _parameter(request.parameters, "thresholds"),
        "inputs": [
            {"name": item.name, "datatype": item.datatype, "shape": item.shape[:_MOST_TENSORS]}
            for item in request.inputs[:_MOST_TENSORS]
        ],
        "outputs": [
            {"name": item.name, "parameters": _parameter(item.parameters, "classification")}
            for item in request.outputs[:_MOST_TENSORS]
        ],
    }
    try:
        return InferRequest.model_validate(fields)
    except ValidationError as error:
        raise BadRequestError(first_problem(error)) from error


def binary_input(request: Any) -> bytes:
    """Triton's clients send the values raw. The protocol also has a list for each type."""
    (tensor,) = request.inputs
    if request.raw_input_contents:
        if tensor.contents.ListFields():
            raise BadRequestError("an input has `contents` or `raw_input_contents`, but not both")
        return bytes(request.raw_input_contents[0])
    contents = tensor.contents
    if tensor.datatype == "BYTES":
        if len(contents.bytes_contents) != tensor.shape[0]:
            raise BadRequestError(f"the data of {tensor.name!r} does not fill its shape")
        return as_binary(np.array(list(contents.bytes_contents), object))
    if tensor.datatype == "FP32":
        return as_binary(np.fromiter(contents.fp32_contents, np.float32))
    pixels = np.fromiter(contents.uint_contents, np.uint32)
    if pixels.max(initial=0) > 255:
        raise BadRequestError("UINT8 are integers up to 255")
    return pixels.astype(np.uint8).tobytes()


def write_reply(inference: Inference, outputs: Outputs, result: InferenceResult) -> tuple[Any, str]:
    """Returns the reply, and the version of the model that answered."""
    reply = service_pb2.ModelInferResponse(
        model_name=inference.model_name, model_version=inference.model_version
    )
    if result.outside_bound:
        reply.parameters["outside_bound"].bool_param = True
    for output, values in outputs:
        datatype = DATATYPES[values.dtype.name]
        reply.outputs.add(name=output.name, datatype=datatype, shape=values.shape)
        reply.raw_output_contents.append(as_binary(values))
    return reply, result.version


def _parameter(parameters: Mapping[str, Any], name: str) -> dict[str, Any]:
    if name in parameters and (kind := parameters[name].WhichOneof("parameter_choice")):
        return {name: getattr(parameters[name], kind)}
    return {}
