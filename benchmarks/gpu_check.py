"""The fp32 and fp16 checks of `dfbnet doctor`, for any preset. It fails where there is no GPU."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.cli import options
from dfbnet.engines.terminal import run_program
from dfbnet.export.doctor.examination import examine
from dfbnet.export.doctor.text import agreement_line, machine_lines
from dfbnet.models.training.presets.catalogue import find_preset


def gpu_check(
    device: Annotated[str, typer.Option(help="A GPU's number; cpu checks the CPU.")] = "0",
    preset: Annotated[str, typer.Option(help="The network to build, untrained.")] = "cifar10",
) -> None:
    """Check each back end against PyTorch on the CPU, in fp32 and fp16."""
    place = options.parse_device(device)
    find_preset(preset)
    with tempfile.TemporaryDirectory() as scratch:
        report = examine(place, Path(scratch), precisions=("fp32", "fp16"), preset=preset)
    checks = map(agreement_line, report.agreement)
    print("dfbnet GPU check", *machine_lines(report), "", *checks, sep="\n")
    if report.problems:
        raise DfbnetError("; ".join(report.problems))


if __name__ == "__main__":
    run_program(lambda: typer.run(gpu_check))
