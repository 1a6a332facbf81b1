"""How many CPU cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    """A container sees all the cores of its host, but is limited by a CPU quota."""
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(seen, cpu_quota(Path("/")) or seen)


@cache
def cpu_quota(root: Path) -> int | None:
    """In whole cores: the tightest of this process's control group and those above it."""
    return min(_quotas(root), default=None)


def _quotas(root: Path) -> Iterator[int]:
    mount, group = root / "sys/fs/cgroup", Path()
    with suppress(OSError):
        group = Path((root / "proc/self/cgroup").read_text().partition("0::/")[2].strip())
    version_2 = [[mount / folder / "cpu.max"] for folder in (group, *group.parents)]
    version_1 = [mount / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
    for files in (*version_2, version_1):
        # A missing file, the word "max" and -1 all mean that there is no quota.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                yield math.ceil(quota / period)
