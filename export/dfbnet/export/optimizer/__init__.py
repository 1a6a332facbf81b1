"""Early exits for a model that stays as it is. Start at `pipeline.py`, which has every step.

Importing this package alone does not import torch.
"""

import os
from typing import TYPE_CHECKING, Any, TypeAlias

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
    is not changed. `labels`, `prompts`, `flag` and `branch_from` may be lists.
    """
    from dfbnet.export.optimizer import pipeline

    given = {"model": model, "data": data, "out": out} | options
    given |= {key: os.fspath(item) for key, item in given.items() if isinstance(item, os.PathLike)}
    return pipeline.optimize(validated(OptimizerSettings, given))
