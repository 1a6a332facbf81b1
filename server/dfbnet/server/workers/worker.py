"""A worker's process. The owner starts it, and it ends when the owner does."""

import gc
import logging
import os
import signal
import socket
from dataclasses import dataclass
from mmap import mmap
from multiprocessing.connection import Connection

import uvloop

from dfbnet.engines.terminal import run_program
from dfbnet.server.app import app_around
from dfbnet.server.core.queue_usage import QueueUsage
from dfbnet.server.core.service import InferenceService
from dfbnet.server.http.server import HttpServer
from dfbnet.server.json_logs import log_as_json
from dfbnet.server.kserve.repository import OriginalModel
from dfbnet.server.listening import tune_interpreter
from dfbnet.server.settings import Address, Settings
from dfbnet.server.workers.image_slots import ImageSlots
from dfbnet.server.workers.remote_host import RemoteHost


@dataclass(frozen=True)
class WorkerConfig:
    address: Address
    settings: Settings
    triton_configs: list[OriginalModel]
    index: int
    # The file descriptors that the worker inherits.
    listener: int
    queue: int
    slots: tuple[int, int]


def main(link: Connection, config: WorkerConfig, *_inherited: int) -> None:
    # A service manager may send these to every process of the server. The owner acts on them.
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    run_program(lambda: uvloop.run(_serve(socket.socket(fileno=os.dup(link.fileno())), config)))


async def _serve(link: socket.socket, config: WorkerConfig) -> None:
    settings = config.settings
    if settings.log_json:
        log_as_json()
    gc.freeze()
    tune_interpreter()
    queue = QueueUsage(mmap(config.queue, 0), config.index)
    slots = ImageSlots(settings, config.slots)
    host = RemoteHost(link, slots, queue, settings)
    service = InferenceService(host, settings, config.address.workers or 1)
    app = app_around(service, config.address, config.triton_configs, host.tell_ready)
    server = HttpServer(app, config.address, logging.WARNING)
    host.on_stop = server.stop
    host.is_decoding_stalled = service.decoding.is_stalled
    await server.serve([socket.socket(fileno=config.listener)])
