"""Built plans, kept inside the bundle or, if that is read-only, in the user's cache folder."""

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from dfbnet.engines.backends.cuda import CudaDevice
from dfbnet.engines.backends.trt_builder import BUILD_REVISION, build_plan
from dfbnet.engines.bundle import ENGINES, LOCK, Bundle
from dfbnet.engines.files import cache_folder, write_atomically
from dfbnet.engines.manifest import Graph

log = logging.getLogger(__name__)


def load_plan(
    trt: Any, bundle: Bundle, graph: Graph, device: CudaDevice, buckets: Sequence[int]
) -> bytes:
    """All that a plan depends on is in its file name, so a stale one is never found."""
    target = _digest(trt.__name__, trt.__version__, device.architecture, device.card)
    key = _digest(graph.file.sha256, target, tuple(buckets), BUILD_REVISION)
    name = f"{Path(graph.file.name).stem}.{device.architecture}.{key}.plan"

    inside, outside = bundle.folder / ENGINES, cache_folder() / ENGINES
    if plan := _read(inside / name):
        return plan
    writable = os.access(inside if inside.exists() else bundle.folder, os.W_OK)
    path = (inside if writable else outside) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    # Replicas that start together build once. It also keeps them from skewing each other's timings.
    with FileLock(path.parent / LOCK):
        if plan := _read(path):
            return plan
        log.info("Building %s for %s; this can take minutes, once", graph.file.name, device.card)
        plan = build_plan(
            trt, bundle.path(graph.file), graph, buckets, outside / f"{target}.timing"
        )
        write_atomically(path, plan)
        write_atomically(_checksum(path), hashlib.sha256(plan).hexdigest().encode())
        return plan


def _read(path: Path) -> bytes | None:
    """None for a missing or damaged plan: TensorRT trusts what it deserialises."""
    try:
        plan, checksum = path.read_bytes(), _checksum(path).read_bytes()
    except FileNotFoundError:
        return None
    return plan if hashlib.sha256(plan).hexdigest().encode() == checksum else None


def _checksum(plan: Path) -> Path:
    return plan.with_suffix(".sha256")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
