"""`dfbnet.export.optimize`. torch is imported only on use."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.manifest import MAX_BATCH_LIMIT, Precision
from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer.result import Optimized
from dfbnet.export.staging import staging_folder
from dfbnet.export.target import ServingTarget, on_first_that_works

if TYPE_CHECKING:
    from torch import nn

PathLike: TypeAlias = str | os.PathLike[str]

EPOCHS = 12


def optimize(
    model: "PathLike | nn.Module",
    data: PathLike,
    out: PathLike,
    *,
    max_disagreement: float = 0.02,
    confidence: float = 0.95,
    weights: PathLike | None = None,
    ema: bool = True,
    labels: PathLike | Sequence[str] | None = None,
    expect: PathLike | None = None,
    branch_from: str | Sequence[str] = (),
    epochs: int = EPOCHS,
    precision: Precision | None = None,
    backend: str = "auto",
    device: DeviceChoice = None,
    batch_size: int | None = None,
    threads: int | None = None,
    report: PathLike | None = None,
    keep_scores: PathLike | None = None,
    exact_resize: bool = False,
    **preprocessing: Any,
) -> Optimized:
    """Adds early exits to a classifier, certifies them on `data`, and writes a bundle at `out`.

    The arguments are the flags of `dfbnet optimize`. `model` may also be a module, which is left
    as it is, and `labels` a list. `preprocessing` takes `size`, `width`, `resize`, `squash`,
    `interpolation`, `crop_rounding`, `mean`, `std` and `channels`.
    """
    from dfbnet.engines.calibration.certify import Goal
    from dfbnet.export.optimizer.job import Job, work_folders
    from dfbnet.export.optimizer.run import Wishes, run_optimize
    from dfbnet.models.sources.pretrained import ModelRequest
    from dfbnet.models.sources.recipes import RecipeFlags

    for flag, value in {"max-disagreement": max_disagreement, "confidence": confidence}.items():
        if not 1e-9 <= value < 1:
            raise DfbnetError(f"--{flag} must lie between 0 and 1 (0.01 is 1%), not {value:g}")
    if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_LIMIT:
        raise DfbnetError(f"--batch-size must be from 1 to {MAX_BATCH_LIMIT}, not {batch_size}")
    goal = Goal("disagreement", max_disagreement, confidence)
    targets = ServingTarget.choices(backend, device, precision, True, batch_size, threads)
    name, module = (os.fspath(model), None) if isinstance(model, str | os.PathLike) else ("", model)
    if module is not None and weights:
        raise DfbnetError("a module has its own weights; load yours into it first")
    request = ModelRequest(name, _path(weights), RecipeFlags(**preprocessing), ema)
    names = Path(labels) if isinstance(labels, str | os.PathLike) else labels
    small = [branch_from] if isinstance(branch_from, str) else branch_from

    with staging_folder(Path(out)) as staging, work_folders(Path(out), _path(keep_scores)) as work:
        job = Job.open(request, module, Path(data), names, _path(expect), targets[0].gpu)
        wishes = Wishes(small, epochs, goal, "exact" if exact_resize else "quick")
        return on_first_that_works(
            targets, lambda target: run_optimize(job, wishes, target, work, staging, _path(report))
        )


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)
