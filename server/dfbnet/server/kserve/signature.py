"""A model's input and output tensors, and the outputs' values for a request's answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.prediction import Prediction
from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.kserve.messages import Output


def signature(manifest: Manifest) -> dict[str, list[tuple[str, str, list[int]]]]:
    return {
        "inputs": [
            ("image", "BYTES", [-1]),
            ("pixels", "UINT8", [-1, *manifest.preprocessing.shape]),
        ],
        "outputs": [
            ("scores", "FP32", [-1, len(manifest.labels)]),
            ("label", "BYTES", [-1]),
            ("exit", "INT32", [-1]),
            ("fused", "BOOL", [-1]),
        ],
    }


def all_or_first_error(results: Sequence[Prediction | DfbnetError]) -> list[Prediction]:
    """A tensor has no place for one row's error."""
    predictions = []
    for index, result in enumerate(results):
        if isinstance(result, DfbnetError):
            raise type(result)(f"image {index}: {result}")
        predictions.append(result)
    return predictions


def output_values(output: Output, answers: list[Prediction], manifest: Manifest) -> NDArray[Any]:
    count = output.parameters.classification
    if output.name != "scores":
        if count:
            raise BadRequestError("only the output 'scores' takes a class count")
        dtype = {"label": object, "exit": np.int32, "fused": np.bool_}[output.name]
        return np.array([getattr(answer, output.name) for answer in answers], dtype)
    classes = len(manifest.labels)
    if not count:
        return np.array([item.probabilities for item in answers], np.float32).reshape(-1, classes)
    ranked = (entry for answer in answers for entry in answer.to_dict(count)["top"])
    texts = ["{probability:f}:{class_id}:{label}".format(**entry) for entry in ranked]
    return np.array(texts, object).reshape(-1, min(count, classes))
