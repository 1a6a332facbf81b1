"""Exports an early-exit network that was trained elsewhere. torch is imported only on use."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import ValidationError

from dfbnet.engines.bundle.model_metadata import Channels, Interpolation, ModelMetadata
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.runtime.thresholds import ThresholdsLike, leaving_at, resolve_thresholds
from dfbnet.engines.validation import first_problem
from dfbnet.export.bundled_model import default_precision

if TYPE_CHECKING:
    from torch import nn

    from dfbnet.models.checkpoint import Checkpoint


def export_network(
    stages: "Sequence[nn.Module]",
    heads: "Sequence[nn.Module]",
    out: str | os.PathLike[str],
    *,
    labels: Sequence[str],
    size: int,
    mean: Sequence[float],
    std: Sequence[float],
    resize: int | None = None,
    interpolation: Interpolation = "bicubic",
    name: str = "model",
    thresholds: ThresholdsLike = None,
    precision: Literal["fp32", "fp16"] | None = None,
    max_batch: int = 32,
    squash: bool = False,
    width: int | None = None,
    channels: Channels = "rgb",
) -> Path:
    """Writes a bundle at `out`, and returns its path. The modules are left as they are.

    `stages[0]` takes normalised NCHW images, and each later stage the tensor of the one before.
    `heads[i]` turns the output of `stages[i]` into logits; the last one is the full model's.
    Without `thresholds`, the early exits stay closed until `dfbnet calibrate` opens them.
    """
    from dfbnet.export.exporter import export_bundle

    if len(stages) != len(heads) or not stages:
        raise DfbnetError(
            f"each stage needs one head, but there are {len(stages)} and {len(heads)}"
        )
    preprocessing = {
        "size": size,
        "width": width,
        "resize": resize,
        "squash": squash,
        "interpolation": interpolation,
        "mean": mean,
        "std": std,
        "channels": channels,
    }
    fields = {
        "name": name,
        "labels": labels,
        "preprocessing": preprocessing,
        "thresholds": resolve_thresholds(thresholds, leaving_at(len(heads) - 1, len(heads))),
    }
    try:
        metadata = ModelMetadata.model_validate(fields)
    except ValidationError as error:
        raise DfbnetError(first_problem(error)) from error
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.safetensors")
        capture_network(metadata, stages, heads).save(path)
        export_bundle(path, Path(out), precision or default_precision(), max_batch=max_batch)
    return Path(out)


def capture_network(
    metadata: ModelMetadata, stages: "Sequence[nn.Module]", heads: "Sequence[nn.Module]"
) -> "Checkpoint":
    from dfbnet.models.checkpoint import Checkpoint
    from dfbnet.models.networks.network import Normalise
    from dfbnet.models.synthetic import synthetic_pixels
    from dfbnet.models.tracing.capture import capture

    features = Normalise(metadata.preprocessing)(synthetic_pixels(2, metadata.preprocessing))
    trunk, exits = [], []
    for index, (stage, head) in enumerate(zip(stages, heads, strict=True)):
        trunk.append(capture(stage, features.contiguous(), f"stages[{index}]"))
        features = trunk[-1](features)
        exits.append(capture(head, features.contiguous(), f"heads[{index}]"))
        if (shape := exits[-1](features).shape[1:]) != (len(metadata.labels),):
            raise DfbnetError(
                f"heads[{index}] gives the shape {tuple(shape)} for an image, "
                f"but there are {len(metadata.labels)} labels"
            )
    return Checkpoint.of_captured(metadata, trunk, exits)
