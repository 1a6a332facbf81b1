"""A worker's access to the models: each call of the interface crosses the link to the owner."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from typing import assert_never

import numpy as np

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.engines.prediction import Prediction, prediction_from
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.thresholds import PartialThresholds
from dfbnet.server.core.counters import ModelUsage, RequestCounters
from dfbnet.server.core.history import History
from dfbnet.server.core.interface import ModelSet
from dfbnet.server.core.model_info import ModelInfo
from dfbnet.server.core.queue_usage import QueueUsage
from dfbnet.server.settings import Limits
from dfbnet.server.workers import messages
from dfbnet.server.workers.image_slots import ImageSlots
from dfbnet.server.workers.link import Link
from dfbnet.server.workers.messages import ToOwner, ToWorker

# In seconds. A short deadline for images must not fail calls for health or metrics.
_MIN_TIMEOUT = 5


class RemoteModel:
    def __init__(
        self,
        manifest: Manifest,
        sample_chance: float,
        decodes_on_gpu: bool,
        generation: int,
        link: Link[ToWorker, ToOwner],
        slots: ImageSlots,
    ) -> None:
        self.manifest = manifest
        self.version = manifest.version
        self.thresholds = manifest.thresholds
        self.sample_chance = sample_chance
        self.decodes_on_gpu = decodes_on_gpu
        self._task = task_of(manifest)
        self._generation = generation
        self._link = link
        self._slots = slots

    async def infer(
        self, images: Sequence[Prepared], thresholds: PartialThresholds | None, trial: bool = False
    ) -> list[Prediction | DfbnetError]:
        slots, free = self._slots.write(images)
        call = messages.Infer(self._generation, self.manifest.name, slots, thresholds, trial)
        # Cancelled images keep their slots until the owner has marked them unwanted.
        reply = await self._link.call(call, messages.InferReply, free)
        self.sample_chance = reply.sample_chance
        return [self._result(answer) for answer in reply.answers]

    def _result(self, answer: messages.ImageAnswer | messages.Failed) -> Prediction | DfbnetError:
        if isinstance(answer, messages.Failed):
            return answer.error()
        scores = np.frombuffer(answer.scores, np.float32)
        return prediction_from(
            self.manifest,
            self._task,
            scores,
            answer.class_id,
            answer.gate,
            answer.exit,
            answer.fused,
            answer.thresholds,
            answer.outside_bound,
        )


class RemoteHost:
    def __init__(
        self, end: socket.socket, slots: ImageSlots, queue: QueueUsage, limits: Limits
    ) -> None:
        self.queue = queue
        self.requests = RequestCounters()
        self.models = ModelSet[RemoteModel]((), generation=-1)
        # Called when the owner sends `Stop`, or is gone.
        self.on_stop: Callable[[], None] = lambda: None
        self.is_decoding_stalled: Callable[[], bool] = lambda: False
        self._link = Link[ToWorker, ToOwner](ToWorker, self._handle)
        self._end = end
        self._slots = slots
        self._timeout = max(limits.deadline, _MIN_TIMEOUT)
        self._has_models = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._link.open(self._end)
        watch = asyncio.create_task(self._end_with_the_owner())
        try:
            with closing(self._link):
                await self._has_models.wait()
                yield
        finally:
            watch.cancel()

    def tell_ready(self) -> None:
        self._link.tell(messages.Ready())

    async def check_health(self) -> None:
        await self._link.ask(messages.CheckHealth(), messages.Done, self._timeout)

    async def describe(self, model: str) -> ModelInfo:
        reply = await self._link.ask(
            messages.GetModelInfo(model), messages.ModelInfoReply, self._timeout
        )
        return reply.info

    async def history(self, model: str) -> History:
        reply = await self._link.ask(
            messages.GetHistory(model), messages.HistoryReply, self._timeout
        )
        return reply.history

    async def usage(self, model: str) -> ModelUsage:
        return (
            await self._link.ask(messages.GetUsage(model), messages.UsageReply, self._timeout)
        ).usage

    async def metrics(self) -> bytes:
        return (
            await self._link.ask(messages.GetMetrics(), messages.MetricsReply, self._timeout)
        ).text

    def keep_sample(self, model: str, image: bytes | str, scores: bytes) -> None:
        if isinstance(image, str):
            self._link.tell(messages.KeepSample(model, scores, base64=image))
        else:
            self._link.tell(messages.KeepSample(model, scores, file=image))

    async def _handle(self, message: ToWorker) -> messages.Pong | None:
        match message:
            case messages.UseModels(generation, manifests, chances, on_gpu):
                models = (
                    RemoteModel(*each, generation, self._link, self._slots)
                    for each in zip(manifests, chances, on_gpu, strict=True)
                )
                old, self.models = self.models, ModelSet(models, generation)
                self._has_models.set()
                await old.wait_until_unused()
            case messages.FlushCounts():
                counted, self.requests = self.requests, RequestCounters()
                self._link.tell(messages.AddCounts(counted.statuses, counted.stages))
            case messages.Ping():
                return messages.Pong(self.is_decoding_stalled())
            case messages.Stop():
                self.on_stop()
            case _:
                assert_never(message)
        return None

    async def _end_with_the_owner(self) -> None:
        await self._link.closed.wait()
        self._has_models.set()
        self.on_stop()
