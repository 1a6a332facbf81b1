"""Where a branch can fork off: the places at which one tensor carries all the features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from dfbnet.export.optimizer.teacher import Teacher, multiply_adds
from dfbnet.models.loaders.onnx_embedding import WIDEST_EMBEDDING, with_embedding
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.interpreter import leading_graph
from dfbnet.models.tracing.onnx_operator import OnnxNetwork
from dfbnet.models.tracing.program import Program

Layout: TypeAlias = Literal["maps", "tokens"]

# As shares of the full model's work.
_DEPTHS = (1 / 3, 2 / 3)
_LATEST = 0.75
# The input of these follows an activation, or lies between blocks, so a cut splits no fused kernel.
_READERS: dict[str, Layout] = {
    "conv2d": "maps",
    "batch_norm": "maps",
    "pool2d": "maps",
    "layer_norm": "tokens",
    "rms_norm": "tokens",
}


@dataclass(frozen=True)
class Fork:
    steps: int
    layout: Layout
    # The share of the full model's work that is done by then.
    work: float


class AsMaps(nn.Module):
    """A fork's features as NCHW maps, without a transformer's class token."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout

    def forward(self, features: Tensor) -> Tensor:
        if self._layout == "maps":
            return features
        return features.permute(0, 3, 1, 2) if features.ndim == 4 else _patches(features)


class Pooled(AsMaps):
    def forward(self, features: Tensor) -> Tensor:
        mean = super().forward(features).mean(dim=(2, 3))
        return torch.cat([features[:, 0], mean], dim=1) if features.ndim == 3 else mean


class TappedModel(nn.Module):
    """The full model's logits and, beside them, each fork's pooled features and its embedding.

    One pass then gives all, without running the trunk again for each.
    """

    def __init__(self, teacher: Teacher, forks: Sequence[Fork]) -> None:
        super().__init__()
        taps: dict[int, nn.Module] = {fork.steps: Pooled(fork.layout) for fork in forks}
        if steps := _steps_to_embedding(teacher):
            taps[steps] = nn.Identity()
        cuts = [0, *taps, None]
        self.stages = nn.ModuleList(teacher.network.part(a or 0, b) for a, b in pairwise(cuts))
        self.pools = nn.ModuleList(taps.values())

    def parts(self, features: Tensor) -> list[Tensor]:
        pooled = []
        for stage, pool in zip(self.stages, self.pools, strict=False):
            pooled.append(pool(features := stage(features)))
        return [self.stages[-1](features), *pooled]

    def forward(self, image: Tensor) -> Tensor:
        return torch.cat([part.float() for part in self.parts(image)], dim=1)


class TappedGraph(TappedModel):
    """The same for an ONNX file, which cannot be cut, but can give a second output."""

    def __init__(self, teacher: Teacher, graph: OnnxNetwork, scores: int) -> None:
        nn.Module.__init__(self)
        self.graph = capture(graph, teacher.example, teacher.model.name)
        self.to_logits, self._scores = teacher.network.part(1), scores

    def parts(self, features: Tensor) -> list[Tensor]:
        both = self.graph(features)
        return [self.to_logits(both[:, : self._scores]), both[:, self._scores :]]


def tapped_model(teacher: Teacher, forks: Sequence[Fork]) -> TappedModel:
    network = leading_graph(teacher.network)
    if network and (graph := with_embedding(network, teacher.example)):
        return TappedGraph(teacher, graph, network.width)
    return TappedModel(teacher, forks)


def _steps_to_embedding(teacher: Teacher) -> int | None:
    """The number of steps up to the features that the model's last linear layer reads."""
    program = teacher.network.program
    linear = [n for n in program.bottlenecks() if "linear" in program.steps[n].operator]
    if not linear:
        return None
    features = teacher.network.part(0, linear[-1])(teacher.example)
    return linear[-1] if features.ndim == 2 and features.shape[1] <= WIDEST_EMBEDDING else None


def cut_points(program: Program) -> dict[int, Layout]:
    return {
        index: layout
        for index in program.bottlenecks()
        for step in program.steps[index:]
        if step.args[:1] == [{"value": program.steps[index - 1].name}]
        for kind, layout in _READERS.items()
        if kind in step.operator
    }


@torch.no_grad()
def choose_forks(teacher: Teacher) -> list[Fork]:
    """The forks nearest to each of `_DEPTHS`."""
    if not (cuts := cut_points(teacher.network.program)):
        return []
    features, works, usable = teacher.example, [], []
    for start, end in pairwise([0, *cuts, len(teacher.network.program.steps)]):
        piece = teacher.network.part(start, end)
        works.append(multiply_adds(piece, features))
        features = piece(features)
        # Some transformers put the tokens first, and the chain moves rows by the first axis.
        usable.append(features.ndim in (3, 4) and len(features) == len(teacher.example))
    forks = [
        Fork(steps, cuts[steps], done / sum(works))
        for steps, done, is_usable in zip(cuts, accumulate(works), usable, strict=False)
        if is_usable and 0 < done <= _LATEST * sum(works)
    ]
    nearest = (min(forks, key=lambda fork: abs(fork.work - at)) for at in _DEPTHS if forks)
    return list(dict.fromkeys(nearest))


def _patches(tokens: Tensor) -> Tensor:
    """As an NCHW map, without the class token and any registers."""
    side = math.isqrt(tokens.shape[1])
    patches = tokens[:, tokens.shape[1] - side**2 :].transpose(1, 2)
    return torch.unflatten(patches, 2, (side, side))
