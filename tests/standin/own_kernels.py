"""The product's kernels.cu, compiled for the CPU. A launch runs its threads one after another."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from dfbnet.engines.backends.devices.kernels import SOURCE

HARNESS = """
#include <tuple>
#define __global__
#define __device__
struct Index { unsigned x, y; };
static thread_local Index gridDim, blockDim, blockIdx, threadIdx;
%s
// The driver copies a launch's arguments at once, by the sizes that the kernel declares.
template <class... Arguments> void* copied(void (*)(Arguments...), void** pointers) {
    return new std::tuple<Arguments...>{*(Arguments*)*pointers++...};
}
template <class... Arguments>
void run(void (*kernel)(Arguments...), Index grid, unsigned threads, void* arguments) {
    gridDim = grid, blockDim = {threads, 1};
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
                std::apply(kernel, *(std::tuple<Arguments...>*)arguments);
    delete (std::tuple<Arguments...>*)arguments;
}
#define OFFER(name) \\
    extern "C" void* copy_##name(void** pointers) { return copied(name, pointers); } \\
    extern "C" void run_##name(unsigned x, unsigned y, unsigned threads, void* arguments) { \\
        run(name, {x, y}, threads, arguments); }
OFFER(move_rows) OFFER(resize_across) OFFER(resize_down)
"""


@functools.cache
def library():
    """None on a machine with no C++ compiler."""
    if not (compiler := shutil.which("c++")):
        return None
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        command = [compiler, "-std=c++17", "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", built]
        subprocess.run(command, input=HARNESS % SOURCE.read_text(), text=True, check=True)
        return ctypes.CDLL(str(built))


def bound(name, blocks, rows, threads, pointers):
    copy, run = (getattr(library(), f"{step}_{name}") for step in ("copy", "run"))
    copy.restype = ctypes.c_void_p
    arguments = ctypes.c_void_p(copy(ctypes.c_void_p(pointers)))
    return lambda: run(blocks, rows, threads, arguments)
