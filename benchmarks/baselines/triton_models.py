"""The full model, as a user would write it for Triton's Python back end.

Only Triton's own Python can import this.
"""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from baselines.full_model import FullModel
from dfbnet.engines.backends.ort import cpu_session


class _Batched(ABC):
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._output = config["output"][0]["name"]
        self._load(config["parameters"]["source"]["string_value"])

    def execute(self, requests: list[Any]) -> list[Any]:
        tensors = [request.inputs()[0].as_numpy() for request in requests]
        rows = self._run(tensors[0] if len(tensors) == 1 else np.concatenate(tensors))
        parts = np.split(rows, np.cumsum([len(tensor) for tensor in tensors])[:-1])
        return [pb_utils.InferenceResponse([pb_utils.Tensor(self._output, p)]) for p in parts]

    @abstractmethod
    def _load(self, source: str) -> None: ...

    @abstractmethod
    def _run(self, batch: Any) -> Any: ...


class OnTensors(_Batched):
    """An ONNX file."""

    def _load(self, source: str) -> None:
        self._session = cpu_session(Path(source), threads=1)
        self._input = self._session.get_inputs()[0].name

    def _run(self, batch: Any) -> Any:
        return self._session.run([self._output], {self._input: batch})[0]


class OnFiles(_Batched):
    """A bundle's full model, from image files to labels."""

    def _load(self, source: str) -> None:
        self._network = FullModel(source)

    def _run(self, batch: Any) -> Any:
        answers = self._network.answer([self._network.decode(file) for file in batch.ravel()])
        return np.array([[answer["label"]] for answer in answers], object)
