"""`dfbnet doctor`."""

import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from dfbnet.engines.backends.selection import BACKENDS, check_backend_name
from dfbnet.engines.cli.options import (
    DEVICE_HELP,
    JSON_HELP,
    SOURCE_HELP,
    ColumnOption,
    parse_device,
)
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.sources.listing import WithColumn
from dfbnet.export.doctor.step_names import Step

_RESULTS = Path("dfbnet-bench.json")


def doctor(
    bundle: Annotated[
        Path | None,
        Argument(help="A bundle for --bench to time. By default, a network with random weights."),
    ] = None,
    bench: Annotated[
        bool,
        Option("--bench", help="Also benchmark this machine, in steps of at most two minutes."),
    ] = False,
    device: Annotated[str | None, Option(help=DEVICE_HELP, metavar="N|cpu")] = None,
    as_json: Annotated[bool, Option("--json", help=JSON_HELP)] = False,
    column: ColumnOption = None,
    only: Annotated[
        list[Step] | None,
        Panel.BENCHMARK.option(
            f"Run only this step of --bench, and no checks: {', '.join(Step)}. Repeat it for more.",
            metavar="STEP",
        ),
    ] = None,
    data: Annotated[
        str | None,
        Panel.BENCHMARK.option(
            f"Your own images for --bench, in place of synthetic ones. {SOURCE_HELP}",
            metavar="SOURCE",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Panel.BENCHMARK.option(
            f"The JSON file that --bench adds its results to. By default {_RESULTS}.",
            metavar="FILE",
        ),
    ] = None,
    backend: Annotated[
        str,
        Panel.BENCHMARK.option(
            f"The back end that --bench times: {', '.join(BACKENDS)}, or auto for the one that "
            "`serve` would use.",
            metavar="NAME",
        ),
    ] = "auto",
) -> None:
    """Check that this machine's GPU and back ends work, and optionally benchmark them.

    Each back end's answers are compared with PyTorch's. The exit status is 1 if there is a problem.
    """
    from dfbnet.export.doctor.bench import BenchRequest, run_bench
    from dfbnet.export.doctor.examination import examine
    from dfbnet.export.doctor.text import report_lines

    choice = parse_device(device)
    check_backend_name(backend)
    if not bench and (bundle or only or data or out):
        raise DfbnetError("a bundle, --only, --data and --out are for --bench; add it")
    # So that `timeout` leaves no scratch folder, which may hold copies of the user's images.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="dfbnet-doctor-") as scratch:
            if bench:
                source = WithColumn(data, column) if data else None
                request = BenchRequest(bundle, source, only or (), backend, choice, out or _RESULTS)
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
