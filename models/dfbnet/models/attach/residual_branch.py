"""Small but complete residual branches, trained from nothing on the trunk's features."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.models.attach.candidate import BranchCandidate
from dfbnet.models.attach.forks import Fork
from dfbnet.models.attach.teacher import BATCH_SIZE, Teacher
from dfbnet.models.dataset import Images
from dfbnet.models.networks.architecture import Architecture, Group
from dfbnet.models.networks.builder import build_head
from dfbnet.models.networks.layers import activation, convolution, halving
from dfbnet.models.training.descent import descend
from dfbnet.models.training.objective import distillation_loss
from dfbnet.models.training.optimisers import muon_and_adam
from dfbnet.models.training.presets.recipe import Phase

_WIDEST_FIRST = (64, 32, 16)
# As a share of the main stream's time.
_BUDGET = 0.1
_LARGEST_MAP = 28
_LEARNING_RATE = 0.03
_HELD_OUT = 5


def grown_options(
    teacher: Teacher, forks: list[Fork], images: Images, targets: Tensor, epochs: int
) -> list[BranchCandidate]:
    torch.manual_seed(0)
    branches, costs = zip(*(_widest_in_budget(teacher, fork) for fork in forks), strict=True)
    steps = [0, *(fork.steps for fork in forks)]
    trunk = [teacher.network.part(start, end) for start, end in pairwise(steps)]

    def forward(features: Tensor) -> list[Tensor]:
        logits = []
        for stage, branch in zip(trunk, branches, strict=True):
            features = stage(features)
            logits.append(branch(features))
        return logits

    def loss_on(batch: Tensor, rows: Tensor) -> Tensor:
        wanted = targets[rows].to(teacher.device)
        losses = [distillation_loss(logits, wanted) for logits in forward(_moved(batch))]
        return torch.stack(losses).sum()

    trained = nn.ModuleList(branches).train()
    phase = Phase(trains="branches", epochs=epochs, learning_rate=_LEARNING_RATE)
    optimisers = muon_and_adam(trained, phase.learning_rate)
    learnt = len(images) - len(images) // _HELD_OUT
    for epoch in range(epochs):
        batches = torch.randperm(learnt).tensor_split(math.ceil(learnt / (2 * BATCH_SIZE)))
        inputs = teacher.inputs(images, batches, f"Epoch {epoch + 1}/{epochs}")
        descend(map(loss_on, inputs, batches), len(batches), optimisers, phase, epoch)

    trained.eval()
    held_out = images.select(torch.arange(learnt, len(images)))
    with torch.no_grad():
        inputs = teacher.every_input(held_out, "Running the branches")
        scored = torch.cat([torch.stack(forward(batch)).cpu() for batch in inputs], dim=1)
    return [
        BranchCandidate(
            f"a new branch on {fork.channels} maps of {fork.size}x{fork.size}",
            *(fork.steps, fork.cost, cost, branch[:-1], branch[-1], logits),
        )
        for fork, cost, branch, logits in zip(forks, costs, branches, scored, strict=True)
    ]


def _widest_in_budget(teacher: Teacher, fork: Fork) -> tuple[nn.Sequential, float]:
    for width in _WIDEST_FIRST:
        branch = _build(fork, width, teacher.classes).eval()
        teacher.place(branch)
        (cost,) = teacher.shares_of_time([branch], fork.steps)
        if cost <= _BUDGET:
            break
    return branch, cost


def _build(fork: Fork, width: int, classes: int) -> nn.Sequential:
    """One block at each resolution that is left, after pooling a large map down."""
    pools = max(0, math.ceil(math.log2(fork.size / _LARGEST_MAP)))
    count = max(1, int(math.log2(fork.size / 2**pools / 2)))
    groups = tuple(Group(channels=width * 2**index, blocks=1) for index in range(count))
    design = Architecture(stem_channels=width, groups=groups, downsampling="pool")
    return nn.Sequential(
        *(halving() for _ in range(pools)),
        convolution(fork.channels, width, 1),
        *activation(width),
        *build_head(design, groups, width, 0, classes),
    )


def _moved(batch: Tensor) -> Tensor:
    """Flipped at random and shifted a little, which seldom changes the main stream's answer."""
    size = batch.shape[2]
    margin = max(1, size // 16)
    flipped = torch.rand(len(batch), 1, 1, 1, device=batch.device) < 0.5
    padded = functional.pad(torch.where(flipped, batch.flip(3), batch), [margin] * 4, "reflect")
    top, left = torch.randint(2 * margin + 1, (2,)).tolist()
    moved = padded[:, :, top : top + size, left : left + size]
    return moved.contiguous(memory_format=torch.channels_last)
