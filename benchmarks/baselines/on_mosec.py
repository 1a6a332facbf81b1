"""Mosec, with a worker per core. A stage of its own for decoding would only add copies on a CPU."""

import os
import sys
from typing import Any

import mosec

from baselines.cascade import Cascade
from baselines.full_model import BATCH_WAIT_MS, FullModel, arguments


class Worker(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._model = Cascade() if "cascade" in sys.argv[5:] else FullModel()

    def deserialize(self, data: bytes) -> Any:
        return self._model.decode(data)

    def forward(self, data: Any) -> Any:
        return self._model.answer(data) if isinstance(data, list) else self._model.answer([data])[0]


if __name__ == "__main__":
    _, port, workers, batch = arguments()
    os.environ.update(
        MOSEC_ADDRESS="127.0.0.1",
        MOSEC_PORT=str(port),
        MOSEC_TIMEOUT="60000",
        MOSEC_LOG_LEVEL="warning",
        MOSEC_NAMESPACE=f"peer_{port}",
    )
    server = mosec.Server()
    server.append_worker(
        Worker, num=workers, max_batch_size=batch, max_wait_time=BATCH_WAIT_MS, route="/classify"
    )
    server.run()
