"""Running dfbnet from another source tree, such as a release's, to compare with it."""

import os
from pathlib import Path

PARTS = ("engines", "models", "export", "server")


def python_path(tree: Path) -> str:
    """As `PYTHONPATH`, it goes before the dfbnet that is installed."""
    return os.pathsep.join(str(tree.resolve() / part) for part in PARTS)
