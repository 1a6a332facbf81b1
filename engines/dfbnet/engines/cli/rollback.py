"""`dfbnet rollback`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, echo

from dfbnet.engines.bundle.bundle import roll_back


def rollback(bundle: Annotated[Path, Argument(help="The bundle's folder.")]) -> None:
    """Return a bundle to its previous version.

    Running it again undoes the rollback. Send SIGHUP to make a running server load the result.
    """
    manifest = roll_back(bundle)
    state = "certified" if manifest.certificate else "not certified"
    echo(f"{bundle} is at version {manifest.version}, which is {state}. SIGHUP reloads a server.")
