"""Times a warm start of `dfbnet serve`, and reads its memory. Linux only."""

import re
import statistics
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

from dfbnet.engines.terminal import run_program
from support.server_process import server_process

CAT = Path(__file__).with_name("samples") / "cat.png"


def startup(
    bundle: Annotated[Path | None, typer.Argument(help="By default, the bundled model.")] = None,
    starts: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """From launch to a ready server, after one start that fills the caches."""
    seconds, megabytes, torch_loaded = [], [], []
    for _ in range(starts + 1):
        started = perf_counter()
        with server_process(*([bundle] if bundle else [])) as server:
            server.ask("/health/ready")
            seconds.append(perf_counter() - started)
            server.ask("/classify", CAT.read_bytes())
            process = Path("/proc", str(server.pid))
            (peak,) = re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())
            megabytes.append(int(peak) * 1024 / 1e6)
            torch_loaded.append("libtorch" in (process / "maps").read_text())
    print(
        f"Ready in        {statistics.median(seconds[1:]):.2f} s (slowest {max(seconds[1:]):.2f})"
    )
    print(f"Peak memory     {max(megabytes[1:]):.0f} MB, after one request")
    print(f"PyTorch loaded  {'yes' if any(torch_loaded[1:]) else 'no'}")


if __name__ == "__main__":
    run_program(lambda: typer.run(startup))
