"""Where a network can be cut: the places at which one feature map carries everything."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from dfbnet.models.attach.teacher import Teacher
from dfbnet.models.tracing.program import Program

# As shares of the main stream's time.
_AIMS = (0.12, 0.4)
_LATEST = 0.7
# What these read is an NCHW map with its activation applied, so no fused kernel is split.
_MAP_READERS = ("conv2d", "batch_norm", "pool2d")


@dataclass(frozen=True)
class Fork:
    steps: int
    cost: float
    channels: int
    size: int


def cut_points(program: Program) -> list[int]:
    def is_map(name: str) -> bool:
        return any(
            step.args[:1] == [{"value": name}] and any(k in step.operator for k in _MAP_READERS)
            for step in program.steps
        )

    return [index for index in program.narrows() if is_map(program.steps[index - 1].name)]


@torch.no_grad()
def choose_forks(teacher: Teacher) -> list[Fork]:
    """Those whose measured cost is nearest to each aim."""
    cuts = cut_points(teacher.network.program)
    pieces = [teacher.network.part(start, end) for start, end in pairwise([0, *cuts, None])]  # type: ignore[arg-type]
    costs = list(accumulate(teacher.shares_of_time(pieces)))
    forks, features = [], teacher.example.to(teacher.device)
    for cut, piece, cost in zip(cuts, pieces, costs, strict=False):
        features = piece(features)
        if cost / costs[-1] <= _LATEST and features.ndim == 4 and features.shape[2] > 1:
            forks.append(Fork(cut, cost / costs[-1], features.shape[1], features.shape[2]))
    if not forks:
        return []
    return list(dict.fromkeys(min(forks, key=lambda f: abs(f.cost - aim)) for aim in _AIMS))
