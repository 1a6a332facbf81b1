"""Whether the host keeps a GPU busy: this source and another, interleaved, on `timed_gpu.py`.

Each figure is taken in a process of its own, and is the median of the rounds.
"""

import asyncio
import gc
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from typing import Annotated, Any, get_type_hints

import typer
import uvloop

from dfbnet.engines.model import Model
from dfbnet.engines.terminal import run_program
from dfbnet.server.core.local_host import LocalHost
from dfbnet.server.core.queue_usage import QueueUsage
from dfbnet.server.listening import tune_interpreter
from dfbnet.server.settings import Settings
from dfbnet.server.workers.dispatcher import Dispatcher
from dfbnet.server.workers.remote_host import RemoteHost
from support.source_tree import python_path
from support.timed_gpu import TimedGpu, decoded_images, write_bundle

_QUEUE, _LONE, _REQUESTS = 16_384, 3_000, 20_000


def _loaded(
    bundle: Path, scale: float, is_shared: bool = True
) -> tuple[TimedGpu, Model, list[Any]]:
    (gpu := TimedGpu(scale)).install()
    model, images = Model.load(bundle, backend="tensorrt", device=0), decoded_images(is_shared)
    # As a job and a server do, so that no collection walks all that was imported.
    gc.freeze()
    return gpu, model, images


def _full_queue(bundle: Path, scale: float, is_shared: bool = True) -> tuple[float, ...]:
    """For each image: the seconds in all, in the networks and on the host; and the driver calls."""
    gpu, model, images = _loaded(bundle, scale, is_shared)
    queue = images * (_QUEUE // len(images))
    gpu.busy_seconds, gpu.calls, started, used = 0, 0, perf_counter(), process_time()
    model.chain.complete(queue, [model.thresholds] * _QUEUE)
    wall, host = perf_counter() - started, process_time() - used
    return wall / _QUEUE, gpu.busy_seconds / _QUEUE, host / _QUEUE, gpu.calls / _QUEUE


def busy(bundle: Path) -> dict[str, float]:
    wall, networks, _, _ = _full_queue(bundle, 1)
    return {"GPU busy, %": 100 * networks / wall, "Images a second": 1 / wall}


def chain(bundle: Path) -> dict[str, float]:
    _, _, host, calls = _full_queue(bundle, 0)
    return {"Host time an image, µs": 1e6 * host, "Driver calls for 32 images": 32 * calls}


def unshared(bundle: Path) -> dict[str, float]:
    _, _, host, _ = _full_queue(bundle, 0, is_shared=False)
    return {"Host time an image that must be copied, µs": 1e6 * host}


def lone(bundle: Path) -> dict[str, float]:
    _, model, images = _loaded(bundle, 0, is_shared=False)
    started = process_time()
    for number in range(_LONE):
        model.chain.complete([images[number % len(images)]], [model.thresholds])
    return {"Host time for a lone image, µs": 1e6 * (process_time() - started) / _LONE}


def _owner_seconds(bundle: Path, in_flight: int, requests: int) -> float:
    """All the owner's threads, while a worker that does nothing else sends it one image a call."""
    settings, (ours, theirs) = Settings(bundles=(bundle,), device=0), socket.socketpair()
    _, model, images = _loaded(bundle, 0)
    # Whichever class this source has for them.
    slots = get_type_hints(Dispatcher.connect)["slots"](settings)

    async def work() -> None:
        host, numbers = RemoteHost(theirs, slots, QueueUsage(), settings), iter(range(requests))

        async def client() -> None:
            for number in numbers:
                await host.models.find(None).infer([images[number % len(images)]], None)

        async with host.running():
            await asyncio.gather(*(client() for _ in range(in_flight)))

    async def own() -> float:
        async with (host := LocalHost([model], settings)).running():
            # As `dfbnet serve` does.
            tune_interpreter()
            started = process_time()
            await (await Dispatcher(host).connect(ours, slots)).link.closed.wait()
            assert host.answers.by_exit.total() == requests
            return (process_time() - started) / requests

    # Here the exits cannot pay, and the owner would say so.
    logging.disable(logging.WARNING)
    if not os.fork():
        # Or it would wait for ever on an owner that has failed.
        ours.close()
        uvloop.run(work())
        os._exit(0)
    theirs.close()
    return uvloop.run(own())


def owner(bundle: Path) -> dict[str, float]:
    return {
        "The owner's time for a request, 256 at once, µs": 1e6
        * _owner_seconds(bundle, 256, _REQUESTS)
    }


def idle_owner(bundle: Path) -> dict[str, float]:
    return {"The same, one at a time, µs": 1e6 * _owner_seconds(bundle, 1, _LONE)}


MEASURES: dict[str, Callable[[Path], dict[str, float]]] = {
    measure.__name__: measure for measure in (busy, chain, unshared, lone, owner, idle_owner)
}


def _measured(name: str, bundle: str, source: Path) -> dict[str, float]:
    code = f"import host_time as h; print(h.json.dumps(h.{name}(h.Path({bundle!r}))))"
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": python_path(source)},
    )
    figures: dict[str, float] = json.loads(output)
    return figures


def host_time(
    against: Annotated[Path, typer.Option(help="Another source tree, such as a release's.")],
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    only: Annotated[list[str] | None, typer.Option(help=", ".join(MEASURES))] = None,
) -> None:
    """Prints each figure for the other source and for this one, and their ratio with its range."""
    sources = against.resolve(), Path(__file__).resolve().parents[1]
    with tempfile.TemporaryDirectory() as bundle:
        write_bundle(Path(bundle))
        for name in only or MEASURES:
            pairs = [[_measured(name, bundle, source) for source in sources] for _ in range(rounds)]
            for figure in pairs[0][0]:
                theirs, ours = (median(pair[side][figure] for pair in pairs) for side in (0, 1))
                ratios = [now[figure] / before[figure] for before, now in pairs]
                spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"{figure:<50}{theirs:9.1f}{ours:9.1f}  {spread}", flush=True)


if __name__ == "__main__":
    run_program(lambda: typer.run(host_time))
