"""The process that has the models. It starts the front ends, and replaces any that dies."""

import asyncio
import logging
import pickle
import signal
import socket
import sys
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from mmap import mmap

from dfbnet.engines.errors import BackendError, DfbnetError
from dfbnet.engines.model import Model
from dfbnet.server.core.decoders import default_decoders
from dfbnet.server.core.host import ModelHost
from dfbnet.server.core.ledger import ROW_BYTES, Ledger
from dfbnet.server.kserve.repository import check_fit, read_configs
from dfbnet.server.listening import listeners, url_of
from dfbnet.server.processes.dispatcher import Dispatcher
from dfbnet.server.processes.messages import Briefing, Edition
from dfbnet.server.processes.slots import memory_file
from dfbnet.server.settings import Address, Settings

log = logging.getLogger(__name__)

# -P keeps the working folder off the import path.
_FRONT_END = (sys.executable, "-P", "-m", "dfbnet.server.processes.front_end")
# In seconds: for a busy front end's counts, and before one that could not start is tried again.
_COUNTS_WAIT, _RETRY_WAIT = 0.25, 1
# Beyond its requests' own limits, before a front end that does not respond is killed.
_MARGIN_SECONDS = 10
# For a replacement. Its share of the connections waits meanwhile, so the server then gives up.
_TRIES = 10


class _DidNotStartError(Exception):
    pass


@dataclass(frozen=True)
class _FrontEnd:
    process: asyncio.subprocess.Process
    dispatcher: Dispatcher


class Owner:
    def __init__(self, models: Sequence[Model], settings: Settings, address: Address) -> None:
        workers = address.workers or 1
        self._address = address
        self._ledger_file = memory_file(workers * ROW_BYTES)
        self._triton_configs = read_configs(settings)
        ledger, check = Ledger(mmap(self._ledger_file, 0)), partial(check_fit, self._triton_configs)
        self._host = ModelHost(models, settings, ledger, check)
        self._host.on_reload.append(self._switch_edition)
        decoders = settings.decoders or default_decoders(workers)
        self._their_settings = settings.model_copy(update={"decoders": decoders})
        self._editions = {0: self._host.registry}
        self._front_ends: dict[int, _FrontEnd] = {}
        self._stopping = asyncio.Event()
        # Held while a front end starts, so that it misses no new edition, nor the order to stop.
        self._roster = asyncio.Lock()

    async def serve(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        async with self._host.running(reload_on_sighup=True):
            # Held open here, so that connections wait for a front end that is being replaced.
            with listeners(self._address) as sockets:
                keepers = [asyncio.create_task(self._keep(*seat)) for seat in enumerate(sockets)]
                announcing = asyncio.create_task(self._announce(sockets))
                await self._stopping.wait()
                announcing.cancel()
                await self._roster.acquire()
            self._roster.release()
            await asyncio.gather(*map(self._stop, list(self._front_ends.values())))
            await asyncio.gather(*keepers)

    async def _keep(self, row: int, listener: socket.socket) -> None:
        """Keeps a front end on this socket, or else stops the server."""
        tries_left = 1
        try:
            while not self._stopping.is_set():
                try:
                    await self._run_one(row, listener)
                    tries_left = _TRIES
                except (OSError, _DidNotStartError) as error:
                    if not (tries_left := tries_left - 1):
                        raise DfbnetError(f"a worker cannot start: {error}") from error
                    await asyncio.sleep(_RETRY_WAIT)
        finally:
            self._stopping.set()

    async def _run_one(self, row: int, listener: socket.socket) -> None:
        async with self._roster:
            if self._stopping.is_set():
                return
            front_end = self._front_ends[row] = await self._start(row, listener)
        status = await front_end.process.wait()
        await front_end.dispatcher.link.closed.wait()
        del self._front_ends[row]
        front_end.dispatcher.close()
        self._host.ledger.release(row)
        if not self._stopping.is_set():
            if not front_end.dispatcher.is_ready.is_set():
                raise _DidNotStartError(f"it ended with status {status}")
            log.warning("A worker ended with status %d, and is being replaced", status)

    async def _start(self, row: int, listener: socket.socket) -> _FrontEnd:
        dispatcher = Dispatcher(self._host, self._editions, self._gather_counts)
        with ExitStack() as on_failure:
            on_failure.callback(dispatcher.close)
            ours, theirs = socket.socketpair()
            with theirs:
                await dispatcher.link.open(ours)
                slots = dispatcher.slots.descriptor
                inherited = (listener.fileno(), theirs.fileno(), slots, self._ledger_file)
                process = await asyncio.create_subprocess_exec(
                    *_FRONT_END, stdin=asyncio.subprocess.PIPE, pass_fds=inherited
                )
            on_failure.pop_all()
        known = (self._address, self._their_settings, self._triton_configs, self._edition())
        assert process.stdin
        process.stdin.write(pickle.dumps(Briefing(*known, row, *inherited)))
        process.stdin.close()
        return _FrontEnd(process, dispatcher)

    async def _announce(self, sockets: Sequence[socket.socket]) -> None:
        # The keepers have asked for the lock before, so each has started its first by now.
        async with self._roster:
            first = list(self._front_ends.values())
        for front_end in first:
            await front_end.dispatcher.is_ready.wait()
        log.info("Serving on %s with %d workers", url_of(sockets[0]), len(sockets))

    def _edition(self) -> Edition:
        number = max(self._editions)
        deployments = self._editions[number].deployments.values()
        return Edition(number, tuple(item.manifest for item in deployments))

    async def _switch_edition(self) -> None:
        """Returns once no front end has a request for the old models."""

        async def switch(front_end: _FrontEnd) -> None:
            with suppress(BackendError):
                await front_end.dispatcher.link.ask("switch_to", self._edition())

        async with self._roster:
            old = max(self._editions)
            self._editions[old + 1] = self._host.registry
            told = list(self._front_ends.values())
        await asyncio.gather(*(self._in_time(item, switch(item)) for item in told))
        del self._editions[old]

    async def _stop(self, front_end: _FrontEnd) -> None:
        front_end.dispatcher.link.tell("stop")
        await self._in_time(front_end, front_end.process.wait())

    async def _in_time(self, front_end: _FrontEnd, work: Awaitable[object]) -> None:
        limits = self._host.settings
        try:
            await asyncio.wait_for(work, limits.upload_timeout + limits.deadline + _MARGIN_SECONDS)
        except TimeoutError:
            log.error("A worker does not respond, and is killed")
            with suppress(ProcessLookupError):
                front_end.process.kill()
            await front_end.dispatcher.link.closed.wait()

    async def _gather_counts(self) -> None:
        """Those that come late are in the next reading."""
        asked = [item.dispatcher.link.ask("hand_in_counts") for item in self._front_ends.values()]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*asked, return_exceptions=True), _COUNTS_WAIT)
