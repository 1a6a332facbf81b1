"""The process that has the models. It starts the workers, and replaces any that dies or hangs."""

import asyncio
import logging
import pickle
import signal
import socket
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from mmap import mmap

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.decoder_processes import memory_file
from dfbnet.engines.model import Model
from dfbnet.server.core.decoding import default_decoders
from dfbnet.server.core.local_host import LocalHost
from dfbnet.server.core.queue_usage import ROW_BYTES, QueueUsage
from dfbnet.server.kserve.repository import check_fit, read_configs
from dfbnet.server.listening import listeners, url_of
from dfbnet.server.settings import Address, Settings
from dfbnet.server.workers.dispatcher import Connection, Dispatcher
from dfbnet.server.workers.heartbeat import until_hung
from dfbnet.server.workers.image_slots import ImageSlots
from dfbnet.server.workers.messages import Ping, Pong, Stop
from dfbnet.server.workers.worker import COMMAND, WorkerConfig

log = logging.getLogger(__name__)

# For a replacement. Its share of the connections waits meanwhile, so the server then gives up.
_TRIES, _RETRY_SECONDS = 10, 1
# For a worker to stop, beyond its requests' own limits.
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
            status = await process.wait()
            watching.cancel()
            await connection.link.closed.wait()
            announcing.cancel()
            stopping.cancel()
            self._dispatcher.disconnect(connection)
        self._host.queue.release(index)
        if not self._stopping.is_set():
            if not connection.ready.is_set():
                raise _DidNotStartError(f"it ended with status {status}")
            log.warning("A worker ended with status %d, and is being replaced", status)

    async def _start(
        self, index: int, listener: socket.socket, slots: ImageSlots
    ) -> tuple[Process, Connection]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            inherited = (listener.fileno(), theirs.fileno(), self._queue_file)
            passed = (*inherited, *slots.descriptors)
            process = await asyncio.create_subprocess_exec(*COMMAND, stdin=PIPE, pass_fds=passed)
            connection = await self._dispatcher.connect(socket.socket(fileno=ours.detach()), slots)
        known = (self._address, self._worker_settings, self._triton_configs)
        assert process.stdin
        process.stdin.write(
            pickle.dumps(WorkerConfig(*known, index, *inherited, slots.descriptors))
        )
        process.stdin.close()
        return process, connection

    async def _announce(self, index: int, connection: Connection, listener: socket.socket) -> None:
        await connection.ready.wait()
        if self._not_yet_ready == {index} and not self._stopping.is_set():
            log.info("Serving on %s with %d workers", url_of(listener), self._workers)
        self._not_yet_ready.discard(index)

    async def _kill_if_hung(self, process: Process, connection: Connection) -> None:
        ping = partial(connection.link.call, Ping(), Pong)
        _kill(process, await until_hung(process.pid, ping, self._host.settings))

    async def _stop_with_the_server(
        self, process: Process, connection: Connection, listener: socket.socket
    ) -> None:
        await self._stopping.wait()
        # Else the kernel would go on accepting connections that no one will read.
        listener.close()
        connection.link.tell(Stop())
        limits = self._host.settings
        await asyncio.sleep(limits.upload_timeout + limits.deadline + _MARGIN_SECONDS)
        _kill(process, "has not stopped in time")


def _kill(process: Process, fault: str) -> None:
    log.error("Worker %d %s, and is killed", process.pid, fault)
    with suppress(ProcessLookupError):
        process.kill()
