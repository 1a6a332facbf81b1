"""dfbnet with a back end that costs nothing: the most that the rest could feed a GPU."""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np

from dfbnet.cli import main
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.workspace import Workspace
from rivals.main_stream import arguments


def make_the_back_end_free(bundle: Path) -> None:
    """Pixels are still copied into the chain's buffer, as they would be for a GPU."""
    manifest = Bundle.open(bundle).manifest
    certain = np.eye(1, len(manifest.labels), dtype=np.float32).repeat(manifest.max_batch, axis=0)

    def run(_: Workspace, segment: int, count: int, upcoming: object) -> Scores:
        return certain[:count]

    patch.object(Workspace, "run", run).start()
    patch.object(Probes, "verify").start()


if __name__ == "__main__":
    if sys.argv[1] == "classify":
        folder = sys.argv[sys.argv.index("--bundle") + 1]
    else:
        folder, port, _, _ = arguments()
        sys.argv[1:5] = ["serve", folder, "--host", "127.0.0.1", "--port", str(port), "--main-only"]
    make_the_back_end_free(Path(folder))
    main()
