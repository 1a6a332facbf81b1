"""dfbnet against FastAPI, LitServe, Mosec and Triton on a CPU.

Needs wrk, the `peers` extra, and the Triton that `support/local_triton.py` installs.
"""

import base64
import json
import os
import shutil
from collections import defaultdict
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
import typer
import uvloop
from matplotlib.figure import Figure

from baselines.on_triton import NAME
from baselines.peer_server import PeerServer, start
from dfbnet.engines import DfbnetError
from dfbnet.engines.terminal import run_program, track
from dfbnet.export import default_bundle
from dfbnet.server.kserve.messages import as_binary
from support.image_files import EnlargeOption, read_images
from support.raw_http import at_fixed_rate, infer_request, post

CONNECTIONS = (1, 8, 64)
PEERS = ("FastAPI", "LitServe", "Mosec", "Triton")
# By name: how to start it, and the batch sizes to try. The best counts at each load.
SERVERS = {
    "FastAPI": ("on_fastapi", (1,)),
    "LitServe": ("on_litserve", (1, 8, 32)),
    "Mosec": ("on_mosec", (1, 8, 32)),
    "Mosec, the cascade": ("on_mosec cascade", (1, 8, 32)),
    "Triton": ("on_triton", (1, 8, 32)),
    "Triton, dfbnet package": ("on_triton package", (1,)),
    "dfbnet --main-only": ("--main-only --device cpu", (1,)),
    "dfbnet": ("--device cpu", (1,)),
    "dfbnet, free back end": ("free_backend", (1,)),
}
# The open-loop rate, as a share of the best peer's throughput.
_ARRIVAL_SHARE = 0.7
# A server is left out if that rate is over this share of its own throughput.
_MAX_LOAD = 0.9

Results = dict[str, dict[int, dict[str, float]]]


def requests_for(name: str, images: list[bytes]) -> list[bytes]:
    """The raw file, except for LitServe, which takes JSON, and Triton, which takes a tensor."""
    if name.startswith("Triton"):
        tensors = (as_binary(np.array([image], object)) for image in images)
        return [infer_request(NAME, "image", "BYTES", (1, 1), tensor) for tensor in tensors]
    if name == "LitServe":
        bodies = (json.dumps({"image": base64.b64encode(image).decode()}) for image in images)
        return [
            post("/classify", body.encode(), "Content-Type: application/json") for body in bodies
        ]
    return [post("/classify", image, "Content-Type: application/octet-stream") for image in images]


def closed_loop(servers: dict[str, list[PeerServer]], seconds: int, rounds: int) -> Results:
    runs = defaultdict(list)
    schedule = [
        (name, number, connections)
        for _ in range(rounds)
        for connections in CONNECTIONS
        for name in servers
        for number in range(len(servers[name]))
    ]
    for name, number, connections in track(schedule, "Loading"):
        runs[name, number, connections].append(servers[name][number].wrk(connections, seconds))
    results: Results = {name: {} for name in servers}
    for (name, _, connections), found in runs.items():
        # Not the median, which jumps when a shared machine flips between two speeds.
        typical = {key: fmean(run[key] for run in found) for key in found[0]}
        best = results[name].setdefault(connections, typical)
        results[name][connections] = max(best, typical, key=lambda run: run["per_second"])
    return results


def open_loop(
    servers: dict[str, list[PeerServer]], rate: float, seconds: int, rounds: int
) -> dict[str, list[float]]:
    """p50 and p99 in milliseconds, of the batch size with the lower p99."""
    everyone = [server for variants in servers.values() for server in variants]
    requests = {server.port: cycle(server.requests) for server in everyone}
    waits: dict[int, list[float]] = defaultdict(list)
    for server in track(everyone * rounds, "At a fixed rate"):
        port = server.port
        with server.awake():
            replies = uvloop.run(at_fixed_rate(port, requests[port], rate, seconds, 64))
        waits[port] += (1000 * wait if reply.status == 200 else np.inf for reply, wait in replies)
    return {
        name: min(
            (np.percentile(waits[server.port], [50, 99]).tolist() for server in variants),
            key=lambda pair: pair[1],
        )
        for name, variants in servers.items()
    }


def draw(results: Results, path: Path) -> None:
    figure = Figure((7, 4.6), layout="constrained")
    axes = figure.subplots()
    for name, by_load in results.items():
        if "free" not in name:
            rates, tails = (
                [run[key] for run in by_load.values()] for key in ("per_second", "p99_ms")
            )
            axes.plot(rates, tails, "o-" if "dfbnet" in name else "o--", label=name)
    axes.set(xlabel="Images per second", ylabel="p99, ms", yscale="log", xlim=(0, None))
    axes.set_title("At 1, 8 and 64 connections. Lower and further right is better")
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path)


def peers(
    data: Annotated[Path, typer.Option(help="Real images.")],
    bundle: Annotated[Path | None, typer.Argument(help="By default, the built-in model.")] = None,
    seconds: Annotated[int, typer.Option(min=1, max=120, help="Of each run.")] = 3,
    rounds: Annotated[int, typer.Option(min=1, max=20)] = 3,
    enlarge: EnlargeOption = False,
    plot: Annotated[Path | None, typer.Option(help="Write a PNG or SVG here.")] = None,
) -> None:
    """Load each server, interleaved. The client gets the last core, and the server the others."""
    *cores, last = sorted(os.sched_getaffinity(0))
    if not cores or not shutil.which("wrk"):
        raise DfbnetError("this needs two cores, and the program wrk")
    bundle, images = (bundle or default_bundle("cpu")).resolve(), read_images(data, 5000, enlarge)
    with ExitStack() as running:
        servers = {
            name: [
                running.enter_context(start(kind, bundle, batch, cores, requests_for(name, images)))
                for batch in batches
            ]
            for name, (kind, batches) in SERVERS.items()
        }
        os.sched_setaffinity(0, [last])
        results = closed_loop(servers, seconds, rounds)
        peak = {name: max(run["per_second"] for run in results[name].values()) for name in servers}
        best = max(peak[name] for name in PEERS)
        rate = _ARRIVAL_SHARE * best
        # Past what a server can hold, latency measures only the length of the run.
        able = {name: servers[name] for name in servers if _MAX_LOAD * peak[name] >= rate}
        steady = open_loop(able, rate, seconds, rounds)

    loads = "".join(f"{f'{count} connection(s)':>24}" for count in CONNECTIONS)
    print(f"{'':22}{loads}{f'at {rate:.0f}/s':>16}{'peak over':>12}")
    print(f"{'':22}{'      /s  p50 ms  p99 ms' * 3}  p50 ms  p99 ms{'best peer':>12}")
    for name, by_load in results.items():
        cells = [run[key] for run in by_load.values() for key in ("per_second", "p50_ms", "p99_ms")]
        row = "".join(f"{cell:8.1f}" for cell in (*cells, *steady.get(name, ())))
        print(f"{name:22}{row:88}{peak[name] / best:11.2f}x")
    if plot:
        draw(results, plot)


if __name__ == "__main__":
    run_program(lambda: typer.run(peers))
