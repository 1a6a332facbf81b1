"""The process that has the models. It starts the workers, and replaces any that dies or hangs."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from mmap import mmap

from dfbnet.engines.child_process import ChildProcess, describe_exit
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.decoder_processes import memory_file
from dfbnet.engines.model import Model
from dfbnet.server.core.decoding import default_decoders
from dfbnet.server.core.local_host import LocalHost
from dfbnet.server.core.queue_usage import ROW_BYTES, QueueUsage
from dfbnet.server.kserve.repository import check_fit, read_configs
from dfbnet.server.listening import listeners, url_of
from dfbnet.server.settings import Address, Settings
from dfbnet.server.workers.dispatcher import Dispatcher, WorkerConnection
from dfbnet.server.workers.heartbeat import until_hung
from dfbnet.server.workers.image_slots import ImageSlots
from dfbnet.server.workers.messages import Ping, Pong, Stop
from dfbnet.server.workers.worker import WorkerConfig, main

log = logging.getLogger(__name__)

# To start a replacement. Its share of the connections waits meanwhile, so the server then gives up.
_TRIES, _RETRY_SECONDS = 10, 1
# For a worker to stop, beyond its requests' timeouts.
_MARGIN_SECONDS = 10


class _DidNotStartError(Exception):
    pass


class Owner:
    def __init__(self, models: Sequence[Model], settings: Settings, address: Address) -> None:
        self._workers = address.workers or 1
        self._address = address
        self._queue_file = memory_file(self._workers * ROW_BYTES)
        self._triton_configs = read_configs(settings)
        queue = QueueUsage(mmap(self._queue_file, 0))
        check = partial(check_fit, self._triton_configs)
        self._host = LocalHost(models, settings, queue, check, reload_on_sighup=True)
        self._dispatcher = Dispatcher(self._host)
        decoders = settings.decoders or default_decoders(self._workers)
        self._worker_settings = settings.model_copy(update={"decoders": decoders})
        self._not_yet_ready = set(range(self._workers))
        self._stopping = asyncio.Event()
        self._seconds_to_stop = settings.upload_timeout + settings.deadline + _MARGIN_SECONDS

    async def serve(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        async with self._host.running():
            # Held open here, so that connections wait for a worker that is being replaced.
            with listeners(self._address) as sockets:
                tasks = [asyncio.create_task(self._supervise(*each)) for each in enumerate(sockets)]
                await asyncio.wait(tasks)
            await asyncio.gather(*tasks)

    async def _supervise(self, index: int, listener: socket.socket) -> None:
        """Keeps a worker on this socket, or else stops the server."""
        tries_left = 1
        try:
            while not self._stopping.is_set():
                try:
                    await self._run_worker(index, listener)
                    tries_left = _TRIES
                except (OSError, _DidNotStartError) as error:
                    if not (tries_left := tries_left - 1):
                        raise DfbnetError(f"a worker cannot start: {error}") from error
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._stopping.set()

    async def _run_worker(self, index: int, listener: socket.socket) -> None:
        with closing(ImageSlots(self._host.settings)) as slots:
            process, connection = await self._start(index, listener, slots)
            announcing = asyncio.create_task(self._announce(index, connection, listener))
            stopping = asyncio.create_task(
                self._stop_with_the_server(process, connection, listener)
            )
            watching = asyncio.create_task(self._kill_if_hung(process, connection))
            await connection.link.closed.wait()
            watching.cancel()
            announcing.cancel()
            stopping.cancel()
            self._dispatcher.disconnect(connection)
            ending = describe_exit(await asyncio.to_thread(process.stop))
        self._host.queue.release(index)
        if not self._stopping.is_set():
            if not connection.ready.is_set():
                raise _DidNotStartError(f"it {ending}")
            log.warning("A worker %s, and is being replaced", ending)

    async def _start(
        self, index: int, listener: socket.socket, slots: ImageSlots
    ) -> tuple[ChildProcess, WorkerConnection]:
        inherited = (listener.fileno(), self._queue_file)
        passed = (*inherited, *slots.descriptors)
        known = (self._address, self._worker_settings, self._triton_configs)
        config = WorkerConfig(*known, index, *inherited, slots.descriptors)
        process = ChildProcess(
            main, *passed, arguments=[config], seconds_to_stop=self._seconds_to_stop
        )
        end = socket.socket(fileno=os.dup(process.link.fileno()))
        return process, await self._dispatcher.connect(end, slots)

    async def _announce(
        self, index: int, connection: WorkerConnection, listener: socket.socket
    ) -> None:
        await connection.ready.wait()
        if self._not_yet_ready == {index} and not self._stopping.is_set():
            log.info("Serving on %s with %d workers", url_of(listener), self._workers)
        self._not_yet_ready.discard(index)

    async def _kill_if_hung(self, process: ChildProcess, connection: WorkerConnection) -> None:
        ping = partial(connection.link.call, Ping(), Pong)
        _kill(process, await until_hung(process.pid, ping, self._host.settings))

    async def _stop_with_the_server(
        self, process: ChildProcess, connection: WorkerConnection, listener: socket.socket
    ) -> None:
        await self._stopping.wait()
        # Or the kernel would go on accepting connections that no one will read.
        listener.close()
        connection.link.tell(Stop())
        await asyncio.sleep(self._seconds_to_stop)
        _kill(process, "has not stopped in time")


def _kill(process: ChildProcess, problem: str) -> None:
    log.error("Worker %d %s, and is killed", process.pid, problem)
    process.kill()
