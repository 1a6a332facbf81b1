"""From a pretrained model and a folder of images to a checkpoint with exits."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from dfbnet.engines.bundle.card import ModelCard
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.runtime.thresholds import leaving_at
from dfbnet.models.attach.borrowed_branch import backbones, borrowed_options
from dfbnet.models.attach.forks import choose_forks
from dfbnet.models.attach.plan import DISAGREEMENTS, Plan, rank_plans
from dfbnet.models.attach.residual_branch import grown_options
from dfbnet.models.attach.teacher import Teacher
from dfbnet.models.attach.traffic import read_traffic
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.sources.labels import choose_labels
from dfbnet.models.sources.pretrained import Pretrained
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.interpreter import Interpreter

# Below this, the gain is within the error of the estimate.
_WORTHWHILE = 1.1


@dataclass(frozen=True)
class Attached:
    checkpoint: Checkpoint
    # The first was kept.
    plans: list[Plan]
    pays: bool
    unused_images: int


def attach_exits(
    model: Pretrained,
    data: Path,
    labels_file: Path | None = None,
    branch_from: Pretrained | None = None,
    epochs: int = 12,
) -> Attached:
    teacher = Teacher(model)
    labels, aliases = choose_labels(teacher.classes, labels_file, model.labels)
    forks = [] if branch_from else choose_forks(teacher)
    if not forks and not branch_from:
        raise DfbnetError(
            f"{model.name} cannot be cut: nowhere in its earlier part does one convolutional "
            "feature map carry everything. With --branch-from, a branch forks at the pixels"
        )
    borrowed = backbones(teacher, branch_from or model)
    traffic = read_traffic(data, model.preprocessing)
    targets = teacher.logits(traffic.images)

    options = borrowed_options(teacher, borrowed, traffic.images, targets)
    if forks:
        options += grown_options(teacher, forks, traffic.images, targets, epochs)
    plans = rank_plans(options, targets)
    best, exits = plans[0], plans[0].record.exits
    pays = best.speedup >= _WORTHWHILE
    card = ModelCard(
        name=model.name,
        labels=labels,
        aliases=aliases,
        preprocessing=model.preprocessing,
        thresholds=best.fastest[min(DISAGREEMENTS)][0] if pays else leaving_at(exits - 1, exits),
    )
    checkpoint = Checkpoint.of_captured(card, *_assemble(teacher, best), traffic.digests)
    return Attached(checkpoint, plans, pays, traffic.unused)


@torch.no_grad()
def _assemble(teacher: Teacher, plan: Plan) -> tuple[list[Interpreter], list[Interpreter]]:
    """The stages and heads. The last stage is the rest of the model, with its own classifier."""
    main = teacher.network.cpu()
    end = len(main.program.steps)
    cuts = [0, *(option.fork for option in plan.options), end]
    stages = [main.part(start, stop) for start, stop in pairwise(cuts)]
    heads, features = [], teacher.example
    for stage, option in zip(stages, plan.options, strict=False):
        features = stage(features)
        branch = nn.Sequential(option.body, option.classifier)
        heads.append(capture(branch, features, option.description))
    return stages, [*heads, main.part(end)]
