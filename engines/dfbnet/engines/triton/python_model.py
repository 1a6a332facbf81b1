"""The chain as a model of Triton's Python back end. `dfbnet package --as triton` puts it there.

It must run under NumPy 1.26, which the Python back end of many Triton releases requires.
"""

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.budget.auditor import Auditor, route_of
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import (
    BackendError,
    DfbnetError,
    ImageError,
    TensorError,
    ThresholdError,
)
from dfbnet.engines.images.base64_text import decode_base64
from dfbnet.engines.images.decoder_pool import DecoderPool
from dfbnet.engines.images.gpu_share import GpuShare
from dfbnet.engines.images.jpeg import Prepared, prepare
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.chain_pool import ChainPool
from dfbnet.engines.runtime.row import ImageRow, Route, when_finished
from dfbnet.engines.terminal import show_logs
from dfbnet.engines.triton.config import TritonConfig
from dfbnet.engines.triton.metrics import TritonMetrics
from dfbnet.engines.triton.original_signature import OriginalSignature
from dfbnet.engines.triton.signature import Signature

log = logging.getLogger(__name__)

# Triton hands over a JSON string as bytes. No image file begins like this.
_TEXT = re.compile(rb"data:|https?://|[\w+/=-]{16}")


@dataclass(eq=False)
class _TritonCall:
    """A request on its way."""

    request: Any
    images: Future[list[Prepared]] = field(default_factory=Future)
    route: Route = field(default=Route(()))
    # Bytes of the GPU decoder's capacity.
    claimed: int = 0
    # Returned to Triton, which counts as a success whatever is sent ahead of the batch.
    refusal: Any = None

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """An error fails this request, and not the others of its batch."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, DfbnetError):
                log.exception("Request failed")
            failure = pb_utils.TritonError(str(error), _code_of(error))
            self.refusal = pb_utils.InferenceResponse(error=failure)


class TritonPythonModel:
    """Triton knows the class and its public methods by their names."""

    def initialize(self, args: dict[str, str]) -> None:
        show_logs(logging.INFO)
        config, folder = json.loads(args["model_config"]), Path(args["model_repository"])
        settings = {name: item["string_value"] for name, item in config["parameters"].items()}
        self._model = Model.load(
            folder / args["model_version"] / "bundle",
            backend=settings.get("backend", "auto"),
            device=_device_of(args),
            threads=int(settings["threads"]) if "threads" in settings else None,
            decode_on=settings.get("decode_on", "auto"),
        )
        manifest = self._model.bundle.manifest
        self._signature = Signature(manifest)
        if "output" in settings:
            original = TritonConfig.of(config, folder / "config.pbtxt")
            self._signature = OriginalSignature(manifest, original, settings["output"] == "logits")
        self._preprocessing = manifest.preprocessing
        resize = RESIZERS[manifest.served_resizing(False)]
        self._to_pixels = partial(to_pixels, preprocessing=self._preprocessing, resize=resize)
        self._decoders = DecoderPool()
        self._gpu = GpuShare(self._model.decode_on)
        on_cpu = None if self._model.decode_on == "cpu" else self._to_pixels
        self._chain = ChainPool([self._model.chain], math.inf, on_cpu)
        is_fixed = settings.get("fixed_thresholds", "false").lower() == "true"
        # By the model's folder, so that a new version keeps the same error budget.
        self._auditor = None if is_fixed else Auditor.by_default(self._model, "triton", folder)
        budget = self._auditor.budget if self._auditor else None
        self._metrics = TritonMetrics(
            args["model_name"], args["model_version"], manifest.exits, budget
        )

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        """Each request is answered once its own images have left, not when the batch ends."""
        calls, waiting = [*map(_TritonCall, requests)], dict[Future[list[ImageRow]], _TritonCall]()
        for place, call in enumerate(calls):
            with call.refusing():
                self._begin_reading(call, place // usable_cores())
        rows: list[ImageRow] = []
        for call in (call for call in calls if not call.refusal):
            with call.refusing():
                own = [*map(call.route.row, call.images.result())]
                waiting[finished := Future[list[ImageRow]]()] = call
                when_finished(own, finished.set_result)
                rows += own
        # Together, so that they fill batches.
        self._chain.submit(rows)
        for finished in as_completed(waiting):
            with (call := waiting[finished]).refusing():
                self._answer(call, finished.result())
        self._gpu.release(sum(call.claimed for call in calls))
        self._metrics.report()
        return [call.refusal for call in calls]

    def is_ready(self) -> bool:
        return self._model.chain.failure is None

    def finalize(self) -> None:
        self._decoders.shutdown()
        self._chain.stop()
        if self._auditor:
            self._auditor.close()

    def _begin_reading(self, call: _TritonCall, turn: int) -> None:
        """`turn` is how many earlier requests the same thread decodes first."""
        if len(tensors := call.request.inputs()) != 1:
            names = " or ".join(item.name for item in self._signature.inputs)
            raise TensorError(f"a request takes one input, {names}, and this has {len(tensors)}")
        given = json.loads(call.request.parameters()).get("thresholds")
        call.route = route_of(self._model, self._auditor, None if given is None else str(given))
        name, values = tensors[0].name(), tensors[0].as_numpy()
        call.images = self._decoders.submit(self._read, call, name, values, turn)

    def _read(self, call: _TritonCall, name: str, values: Any, turn: int) -> list[Prepared]:
        # Triton has checked the type. It lets any size through where the user's `dims` have -1.
        declared = next(item for item in self._signature.inputs if item.name == name)
        if not self._signature.count_images(declared._replace(shape=values.shape)):
            raise TensorError(f"the input {name!r} has no image")
        images: list[Prepared] = []
        rows = values.ravel() if values.dtype == object else values
        for index, image in enumerate(self._signature.images_in(name, rows)):
            try:
                if isinstance(image, bytes) and _TEXT.match(image):
                    image = decode_base64(image.decode("latin-1"))
                claimed = 0
                if isinstance(image, bytes) and turn + index >= self._gpu.cpu_turns:
                    call.claimed += (claimed := self._gpu.claim([len(image)]))
                images.append(
                    prepare(image, self._preprocessing, self._to_pixels, to_gpu=claimed > 0)
                )
            except ImageError as error:
                raise ImageError(f"image {index}: {error}") from error
        return images

    def _answer(self, call: _TritonCall, rows: list[ImageRow]) -> None:
        answers = [self._model.predict(row, self._auditor is not None) for row in rows]
        names = self._signature.requested(call.request.requested_output_names())
        response = pb_utils.InferenceResponse([self._tensor(name, answers) for name in names])
        final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        call.request.get_response_sender().send(response, flags=final)
        self._metrics.add(answers)

    def _tensor(self, name: str, answers: Sequence[Prediction]) -> Any:
        values = self._signature.output_values(name, answers)
        # A model that Triton batches has at least one axis after the batch.
        is_column = values.ndim == 1 and not isinstance(self._signature, OriginalSignature)
        return pb_utils.Tensor(name, values[:, None] if is_column else values)


def _device_of(args: dict[str, str]) -> DeviceChoice:
    kind = args["model_instance_kind"]
    if kind == "GPU":
        return int(args["model_instance_device_id"])
    return "cpu" if kind == "CPU" else None


def _code_of(error: Exception) -> Any:
    codes = pb_utils.TritonError
    if isinstance(error, ImageError | TensorError | ThresholdError):
        return codes.INVALID_ARG
    return codes.UNAVAILABLE if isinstance(error, BackendError) else codes.INTERNAL
