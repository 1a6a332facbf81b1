"""Scores on disk. A killed run finds them again, and memory need not hold them.

Timings are never kept: they hold only for one machine, as it was at the time.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dfbnet.engines.bundle.files import write_atomically

Arrays: TypeAlias = dict[str, NDArray[Any]]

# Images in one file, and so the most that a kill can lose.
CHUNK = 50


class ScoreCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: tuple[object, ...], compute: Callable[[], Arrays]) -> Arrays:
        """`key` must hold all that the result depends on."""
        path = self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.safetensors"
        if not path.is_file():
            arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
            write_atomically(path, safetensors.numpy.save(arrays))
        return safetensors.numpy.load_file(path)
