"""Choosing a back end and a device, and checking the pair against the probes before it serves."""

import logging
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal, TypeAlias

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.devices.discovery import find_gpu, has_a_driver, open_driver
from dfbnet.engines.backends.devices.driver import GpuProperties
from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.backends.libraries import check_onnxruntime, check_torch
from dfbnet.engines.backends.tensorrt.library import import_tensorrt
from dfbnet.engines.bundle.bundle import Bundle, GraphFolder
from dfbnet.engines.bundle.manifest import Graph, Precision
from dfbnet.engines.errors import BackendError
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.interfaces import Backend
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.workspace import Workspace

log = logging.getLogger(__name__)

# A GPU's number, "cpu", or None for GPU 0 where there is one.
DeviceChoice: TypeAlias = int | Literal["cpu"] | None

# Fastest first. Each is imported only when it is tried, which keeps torch out of a server.
BACKENDS = {
    "tensorrt": "dfbnet.engines.backends.tensorrt.backend:TensorRtBackend",
    "onnxruntime": "dfbnet.engines.backends.ort:open_backend",
    "torch": "dfbnet.models.torch_backend:open_backend",
}
_LIBRARY_CHECKS: dict[str, Callable[[GpuProperties, Precision | None], object]] = {
    "tensorrt": import_tensorrt,
    "onnxruntime": check_onnxruntime,
    "torch": check_torch,
}


def open_chain(
    bundle: Bundle, graphs: Sequence[Graph], backend: str, device: DeviceChoice, threads: int | None
) -> tuple[str, Chain]:
    if threads is not None and threads < 1:
        raise BackendError(f"threads must be at least 1, not {threads}")
    failures = []
    for name, gpu in candidates(backend, device):
        try:
            chain = _open(bundle, graphs, name, gpu, threads)
        except Exception as error:  # Each library has its own exceptions, and none is documented.
            log.debug("%s failed", name, exc_info=True)
            failures.append(f"{name} on {'the CPU' if gpu is None else f'GPU {gpu}'}: {error}")
            continue
        if failures:
            log.warning("Not using %s", "; nor ".join(failures))
        manifest, where = bundle.manifest, chain.workspace.device.name
        log.info("%s runs with %s on %s, in %s", manifest.name, name, where, manifest.precision)
        return name, chain
    raise BackendError(f"cannot run {bundle.folder} with " + "; nor with ".join(failures))


def check_backend_name(backend: str) -> None:
    if backend != "auto" and backend not in BACKENDS:
        raise BackendError(f"there is no back end {backend!r}; use auto, {', '.join(BACKENDS)}")


def candidates(backend: str, device: DeviceChoice) -> list[tuple[str, int | None]]:
    """Pairs of back end and GPU, best first. An explicit choice has no fallback."""
    check_backend_name(backend)
    if device not in (None, "cpu") and not (isinstance(device, int) and device >= 0):
        raise BackendError(f"the device must be a GPU's number or 'cpu', not {device!r}")
    names = list(BACKENDS) if backend == "auto" else [backend]
    on_cpu: list[tuple[str, int | None]] = [(name, None) for name in names if name != "tensorrt"]

    gpu = device if isinstance(device, int) else 0
    reason = "the device is 'cpu'" if device == "cpu" else no_gpu_reason(gpu)
    if reason is None:
        on_gpu: list[tuple[str, int | None]] = [(name, gpu) for name in names]
        return on_gpu + on_cpu if backend == "auto" and device is None else on_gpu
    if isinstance(device, int) or not on_cpu:
        wanted = f"GPU {device}" if isinstance(device, int) else "tensorrt, which needs a GPU"
        raise BackendError(f"cannot use {wanted}: {reason}")
    if device is None:
        # A GPU that sits idle deserves a warning.
        log.log(logging.WARNING if has_a_driver() else logging.INFO, "Not using a GPU: %s", reason)
    return on_cpu


def no_gpu_reason(gpu: int = 0) -> str | None:
    """Why no back end can use this GPU, or None if one can."""
    try:
        properties = find_gpu(open_driver(), gpu)
    except BackendError as error:
        return str(error)
    reasons = []
    for name in BACKENDS:
        if (reason := unusable_reason(name, properties)) is None:
            return None
        reasons.append(reason)
    return ". ".join(reversed(reasons))


def unusable_reason(
    backend: str, properties: GpuProperties, precision: Precision | None = None
) -> str | None:
    """Why this back end cannot use the GPU, as far as can be told without running it."""
    try:
        _LIBRARY_CHECKS[backend](properties, precision)
    except BackendError as error:
        return str(error)
    return None


def open_backend(
    name: str,
    bundle: Bundle | GraphFolder,
    graphs: Sequence[Graph],
    device: HostDevice | CudaDevice,
) -> Backend:
    if isinstance(device, CudaDevice):
        _LIBRARY_CHECKS[name](device.properties, bundle.precision)
    backend: Backend = pkgutil.resolve_name(BACKENDS[name])(bundle, graphs, device)
    return backend


def open_workspace(
    graphs: Sequence[Graph],
    backend_on: Callable[[HostDevice | CudaDevice], Backend],
    device: HostDevice | CudaDevice,
    batches: Sequence[int],
) -> Workspace:
    """The workspace is not yet checked against the probes. On failure, the device is closed."""
    with ExitStack() as on_failure:
        on_failure.callback(device.close)
        with device:
            workspace = Workspace(graphs, backend_on(device), device, batches)
        on_failure.pop_all()
    return workspace


def _open(
    bundle: Bundle, graphs: Sequence[Graph], name: str, gpu: int | None, threads: int | None
) -> Chain:
    device = HostDevice(threads) if gpu is None else CudaDevice(gpu)
    backend_on = partial(open_backend, name, bundle, graphs)
    batches = [bundle.max_batch if gpu is None else bundle.largest_batch(item) for item in graphs]
    workspace = open_workspace(graphs, backend_on, device, batches)
    chain = Chain(workspace, task_of(bundle.manifest))
    try:
        Probes.read(bundle).verify(chain, bundle.manifest.tolerances)
    except BaseException:
        device.close()
        raise
    return chain
