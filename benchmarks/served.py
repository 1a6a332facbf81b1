"""Whether a real server gives the speed-up that `optimize` printed, under a load of real photos.

Two servers of one bundle take turns, one with `--main-only`. Each turn is the same photos, and each
connection sends its next request when the last is answered. A rate is over all of a server's turns.
"""

import asyncio
import base64
import json
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.terminal import run_program, track
from support.photos import read_photos
from support.raw_http import Connection, Reply, post
from support.server_process import server_process

_MOST_PHOTOS = 5000


@dataclass
class Side:
    port: int
    seconds: list[float] = field(default_factory=list)
    answers: list[dict[str, Any]] = field(default_factory=list)

    def take_turn(self, requests: Sequence[bytes], connections: int) -> None:
        started = perf_counter()
        replies = asyncio.run(_closed_loop(self.port, requests, connections))
        self.seconds.append(perf_counter() - started)
        for reply in replies:
            if reply.status != 200 or b'"error":' in reply.body:
                raise DfbnetError(f"the server answered {reply.status}: {reply.body[:300]!r}")
            self.answers += json.loads(reply.body)["results"]

    def column(self, name: str) -> list[int]:
        return [answer[name] for answer in self.answers]


async def _closed_loop(port: int, requests: Sequence[bytes], connections: int) -> list[Reply]:
    waiting, replies = enumerate(requests), dict[int, Reply]()

    async def client() -> None:
        with closing(await Connection.open(port)) as connection:
            for number, request in waiting:
                replies[number] = await connection.ask(request)

    await asyncio.gather(*(client() for _ in range(connections)))
    return [replies[number] for number in range(len(requests))]


def requests_of(photos: Sequence[bytes], per_request: int) -> list[bytes]:
    texts = [base64.b64encode(photo).decode() for photo in photos]
    bodies = (
        json.dumps({"images": texts[start : start + per_request], "top_k": 1}).encode()
        for start in range(0, len(texts), per_request)
    )
    return [post("/classify/batch", body, "Content-Type: application/json") for body in bodies]


def compare(
    ports: tuple[int, int], turns: Sequence[Sequence[bytes]], connections: int
) -> dict[str, Any]:
    """The ports are the cascade's and the full model's."""
    for port in ports:
        Side(port).take_turn(turns[0], connections)
    sides = cascade, full = [Side(port) for port in ports]
    for number, requests in enumerate(track(turns, "Loading")):
        for side in sides[:: 1 if number % 2 else -1]:
            side.take_turn(requests, connections)
    photos = len(full.answers)
    return {
        "photos": photos,
        "per_second": photos / sum(cascade.seconds),
        "main_per_second": photos / sum(full.seconds),
        "speedup": sum(full.seconds) / sum(cascade.seconds),
        "changed": np.mean(np.not_equal(cascade.column("class_id"), full.column("class_id"))),
        "exit_ratios": (np.bincount(cascade.column("exit"))[1:] / photos).tolist(),
    }


def served(
    bundle: Path,
    data: Annotated[Path, typer.Option(help="Real photos.")],
    connections: Annotated[int, typer.Option(min=1, max=256)] = 1,
    per_request: Annotated[int, typer.Option(min=1, max=256, help="Photos.")] = 1,
    turn: Annotated[int, typer.Option(min=1, help="Photos that a server gets in a row.")] = 50,
    passes: Annotated[int, typer.Option(min=1, max=200, help="Over the photos.")] = 1,
    flags: Annotated[str, typer.Option(help="For both servers.")] = "",
) -> None:
    """The defaults suit a CPU. A GPU needs a full queue, and turns of a second or more."""
    photos = read_photos(data, _MOST_PHOTOS) * passes
    turns = [requests_of(photos[at : at + turn], per_request) for at in range(0, len(photos), turn)]
    with ExitStack() as running:
        cascade, full = (
            running.enter_context(server_process(bundle, *shlex.split(flags), *more))
            for more in ([], ["--main-only"])
        )
        result = compare((cascade.port, full.port), turns, connections)
        about = cascade.ask("/model")
    setting = {name: about[name] for name in ("backend", "device", "precision", "compute_saved")}
    print(json.dumps(setting | result, indent=2))


if __name__ == "__main__":
    run_program(lambda: typer.run(served))
