"""The owner's end of the links: workers' calls go to the `LocalHost`, and reloads to workers."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import assert_never

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.prediction import Prediction
from dfbnet.server.core.deployment import Deployment, Outcome
from dfbnet.server.core.local_host import LocalHost
from dfbnet.server.workers import messages
from dfbnet.server.workers.image_slots import ImageSlots
from dfbnet.server.workers.link import Link, Respond
from dfbnet.server.workers.messages import Reply, ToOwner, ToWorker

# The wait for a busy worker's counts. Counts that come later are in the next reading.
_COUNTS_SECONDS = 0.25


class WorkerConnection:
    """The owner's state for one worker."""

    def __init__(self, dispatcher: "Dispatcher", slots: ImageSlots) -> None:
        self.slots = slots
        self.link = Link[ToOwner, ToWorker](
            ToOwner, partial(dispatcher.handle, self), partial(dispatcher.begin, self)
        )
        self.ready = asyncio.Event()
        self.flushing: asyncio.Task[None] | None = None


class Dispatcher:
    def __init__(self, host: LocalHost) -> None:
        self._host = host
        # A request ends on the generation that it began on.
        self._generations = {host.models.generation: host.models}
        self._connections: set[WorkerConnection] = set()
        host.on_reload.append(self._switch_models)

    async def connect(self, end: socket.socket, slots: ImageSlots) -> WorkerConnection:
        connection = WorkerConnection(self, slots)
        await connection.link.open(end)
        self._connections.add(connection)
        connection.link.tell(self._use_models())
        return connection

    def disconnect(self, connection: WorkerConnection) -> None:
        self._connections.remove(connection)
        connection.link.close()

    def begin(
        self, caller: WorkerConnection, message: ToOwner, respond: Respond
    ) -> Callable[[], None] | None:
        """Handles `Infer`, which every request sends, and whose cost a task would double."""
        if not isinstance(message, messages.Infer):
            return None
        model = self._generations[message.generation].find(message.model)
        shape = model.manifest.preprocessing.shape
        images = [caller.slots.read(place, shape) for place in message.slots]
        on_done = partial(_respond_with, respond, model)
        return model.submit(images, message.thresholds, message.trial, on_done)

    async def handle(self, caller: WorkerConnection, message: ToOwner) -> Reply | None:
        host = self._host
        match message:
            case messages.Infer():
                raise AssertionError("`begin` handles it")
            case messages.CheckHealth():
                await host.check_health()
            case messages.GetModelInfo(name):
                return messages.ModelInfoReply(await host.describe(name))
            case messages.GetHistory(name):
                return messages.HistoryReply(await host.history(name))
            case messages.GetUsage(name):
                await self._gather_counts()
                return messages.UsageReply(await host.usage(name))
            case messages.GetMetrics():
                await self._gather_counts()
                return messages.MetricsReply(await host.metrics())
            case messages.KeepSample(name, scores, file, base64):
                host.keep_sample(name, file or base64, scores)
            case messages.AddCounts(statuses, stages):
                host.requests.absorb(statuses, stages)
            case messages.Ready():
                caller.ready.set()
            case _:
                assert_never(message)
        return None

    def _use_models(self) -> messages.UseModels:
        models = self._generations[max(self._generations)]
        chances = [model.sample_chance for model in models.by_name.values()]
        on_gpu = [model.decodes_on_gpu for model in models.by_name.values()]
        return messages.UseModels(models.generation, models.manifests, chances, on_gpu)

    async def _switch_models(self) -> None:
        """Returns once no worker has a request for the old models."""

        async def switch(connection: WorkerConnection) -> None:
            try:
                # With no time limit: the heartbeat kills a hung worker, which ends this call.
                await connection.link.call(self._use_models(), messages.Done)
            except Exception:
                # The worker has ended or cannot switch. Its replacement starts with the new models.
                connection.link.close()

        (old,), new = self._generations, self._host.models
        self._generations[new.generation] = new
        await asyncio.gather(*map(switch, self._connections))
        del self._generations[old]

    async def _gather_counts(self) -> None:
        """A late call is not cancelled, or a worker that is always behind would never count."""

        async def flush(connection: WorkerConnection) -> None:
            with suppress(DfbnetError):
                await connection.link.call(messages.FlushCounts(), messages.Done)

        for connection in self._connections:
            if not connection.flushing or connection.flushing.done():
                connection.flushing = asyncio.create_task(flush(connection))
        if asked := [item.flushing for item in self._connections if item.flushing]:
            await asyncio.wait(asked, timeout=_COUNTS_SECONDS)


def _respond_with(respond: Respond, model: Deployment, outcome: Outcome) -> None:
    if isinstance(outcome, Exception):
        respond(outcome)
    else:
        respond(messages.InferReply([*map(_as_message, outcome)], model.sample_chance))


def _as_message(answer: Prediction | DfbnetError) -> messages.ImageAnswer | messages.Failed:
    if isinstance(answer, DfbnetError):
        return messages.Failed.of(answer)
    return messages.ImageAnswer(
        *(answer.scores.data, answer.class_id, answer.gate, answer.exit, answer.fused),
        *(answer.thresholds, answer.outside_bound),
    )
