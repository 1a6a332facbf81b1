"""`dfbnet doctor`."""

import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from dfbnet.engines.backends.selection import check_backend_name
from dfbnet.engines.cli.options import SOURCE_HELP, DeviceOption, JsonOption, parse_device
from dfbnet.engines.errors import DfbnetError
from dfbnet.export.doctor.step_names import Step

_RESULTS = Path("dfbnet-bench.json")


def doctor(
    bundle: Annotated[
        Path | None, Argument(help="For --bench to time, in place of random weights.")
    ] = None,
    bench: Annotated[
        bool, Option("--bench", help="Time this machine, in steps of at most two minutes.")
    ] = False,
    only: Annotated[
        list[Step] | None, Option(help="Run just this step of --bench. It can be repeated.")
    ] = None,
    data: Annotated[
        str | None, Option(help=f"Photos for --bench, in place of drawn ones. {SOURCE_HELP}")
    ] = None,
    out: Annotated[
        Path | None, Option(help=f"The file that --bench adds results to. By default {_RESULTS}.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
    backend: Annotated[str, Option(help="The one that --bench times.")] = "auto",
) -> None:
    """Report what can run here, and check it against PyTorch. A problem makes the status 1."""
    from dfbnet.export.doctor.bench import BenchRequest, run_bench
    from dfbnet.export.doctor.examination import examine
    from dfbnet.export.doctor.text import report_lines

    choice = parse_device(device)
    check_backend_name(backend)
    if not bench and (bundle or only or data or out):
        raise DfbnetError("a bundle, --only, --data and --out are for --bench; add it")
    # So that `timeout` leaves no scratch folder, which may hold copies of the user's photos.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="dfbnet-doctor-") as scratch:
            if bench:
                # A step that is stopped leaves its locks to Python's tracker, which would complain.
                os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
                request = BenchRequest(bundle, data, only or (), backend, choice, out or _RESULTS)
                report, problems = run_bench(request, Path(scratch), partial(echo, err=as_json))
            else:
                problems = (report := examine(choice, Path(scratch))).problems
    finally:
        signal.signal(signal.SIGTERM, before)
    if as_json:
        echo(report.model_dump_json(indent=2))
    elif not bench:
        echo("\n".join(report_lines(report)))
    if problems:
        raise Exit(1)
