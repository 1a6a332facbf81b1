"""One inference call, from its input tensor to its output tensors. For HTTP and gRPC alike."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias, TypeVar

from numpy.typing import NDArray

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.triton.config import TensorInfo
from dfbnet.engines.triton.signature import Signature
from dfbnet.server.core.admission import Reservation
from dfbnet.server.core.deadline import CallerLeft
from dfbnet.server.core.inputs import Image, check_image_count
from dfbnet.server.core.service import InferenceResult, InferenceService
from dfbnet.server.kserve.messages import InferRequest, Output, read_values

Reply = TypeVar("Reply")
Outputs: TypeAlias = Iterator[tuple[Output, NDArray[Any]]]


class Inference:
    """The constructor validates the request, before the work of unpacking its images."""

    def __init__(
        self, service: InferenceService, signature: Signature, message: InferRequest
    ) -> None:
        self.message = message
        self.model_name, self.model_version = signature.name, signature.version
        (self.tensor,) = message.inputs
        self._service = service
        self._signature = signature
        requested = {output.name: output for output in message.outputs}
        self._outputs = [
            requested.get(n) or Output(name=n) for n in signature.requested([*requested])
        ]
        given = TensorInfo(self.tensor.name, self.tensor.datatype, tuple(self.tensor.shape))
        check_image_count(signature.count_images(given), service.settings)

    async def run(
        self,
        binary: bytes,
        reservation: Reservation,
        write_reply: Callable[["Inference", Outputs, InferenceResult], Reply],
        caller_left: CallerLeft | None = None,
        bytes_per_score: int = 0,
    ) -> Reply:
        """`bytes_per_score` is the memory that `write_reply` takes, for the queue to count."""
        signature, tensor = self._signature, self.tensor

        def read(binary: bytes) -> list[Image]:
            return signature.images_in(tensor.name, read_values(tensor, binary))

        is_slow = tensor.data or signature.is_slow_to_read(tensor.name)
        images = await asyncio.to_thread(read, binary) if is_slow else read(binary)
        # The queue counts one copy of the images.
        del binary
        result = await self._service.classify(
            images,
            reservation,
            model=signature.manifest.name,
            thresholds=self.message.parameters.thresholds,
            caller_left=caller_left,
        )
        write = partial(write_reply, self, self._output_values(result), result)
        if len(images) > 1:
            reservation.hold_more(len(images) * result.manifest.score_count * bytes_per_score)
            return await asyncio.to_thread(write)
        return write()

    def _output_values(self, result: InferenceResult) -> Outputs:
        """A generator, so that the work is done on the thread that writes the reply."""
        signature, predictions = self._signature.for_model(result.manifest), []
        for index, answer in enumerate(result.answers):
            # A tensor has no place for one row's error.
            if isinstance(answer, DfbnetError):
                raise type(answer)(f"image {index}: {answer}")
            predictions.append(answer)
        for output in self._outputs:
            count = output.parameters.classification
            yield output, signature.output_values(output.name, predictions, count)
