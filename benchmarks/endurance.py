"""Tests a real server under mixed traffic, overload, reloads and a shutdown. For Linux."""

import asyncio
import os
import re
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import cycle, islice, takewhile
from pathlib import Path
from time import perf_counter
from typing import Annotated

import numpy as np
import typer
import uvloop

from dfbnet.engines.terminal import run_program
from dfbnet.export import default_bundle
from support.image_files import read_images
from support.mixed_traffic import Case, MixedTraffic
from support.raw_http import ClientConnection, at_fixed_rate, post
from support.server_process import Server, server_process

CONNECTIONS = 64
MAX_CONNECTIONS = 900
DEADLINE = 0.5
OVERLOAD = 3


async def send_all(port: int, cases: Iterator[Case], seen: Counter[str]) -> None:
    """Sends over many connections at once, and counts the outcomes in `seen`."""

    async def client() -> None:
        connection = None
        for case in cases:
            try:
                connection = connection or await ClientConnection.open(port)
                if case.abandoned:
                    connection.writer.write(case.request)
                    connection.close()
                    connection = None
                    seen["abandoned"] += 1
                    continue
                reply = await connection.ask(case.request)
            except (EOFError, OSError):
                seen["unanswered"] += 1
                if connection is None:
                    break
                connection.close()
                connection = None
                continue
            seen[
                "right" if case.is_met_by(reply) else "5xx" if reply.status >= 500 else "wrong"
            ] += 1
        if connection:
            connection.close()

    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))


async def soak(server: Server, traffic: MixedTraffic, count: int) -> tuple[Counter[str], float]:
    """Also returns the growth of the server's memory after a warm-up, in MB.

    If the server has workers, one is killed halfway.
    """

    def killing_one(cases: Iterator[Case]) -> Iterator[Case]:
        yield from islice(cases, count // 2)
        for pid in server.workers()[:1]:
            os.kill(pid, signal.SIGKILL)
        yield from cases

    cases = iter(traffic.draw, None)
    await send_all(server.port, islice(cases, count // 20), Counter())
    before, seen = server.megabytes(), Counter[str]()
    await send_all(server.port, killing_one(islice(cases, count)), seen)
    return seen, server.megabytes() - before


async def reload_and_stop(server: Server, traffic: MixedTraffic, reloads: int) -> dict[str, float]:
    """Reloads and then stops the server, under constant load."""
    ends = perf_counter() + 60 + 30 * reloads
    cases = takewhile(lambda _: perf_counter() < ends, iter(traffic.good, None))
    seen = Counter[str]()
    load = asyncio.create_task(send_all(server.port, cases, seen))
    sizes = []
    for done in range(reloads):
        await asyncio.sleep(0.2)
        os.kill(server.pid, signal.SIGHUP)
        await _logged(server, lambda text: text.count("Reloaded ") > done)  # noqa: B023
        sizes.append(server.megabytes())
    dropped = seen["unanswered"]
    os.kill(server.pid, signal.SIGTERM)
    await load
    await _logged(server, lambda text: "after accepting" in text)
    (accepted,) = re.findall(r"after accepting (\d+) requests", server.log.read_text())
    return {
        "accepted": int(accepted),
        "lost": int(accepted) - seen["right"],
        "dropped": dropped,
        "growth": sizes[-1] - sizes[len(sizes) // 4],
    }


async def _logged(server: Server, condition: Callable[[str], bool]) -> None:
    async with asyncio.timeout(120):
        while not condition(server.log.read_text()):
            await asyncio.sleep(0.05)


async def peak_rate(port: int, requests: Iterator[bytes], seconds: float) -> float:
    """Answers per second, with closed-loop clients."""
    started, answered = perf_counter(), 0

    async def client() -> None:
        nonlocal answered
        with closing(await ClientConnection.open(port)) as connection:
            while perf_counter() < started + seconds:
                reply = await connection.ask(next(requests))
                answered += reply.status == 200

    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))
    return answered / (perf_counter() - started)


async def overload(server: Server, images: list[bytes], seconds: float) -> None:
    requests = cycle([post("/classify", image) for image in images])
    peak = await peak_rate(server.port, requests, seconds)
    started = perf_counter()
    replies = await at_fixed_rate(server.port, requests, OVERLOAD * peak, seconds, MAX_CONNECTIONS)
    waits = [wait for reply, wait in replies if reply.status == 200]
    rate = len(waits) / (perf_counter() - started)
    timings = (re.findall(rb"dur=([\d.]+)", reply.head) for reply, _ in replies)
    inside = max(sum(map(float, stages)) for stages in timings)
    refused = sum(b'"overloaded"' in reply.body for reply, _ in replies)
    print(f"\nAt {OVERLOAD} times the peak rate of {peak:.0f}/s, for {seconds:g} s")
    print(f"  answered       {rate:.0f}/s, {rate / peak:.0%} of the peak")
    print(f"  refused        {refused} at once; {len(replies) - refused - len(waits)} expired")
    print(
        f"  answers took   {np.median(waits) * 1000:.0f} ms (median), {max(waits) * 1000:.0f} ms "
        f"(slowest), against a deadline of {DEADLINE * 1000:.0f} ms"
    )
    print(f"  in the server  {inside:.0f} ms (slowest), which leaves out any wait to be accepted")


def endurance(
    bundle: Annotated[Path | None, typer.Argument(help="By default, the built-in model.")] = None,
    data: Annotated[Path | None, typer.Option(help="Real images, for the overload.")] = None,
    requests: Annotated[int, typer.Option(min=100, max=1_000_000)] = 100_000,
    seconds: Annotated[float, typer.Option(min=1, max=120, help="Length of the overload.")] = 15,
    reloads: Annotated[int, typer.Option(min=1, max=100)] = 20,
    workers: Annotated[int, typer.Option(min=1, max=16, help="Above 1, one is killed.")] = 1,
) -> None:
    """Print how a server on loopback holds up."""
    bundle = bundle or default_bundle()
    traffic = MixedTraffic(bundle)
    serving = partial(server_process, bundle, "--workers", workers)
    with serving() as server:
        seen, growth = uvloop.run(soak(server, traffic, requests))
    print(f"{requests} mixed requests, a tenth of them bad or abandoned")
    for name in ("right", "abandoned", "wrong", "5xx", "unanswered"):
        print(f"  {name:15}{seen[name]}")
    print(f"  memory         {growth:+.1f} MB after warm-up")

    images = read_images(data, 2000) if data else traffic.images
    with serving("--deadline", DEADLINE) as server:
        uvloop.run(overload(server, images, seconds))

    with serving() as server:
        result = uvloop.run(reload_and_stop(server, traffic, reloads))
    print(f"\n{reloads} reloads and a shutdown, under load")
    print("  accepted       {accepted}\n  lost           {lost}".format(**result))
    print(f"  dropped        {result['dropped']} connections before the shutdown")
    print(f"  memory         {result['growth']:+.1f} MB over the last three quarters")


if __name__ == "__main__":
    run_program(lambda: typer.run(endurance))
