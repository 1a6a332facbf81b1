"""`dfbnet doctor`."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Exit, Option, echo

from dfbnet.engines.cli.options import DeviceOption, JsonOption, parse_device


def doctor(
    bench: Annotated[
        bool, Option("--bench", help="Also time the plans of five real jobs, and each candidate.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
    backend: Annotated[str, Option(help="The one that --bench times.")] = "auto",
) -> None:
    """Report what can run here, and check it against PyTorch. A problem makes the status 1."""
    from dfbnet.export.doctor.examination import examine
    from dfbnet.export.doctor.text import report_lines
    from dfbnet.export.doctor.workloads import WORKLOADS

    choice = parse_device(device)
    with tempfile.TemporaryDirectory(prefix="dfbnet-doctor-") as scratch:
        report = examine(choice, Path(scratch), WORKLOADS if bench else (), backend=backend)
    echo(report.model_dump_json(indent=2) if as_json else "\n".join(report_lines(report)))
    if report.problems:
        raise Exit(1)
