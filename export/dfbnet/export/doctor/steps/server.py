"""`dfbnet serve` under load, against the same server with `--main-only`."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import format_thresholds
from dfbnet.export.doctor.isolation import TaskSkippedError
from dfbnet.export.doctor.report import Served, ServerTiming
from dfbnet.export.doctor.steps.context import Publish, StepContext
from dfbnet.export.doctor.steps.http_load import LOOPBACK, Client, LoadStats
from dfbnet.export.doctor.steps.subject import open_subject
from dfbnet.export.target import ServingTarget

_ROUNDS, _TURN_SECONDS, _WARM_UP_SECONDS = 3, 3.0, 1.0
# Enough to fill a GPU's batches. On a CPU, more would only wait.
_CONNECTIONS_ON_GPU, _CONNECTIONS_PER_CORE = 256, 2
# In flight at once: half of what a server accepts, so that large images are not refused.
_MAX_BYTES = 256 << 20
# Every other variable of ours is an option of `serve`, such as a key or a folder to learn in.
_PASSED_ON = ("DFBNET_CACHE", "DFBNET_CUDA_GRAPHS")


def run(context: StepContext, publish: Publish) -> None:
    # Before a bundle is exported for nothing.
    if missing := [name for name in ("fastapi", "uvicorn") if not find_spec(name)]:
        raise TaskSkippedError(f"it needs {missing[0]}, which is not installed")
    context.on_best_backend(partial(_measure, context, publish))


def _measure(context: StepContext, publish: Publish, target: ServingTarget) -> None:
    subject = open_subject(context, target)
    subject.model.close()
    images = [path.read_bytes() for path in subject.files]
    connections = connections_for(subject.model, images)
    rounds = load_both(subject.model, images, connections, context.scratch)
    for count, served in enumerate(rounds, 1):
        publish(ServerTiming(setup=subject.setup, connections=connections, rounds=count, **served))


def connections_for(model: Model, images: Sequence[bytes]) -> int:
    wanted = _CONNECTIONS_PER_CORE * usable_cores() if model.gpu is None else _CONNECTIONS_ON_GPU
    return max(1, min(wanted, _MAX_BYTES * len(images) // sum(map(len, images))))


def load_both(
    model: Model, images: Sequence[bytes], connections: int, scratch: Path
) -> Iterator[dict[str, Served]]:
    """Serves the model, with and without its exits. Yields the totals after each round."""
    device = "cpu" if model.gpu is None else str(model.gpu)
    common = [str(model.bundle.folder), "--backend", model.backend, "--device", device]
    arms = {"cascade": ["--thresholds", format_thresholds(model.thresholds)]}
    arms["full_model"] = ["--main-only"]
    with ExitStack() as stack:
        logs = {name: scratch / f"{name}.log" for name in arms}
        servers = {name: _start(stack, [*common, *arms[name]], logs[name]) for name in arms}
        clients = {
            name: Client(_port(server, logs[name]), images, connections)
            for name, server in servers.items()
        }
        for client in clients.values():
            client.load(_WARM_UP_SECONDS, LoadStats())
        all_stats = {name: LoadStats() for name in arms}
        for _ in range(_ROUNDS):
            for name, client in clients.items():
                client.load(_TURN_SECONDS, all_stats[name])
            yield {name: stats.summary(len(model.thresholds)) for name, stats in all_stats.items()}


def _start(stack: ExitStack, arguments: list[str], log: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "dfbnet.cli", "serve", "--host", LOOPBACK, "--port", "0"]
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _PASSED_ON or not name.startswith("DFBNET_")
    }
    with log.open("wb") as output:
        server = subprocess.Popen(
            [*command, *arguments], stdout=output, stderr=output, env=environment
        )
    # It has no error budget or sample to save.
    stack.enter_context(server)
    stack.callback(server.kill)
    return server


def _port(server: subprocess.Popen[bytes], log: Path) -> int:
    """Waits until the server is ready. The step's timeout ends the wait."""
    while True:
        has_ended, text = server.poll() is not None, log.read_text(errors="replace")
        if found := re.search(rf"http://{re.escape(LOOPBACK)}:(\d+)\s", text):
            return int(found[1])
        if has_ended:
            if missing := re.search(r"this needs (\S+), which", text):
                raise TaskSkippedError(f"it needs {missing[1]}, which is not installed")
            last_line = text.strip().rpartition("\n")[2]
            raise DfbnetError(f"the server ended with status {server.returncode}: {last_line}")
        time.sleep(0.05)
