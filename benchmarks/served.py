"""Loads a real server with real images, and measures it from JPEG to answer against a baseline.

The baseline is the same server with `--main-only`, or from another source tree. Both get the same
blocks of images, interleaved, and each connection sends its next request when the last is
answered. The result has each server's CPU time for an image, which says how many cores a rate
needs. Linux only.
"""

import asyncio
import base64
import json
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.runtime.task import Floats
from dfbnet.engines.terminal import run_program, track
from support.image_files import read_images
from support.raw_http import ClientConnection, Reply, post
from support.server_process import Server, cpu_seconds, running_server, server_process
from support.source_tree import THIS_TREE, AgainstOption, python_path, simulator_command

_MAX_IMAGES = 5000


@dataclass
class LoadedServer:
    server: Server
    seconds: float = 0
    # Of the owner, and of its workers.
    cpu: Floats = field(default_factory=lambda: np.zeros(2))
    answers: list[dict[str, Any]] = field(default_factory=list)

    def send(self, requests: Sequence[bytes], connections: int) -> None:
        cpu, started = self._cpu_so_far(), perf_counter()
        replies = asyncio.run(_closed_loop(self.server.port, requests, connections))
        self.seconds += perf_counter() - started
        self.cpu += self._cpu_so_far() - cpu
        for reply in replies:
            if reply.status != 200 or b'"error":' in reply.body:
                raise DfbnetError(f"the server answered {reply.status}: {reply.body[:300]!r}")
            self.answers += json.loads(reply.body)["results"]

    def column(self, name: str) -> list[int]:
        return [answer[name] for answer in self.answers]

    def figures(self) -> dict[str, float]:
        count = len(self.answers)
        owner, workers = (1e6 * self.cpu / count).tolist()
        return {"per_second": count / self.seconds, "owner_us": owner, "workers_us": workers}

    def _cpu_so_far(self) -> Floats:
        return np.array([cpu_seconds([self.server.pid]), cpu_seconds(self.server.workers())])


async def _closed_loop(port: int, requests: Sequence[bytes], connections: int) -> list[Reply]:
    waiting, replies = enumerate(requests), dict[int, Reply]()

    async def client() -> None:
        with closing(await ClientConnection.open(port)) as connection:
            for number, request in waiting:
                replies[number] = await connection.ask(request)

    await asyncio.gather(*(client() for _ in range(connections)))
    return [replies[number] for number in range(len(requests))]


def requests_of(images: Sequence[bytes], per_request: int) -> list[bytes]:
    texts = [base64.b64encode(image).decode() for image in images]
    bodies = (
        json.dumps({"images": texts[start : start + per_request], "top_k": 1}).encode()
        for start in range(0, len(texts), per_request)
    )
    return [post("/classify/batch", body, "Content-Type: application/json") for body in bodies]


def compare(
    servers: tuple[Server, Server], blocks: Sequence[Sequence[bytes]], connections: int
) -> dict[str, Any]:
    """The second server is the baseline. The first block also warms both up."""
    for server in servers:
        LoadedServer(server).send(blocks[0], connections)
    sides = ours, baseline = [LoadedServer(server) for server in servers]
    for number, requests in enumerate(track(blocks, "Loading")):
        for side in sides[:: 1 if number % 2 else -1]:
            side.send(requests, connections)
    images = len(baseline.answers)
    return {
        "images": images,
        **ours.figures(),
        "baseline": baseline.figures(),
        "speedup": baseline.seconds / ours.seconds,
        "changed": np.mean(np.not_equal(ours.column("class_id"), baseline.column("class_id"))),
        "exit_ratios": (np.bincount(ours.column("exit"))[1:] / images).tolist(),
    }


def served(
    bundle: Path,
    data: Annotated[Path, typer.Option(help="Real images.")],
    connections: Annotated[int, typer.Option(min=1, max=256)] = 1,
    per_request: Annotated[int, typer.Option(min=1, max=256, help="Images in a request.")] = 1,
    block: Annotated[int, typer.Option(min=1, help="Images that a server gets in a row.")] = 50,
    passes: Annotated[int, typer.Option(min=1, max=200, help="Passes over the images.")] = 1,
    options: Annotated[str, typer.Option(help="Options of `dfbnet serve`, for both.")] = "",
    against: AgainstOption = None,
    free_backend: Annotated[
        bool, typer.Option("--free-backend", help="Replace the model by one that takes no time.")
    ] = False,
) -> None:
    """Measure a server. The defaults suit a CPU; a GPU needs a full queue and long blocks."""

    def start(tree: Path, *more: str) -> AbstractContextManager[Server]:
        arguments, path = (*shlex.split(options), *more), python_path(tree)
        if free_backend:
            # A peer's arguments: the bundle, the port, the processes and the batch size.
            command = [*simulator_command(tree, "free_backend"), bundle, 0, 1, 1, *arguments]
            return running_server(command, PYTHONPATH=path)
        return server_process(bundle, *arguments, PYTHONPATH=path)

    images = read_images(data, _MAX_IMAGES) * passes
    starts = range(0, len(images), block)
    blocks = [requests_of(images[at : at + block], per_request) for at in starts]
    with (
        start(THIS_TREE) as ours,
        start(against) if against else start(THIS_TREE, "--main-only") as baseline,
    ):
        result = compare((ours, baseline), blocks, connections)
        about = ours.ask("/model")
    setting = {name: about[name] for name in ("backend", "device", "precision", "compute_saved")}
    print(json.dumps(setting | result, indent=2))


if __name__ == "__main__":
    run_program(lambda: typer.run(served))
