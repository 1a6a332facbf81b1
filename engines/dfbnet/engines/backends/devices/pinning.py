"""Pins the decoders' shared memory, once for the whole process."""

import logging
import threading
import weakref
from functools import partial
from typing import Any

from dfbnet.engines.backends.devices.bindings_driver import import_bindings
from dfbnet.engines.images.pixel_memory import PixelMemory, address_of

log = logging.getLogger(__name__)

# CU_MEMHOSTREGISTER_PORTABLE: for every GPU, and not only the current one.
_PORTABLE = 1
_ADDRESSES = weakref.WeakKeyDictionary[PixelMemory, int | None]()
_LOCK = threading.Lock()


def pinned_address(memory: PixelMemory, gpu: int) -> int | None:
    """Call with the GPU's context current. None if the driver will not pin the memory."""
    with _LOCK:
        if memory not in _ADDRESSES:
            _ADDRESSES[memory] = _pin(memory, gpu)
        return _ADDRESSES[memory]


def _pin(memory: PixelMemory, gpu: int) -> int | None:
    cuda, address = import_bindings(), address_of(memory.array((1,)))
    (status,) = cuda.cuMemHostRegister(address, len(memory), _PORTABLE)
    if status:
        log.debug("Pixels are copied on their way to the GPU: %s", status.name)
        return None
    memory.unpin = partial(_unpin, cuda, address, gpu)
    return address


def _unpin(cuda: Any, address: int, gpu: int) -> None:
    """Runs on any thread. A failure can only mean that the context is lost, and the pin with it."""
    _, context = cuda.cuDevicePrimaryCtxRetain(cuda.CUdevice(gpu))
    if context is not None and not cuda.cuCtxPushCurrent(context)[0]:
        cuda.cuMemHostUnregister(address)
        cuda.cuCtxPopCurrent()
