"""The program of a front end. The owner starts it, and it ends when the owner does."""

import asyncio
import gc
import logging
import pickle
import signal
import socket
import sys
from functools import partial

import uvloop

from dfbnet.engines.terminal import run_program
from dfbnet.server.app import app_around
from dfbnet.server.http.server import HttpServer
from dfbnet.server.listening import tune_interpreter
from dfbnet.server.monitoring.logs import log_as_json
from dfbnet.server.processes.messages import Briefing
from dfbnet.server.processes.remote_engine import RemoteEngine


async def _serve(briefing: Briefing) -> None:
    def stop() -> None:
        server.should_exit = True

    async def end_with_the_owner() -> None:
        await engine.link.closed.wait()
        engine.fail_requests()
        stop()

    engine = RemoteEngine(briefing, stop)
    tell_ready = partial(engine.link.tell, "ready")
    app = app_around(engine, briefing.address, briefing.triton_configs, tell_ready)
    server = HttpServer(app, briefing.address, logging.WARNING)
    await engine.link.open(socket.socket(fileno=briefing.link))
    watch = asyncio.create_task(end_with_the_owner())
    await server.serve([socket.socket(fileno=briefing.listener)])
    watch.cancel()


def _main() -> None:
    # A terminal sends these to every process of the server, and the owner acts on them.
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    briefing = pickle.load(sys.stdin.buffer)
    if briefing.settings.log_json:
        log_as_json()
    gc.freeze()
    tune_interpreter()
    uvloop.run(_serve(briefing))


if __name__ == "__main__":
    run_program(_main)
