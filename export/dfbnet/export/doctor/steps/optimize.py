"""A short `optimize`, stage by stage. Its branches start from random weights."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch
from timm.models import save_for_hf
from torch import Tensor, nn

from dfbnet.engines.bundle.bundle import MANIFEST, read_manifest
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.export.doctor import workloads
from dfbnet.export.doctor.images import TINTS, synthetic_images
from dfbnet.export.doctor.networks import seeded, with_norm_statistics
from dfbnet.export.doctor.report import OptimizeRun
from dfbnet.export.doctor.steps.context import Publish, StepContext
from dfbnet.export.optimizer import optimize, throughput, time_left
from dfbnet.export.target import ServingTarget
from dfbnet.models.networks.network import Normalise

_IMAGE_SIZE, _IMAGE_COUNT, _EXAMPLES = (500, 375), 240, 32
# A bound that so few images can prove.
_MAX_DISAGREEMENT = 0.1
# A CPU has no time to train a branch, and then to build it.
_TRAIN_MINUTES_ON_GPU = 0.05
# Between the logit of an image's own tint and the others.
_MARGIN = 6


def run(context: StepContext, publish: Publish) -> None:
    # A run that is stopped would leave its sample and scores in the user's cache for ever.
    os.environ["DFBNET_CACHE"] = str(context.scratch / "cache")
    context.on_best_backend(partial(_measure, context, publish))


def _measure(context: StepContext, publish: Publish, target: ServingTarget) -> None:
    on_cpu = target.gpu is None
    large, small = workloads.TO_OPTIMIZE_ON_CPU if on_cpu else workloads.TO_OPTIMIZE_ON_GPU
    preprocessing = workloads.PREPROCESSING.model_copy(update={"size": large.size})
    files = synthetic_images(_IMAGE_SIZE, _EXAMPLES, context.scratch).files
    examples = Normalise(preprocessing)(
        torch.from_numpy(np.stack([to_pixels(f, preprocessing) for f in files]))
    )
    save_for_hf(
        with_norm_statistics(seeded(small.name), examples),
        folder := str(context.scratch / small.name),
    )

    model: Path | nn.Module
    options: dict[str, Any] = {}
    if context.bundle:
        manifest = read_manifest(context.bundle / MANIFEST)
        model, name, preprocessing = context.bundle, manifest.name, manifest.preprocessing
    else:
        model, name = _tint_classifier(large.name, examples), f"{large}, with random weights"
        options = preprocessing.model_dump(include={"size", "squash", "mean", "std"}) | {
            "one_label": True
        }
        options["labels"] = [f"tint {number}" for number in range(len(TINTS))]
    images = context.images(preprocessing, _IMAGE_SIZE, _IMAGE_COUNT)
    stages = _Stages(
        OptimizeRun(model=name, photos=images.description, backend=target.backend), publish
    )
    with ExitStack() as stack:
        for logger in (time_left.log, throughput.log):
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeFilter, stages.on_log)
            logger.setLevel(logging.INFO)
            logger.addFilter(stages.on_log)
        result = optimize(
            model,
            images.files[0].parent,
            context.scratch / f"optimized-{target.backend}",
            max_disagreement=_MAX_DISAGREEMENT,
            branch_from=folder,
            train_minutes=0 if on_cpu else _TRAIN_MINUTES_ON_GPU,
            # Each candidate in int8 would be one more build.
            precision=target.precision,
            backend=target.backend,
            device=target.device,
            **options,
        )
    stages.end(**result.model_dump(include={"exits", "obstacle", "speedup", "end_to_end_speedup"}))


class _Stages:
    """`optimize` logs the start of each stage, which is the end of the one before."""

    def __init__(self, run: OptimizeRun, publish: Callable[[OptimizeRun], None]) -> None:
        self._run, self._publish = run, publish
        self._stage, self._started = "Scoring the sample", monotonic()
        publish(run)

    def on_log(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.INFO:
            return True
        self.end()
        self._stage = record.getMessage().replace(",", ";").partition(";")[0]
        return False

    def end(self, **results: Any) -> None:
        now = monotonic()
        seconds = self._run.stage_seconds | {self._stage: round(now - self._started, 1)}
        self._run = self._run.model_copy(update={"stage_seconds": seconds, **results})
        self._started = now
        self._publish(self._run)


@torch.no_grad()
def _tint_classifier(name: str, examples: Tensor) -> nn.Module:
    """Random except for its last layer. No branch could learn a wholly random model's answers."""
    network: Any = with_norm_statistics(seeded(name), examples)
    network.reset_classifier(len(TINTS))
    features = network.forward_head(network.forward_features(examples), pre_logits=True)
    tints = torch.arange(len(examples)) % len(TINTS)
    centres = torch.stack([features[tints == tint].mean(dim=0) for tint in range(len(TINTS))])
    middle = centres.mean(dim=0)
    weight = _MARGIN * torch.linalg.pinv(centres - middle, rtol=1e-3).T
    head = network.get_classifier()
    head.weight.copy_(weight)
    head.bias.copy_(-weight @ middle)
    return network.eval()  # type: ignore[no-any-return]
