"""Running dfbnet from this source tree or from another, to compare the two."""

import os
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

from dfbnet.engines import DfbnetError

DFBNET = Path(sysconfig.get_path("scripts"), "dfbnet")
THIS_TREE = Path(__file__).resolve().parents[2]
_FOLDERS = ("engines", "models", "export", "server", "benchmarks")

AgainstOption = Annotated[
    Path | None, typer.Option(help="Another source tree of dfbnet, as the baseline.")
]


def python_path(tree: Path) -> str:
    """As `PYTHONPATH`, this takes precedence over the installed dfbnet."""
    if not (tree / "server" / "dfbnet").is_dir():
        raise DfbnetError(f"{tree} is not a source tree of dfbnet")
    return os.pathsep.join(str(tree.resolve() / folder) for folder in _FOLDERS)


def simulator_command(tree: Path, name: str) -> list[str]:
    """Runs the tree's own copy of a simulated back end, which patches that tree's internals."""
    if not (file := next((tree / "benchmarks").rglob(f"{name}.py"), None)):
        raise DfbnetError(f"{tree} has no {name}.py among its benchmarks")
    module = file.relative_to(tree / "benchmarks").with_suffix("")
    # -P, or a module in the working folder could stand in for the tree's own.
    return [sys.executable, "-P", "-m", ".".join(module.parts)]
