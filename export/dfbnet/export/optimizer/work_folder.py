"""A run's files: scratch space, and scores, which a killed run finds again.

Timings are never kept: they hold only for one machine, as it was at the time.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy
from filelock import FileLock
from numpy.typing import NDArray

from dfbnet.engines.bundle.files import cache_folder, write_atomically

log = logging.getLogger(__name__)

Arrays: TypeAlias = dict[str, NDArray[Any]]

# Images in one file of scores, and so the most that a kill can lose.
CHUNK = 50


@dataclass(frozen=True)
class WorkFolder:
    scores: Path
    scratch: Path

    def cached(self, key: tuple[object, ...], compute: Callable[[], Arrays]) -> Arrays:
        """`key` must hold all that the result depends on."""
        path = self.scores / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.safetensors"
        if not path.is_file():
            arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
            write_atomically(path, safetensors.numpy.save(arrays))
        return safetensors.numpy.load_file(path)


@contextmanager
def work_folder(out: Path, keep_scores: Path | None) -> Iterator[WorkFolder]:
    """Found by `out`, so that a run which did not finish leaves its scores to the next."""
    name = hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:16]
    folder = cache_folder() / "unfinished" / name
    scores, scratch = folder / "scores", folder / "scratch"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if scores.exists():
            log.info("Going on with the scores that an unfinished run left in %s", scores)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield WorkFolder(keep_scores or scores, scratch)
        finally:
            shutil.rmtree(scratch)
        shutil.rmtree(scores, ignore_errors=True)
