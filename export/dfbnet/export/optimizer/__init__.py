"""Early exits for a model that stays as it is. Start at `pipeline.py`, which has every step.

Importing this package alone does not import torch.
"""

import os
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dfbnet.engines.cli.settings import validated
from dfbnet.export.optimizer.result import Optimized
from dfbnet.export.optimizer.settings import OptimizerSettings

if TYPE_CHECKING:
    from torch import nn

PathLike: TypeAlias = str | os.PathLike[str]


def optimize(
    model: "PathLike | nn.Module", data: PathLike | None, out: PathLike, **options: Any
) -> Optimized:
    """Adds early exits to a classifier, certifies them on `data`, and writes a bundle at `out`.

    With None for `data`, the bundle is the model as it is, for a server to learn exits for.
    `options` are those of `dfbnet optimize`, with underscores. `model` may also be a module, which
    is not changed. `labels`, `prompts` and each option that can be repeated may be lists.
    """
    from dfbnet.export.optimizer import pipeline

    given = {"model": model, "data": data, "out": out} | options
    plain = {name: _as_plain(value) for name, value in given.items()}
    return pipeline.optimize(validated(OptimizerSettings, plain))


def _as_plain(value: Any) -> Any:
    """Paths become text and arrays become lists, also inside a list."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [*map(_as_plain, value)] if isinstance(value, list | tuple) else value
