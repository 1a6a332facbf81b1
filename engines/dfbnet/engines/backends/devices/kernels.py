"""Compiling `kernels.cu` with NVRTC, and launching what it holds. pycuda would need nvcc."""

import importlib
from contextlib import ExitStack
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.backends.devices.bindings_driver import checked, import_bindings
from dfbnet.engines.backends.devices.driver import GpuProperties
from dfbnet.engines.backends.libraries import check_build
from dfbnet.engines.errors import BackendError, first_line

SOURCE = resources.files(__package__) / "kernels.cu"
_THREADS = 256
# Along a grid's x. Each thread then takes several elements.
_MAX_BLOCKS = 64


class Kernels:
    """Create it with the CUDA context current. Raises `BackendError` if this GPU cannot run it."""

    def __init__(self, properties: GpuProperties, owner: ExitStack) -> None:
        self._cuda = import_bindings()
        module = checked(self._cuda.cuModuleLoadData(_compiled(properties)))
        owner.callback(self._cuda.cuModuleUnload, module)
        self._functions = {
            name: checked(self._cuda.cuModuleGetFunction(module, name.encode()))
            for name in ("move_rows", "resize_across", "resize_down")
        }

    def launch(
        self, name: str, elements: int, rows: int, stream: int, *arguments: int | NDArray[Any]
    ) -> None:
        """Covers up to `elements` in each of `rows`. An array is a struct; an int has 64 bits."""
        values = [
            np.array(item, np.uint64) if isinstance(item, int) else item for item in arguments
        ]
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        grid = min(-(-elements // _THREADS), _MAX_BLOCKS), rows, 1
        function, block = self._functions[name], (_THREADS, 1, 1)
        checked(
            self._cuda.cuLaunchKernel(function, *grid, *block, 0, stream, pointers.ctypes.data, 0)
        )


@cache
def _compiled(properties: GpuProperties) -> bytes:
    """Machine code, since a driver refuses the PTX of a CUDA that is newer than its own."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        _, major, _ = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BackendError(
            f"NVRTC did not load ({first_line(error)}); `pip install nvidia-cuda-nvrtc`"
        ) from error
    check_build("NVRTC", major, properties)
    program = checked(nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), b"kernels.cu", 0, [], []))
    try:
        option = "--gpu-architecture=sm_{}{}".format(*properties.compute_capability).encode()
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [option])
        if status:
            raise BackendError(f"NVRTC cannot compile for the {properties.name}: {status.name}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
