"""An environment in which Ray stays on this machine."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def local_ray() -> Iterator[dict[str, str]]:
    # A short path, since Ray puts its sockets there.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # Without this file Ray asks the cloud providers' metadata addresses where it is running.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": scratch,
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this keeps Ray on loopback on every system.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
