"""The server under load, against `--main-only` or another checkout, on any device. Needs wrk."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from baselines.contender import start
from dfbnet.engines import DfbnetError
from dfbnet.engines.cli import options
from dfbnet.engines.terminal import run_program
from dfbnet.export import default_bundle
from peers import CONNECTIONS, closed_loop, requests_for
from support.photos import read_photos

_MOST_IMAGES = 5000


def throughput(
    data: Annotated[Path, typer.Option(help="Real images.")],
    bundle: Annotated[Path | None, typer.Argument(help="By default, the bundled model.")] = None,
    against: Annotated[
        Path | None, typer.Option(help="Another checkout, in the place of --main-only.")
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, max=120, help="Of each run.")] = 3,
    rounds: Annotated[int, typer.Option(min=1, max=20)] = 3,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
) -> None:
    """The load gets the last core, and the two servers take turns on all the others."""
    *cores, last = sorted(os.sched_getaffinity(0))
    if not cores or not shutil.which("wrk"):
        raise DfbnetError("this needs two cores, and the program wrk")
    if against and not (against / "server" / "dfbnet").is_dir():
        raise DfbnetError(f"{against} is not a checkout of dfbnet")
    folder = (bundle or default_bundle(options.parse_device(device))).resolve()
    requests = requests_for("dfbnet", read_photos(data, _MOST_IMAGES))

    flags = f"--backend {backend}" + (f" --device {device}" if device else "")
    baseline = against.name if against else "--main-only"
    servers = {
        baseline: (flags, against.resolve()) if against else (f"{flags} --main-only", None),
        "dfbnet serve": (flags, None),
    }
    with ExitStack() as running:
        field = {
            name: [running.enter_context(start(kind, folder, 1, cores, requests, checkout))]
            for name, (kind, checkout) in servers.items()
        }
        os.sched_setaffinity(0, [last])
        results = closed_loop(field, seconds, rounds)

    print(f"{'':14}{'connections':>12}{'images/s':>10}{'p50 ms':>9}{'p99 ms':>9}{'ratio':>8}")
    for connections in CONNECTIONS:
        for name, by_load in results.items():
            run = by_load[connections]
            ratio = run["per_second"] / results[baseline][connections]["per_second"]
            figures = "{per_second:10.0f}{p50_ms:9.2f}{p99_ms:9.2f}".format(**run)
            print(f"{name:14}{connections:12}{figures}{ratio:7.2f}x")


if __name__ == "__main__":
    run_program(lambda: typer.run(throughput))
