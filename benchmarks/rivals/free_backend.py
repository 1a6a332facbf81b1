"""dfbnet with a back end that costs nothing: the most that HTTP and decoding could feed a GPU."""

import sys
from unittest.mock import patch

import numpy as np

from dfbnet.cli import main
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.runtime.decision import Scores
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.workspace import Workspace
from rivals.main_stream import arguments

if __name__ == "__main__":
    bundle, port, _, _ = arguments()
    manifest = Bundle.open(bundle).manifest
    certain = np.eye(1, len(manifest.labels), dtype=np.float32).repeat(manifest.max_batch, axis=0)

    def run(_: Workspace, segment: int, count: int, upcoming: object) -> Scores:
        return certain[:count]

    sys.argv[1:] = ["serve", bundle, "--host", "127.0.0.1", "--port", str(port), "--main-only"]
    with patch.object(Workspace, "run", run), patch.object(Probes, "verify"):
        main()
