"""LitServe, with a worker per core and its fast queue, as its docs advise. It takes JSON."""

import base64
from typing import Any

import litserve

from baselines.full_model import BATCH_WAIT_MS, FullModel, arguments
from dfbnet.engines.images.pixels import Pixels


class Api(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        self._model = FullModel()

    def decode_request(self, request: dict[str, str]) -> Pixels:
        return self._model.decode(base64.b64decode(request["image"]))

    def batch(self, inputs: list[Pixels]) -> list[Pixels]:
        return inputs

    def predict(self, x: Pixels | list[Pixels]) -> Any:
        return self._model.answer(x) if isinstance(x, list) else self._model.answer([x])[0]


if __name__ == "__main__":
    _, port, workers, batch = arguments()
    wait = BATCH_WAIT_MS / 1000 if batch > 1 else 0
    api = Api(max_batch_size=batch, batch_timeout=wait, api_path="/classify")
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=workers, fast_queue=True)
    server.run(host="127.0.0.1", port=port, log_level="warning", generate_client_file=False)
