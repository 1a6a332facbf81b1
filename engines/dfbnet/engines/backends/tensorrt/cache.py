"""A graph's built engines, kept in its bundle or, if that is read-only, in the user's cache."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.tensorrt.builder import BUILD_REVISION, BuildTarget, build_plan
from dfbnet.engines.bundle.bundle import ENGINES, LOCK, Bundle, GraphFolder
from dfbnet.engines.bundle.files import cache_folder, write_atomically
from dfbnet.engines.bundle.manifest import Graph

log = logging.getLogger(__name__)


class EngineCache:
    """Everything that a file depends on is in its name, so a stale file is never found."""

    def __init__(
        self, trt: Any, bundle: Bundle | GraphFolder, graph: Graph, device: CudaDevice
    ) -> None:
        self._trt, self._bundle, self._graph, self._device = trt, bundle, graph, device
        self.buckets = device.buckets(bundle.max_batch, bundle.largest_batch(graph))
        properties = device.properties
        platform = _digest(trt.__name__, trt.__version__, properties.architecture, properties.name)
        key = _digest(graph.file.sha256, platform, tuple(self.buckets), BUILD_REVISION)
        self._stem = f"{Path(graph.file.name).stem}.{properties.architecture}.{key}"

        self._inside, outside = bundle.folder / ENGINES, cache_folder() / ENGINES
        writable = os.access(self._inside if self._inside.exists() else bundle.folder, os.W_OK)
        self._writable = self._inside if writable else outside
        self._timings = outside / f"{platform}.timing"

    def plan(self) -> bytes:
        """The cached plan, which is built first if it is missing."""
        if plan := self._read("plan"):
            return plan
        self._writable.mkdir(parents=True, exist_ok=True)
        # Replicas that start together build once, and do not skew each other's timings.
        with FileLock(self._writable / LOCK):
            if plan := self._read("plan"):
                return plan
            file, properties = self._graph.file, self._device.properties
            log.info("Building %s for %s; this can take minutes, once", file.name, properties.name)
            free = self._device.driver.free_memory()
            target = BuildTarget(self.buckets, properties.compute_capability, free, self._timings)
            plan = build_plan(self._trt, self._bundle.path(file), self._graph, target)
            self._write("plan", plan)
            return plan

    def kernels(self) -> bytes | None:
        """TensorRT-RTX's runtime cache: the kernels that it compiled for the plan."""
        return self._read("kernels")

    def save_kernels(self, kernels: bytes) -> None:
        try:
            self._write("kernels", kernels)
        except OSError as error:
            log.warning("The next start will be slower, as its kernels were not saved: %s", error)

    def _read(self, kind: str) -> bytes | None:
        """None for a missing or damaged file: TensorRT trusts what it deserialises."""
        for folder in dict.fromkeys((self._writable, self._inside)):
            path = folder / f"{self._stem}.{kind}"
            try:
                content, checksum = path.read_bytes(), _checksum_file(path).read_bytes()
            except FileNotFoundError:
                continue
            if _checksum(content) == checksum:
                return content
        return None

    def _write(self, kind: str, content: bytes) -> None:
        path = self._writable / f"{self._stem}.{kind}"
        write_atomically(path, content)
        write_atomically(_checksum_file(path), _checksum(content))


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
