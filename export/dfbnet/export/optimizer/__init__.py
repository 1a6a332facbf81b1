"""Early exits for a model that stays as it is. Start at `pipeline.py`, which has every step.

Importing this package alone does not import torch.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.export.optimizer.result import Optimized
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.models.loaders.named_preprocessing import PreprocessingName

if TYPE_CHECKING:
    from torch import nn

PathLike: TypeAlias = str | os.PathLike[str]

_PATHS = (
    "out",
    "weights",
    "labels",
    "expect",
    "report",
    "keep_scores",
    "tag_threshold",
    "prompts",
)


def optimize(
    model: "PathLike | nn.Module",
    data: PathLike | None,
    out: PathLike,
    *,
    max_disagreement: float = OptimizerSettings.max_disagreement,
    confidence: float = OptimizerSettings.confidence,
    weights: PathLike | None = None,
    ema: bool = True,
    labels: PathLike | Sequence[str] | None = None,
    expect: PathLike | None = None,
    branch_from: str | Sequence[str] = (),
    epochs: int = OptimizerSettings.epochs,
    precision: Precision | None = None,
    backend: str = "auto",
    device: DeviceChoice = None,
    batch_size: int | None = None,
    threads: int | None = None,
    report: PathLike | None = None,
    keep_scores: PathLike | None = None,
    exact_resize: bool = False,
    flag: str | Sequence[str] = (),
    min_recall: float | None = None,
    multi_label: bool = False,
    tag_threshold: float | PathLike | None = None,
    top_label: bool = False,
    prompts: PathLike | Sequence[str] | None = None,
    train_minutes: float | None = None,
    max_images: int = OptimizerSettings.max_images,
    output_name: str | None = None,
    decode_on: DecodeOn = "auto",
    one_label: bool = False,
    preprocessing: PreprocessingName | None = None,
    transform_input: bool | None = None,
    **preprocessing_options: Any,
) -> Optimized:
    """Adds early exits to a classifier, certifies them on `data`, and writes a bundle at `out`.

    With None for `data`, the bundle is the model as it is, for a server to learn exits for.
    The arguments are the flags of `dfbnet optimize`. `model` may also be a module, which is left
    as it is, and `labels` and `prompts` lists. Other keywords are `size`, `width`, `resize`,
    `squash`, `interpolation`, `resize_rounding`, `crop_rounding`, `mean`, `std` and `channels`.
    """
    given = dict(locals())
    from dfbnet.export.optimizer import pipeline

    given |= given.pop("preprocessing_options")
    given |= {key: Path(given[key]) for key in _PATHS if isinstance(given[key], str | os.PathLike)}
    for key in ("model", "data"):
        given[key] = os.fspath(given[key]) if isinstance(given[key], os.PathLike) else given[key]
    for key in ("branch_from", "flag"):
        given[key] = [given[key]] if isinstance(given[key], str) else list(given[key])
    return pipeline.optimize(OptimizerSettings(**given))
