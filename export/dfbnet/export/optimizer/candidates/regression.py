"""Fits a linear map from a body's features to the full model's logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import torch
from torch import Tensor, nn

from dfbnet.export.optimizer.targets import Targets

# The most features that a head is fitted to, and the most directions of them that it may use.
WIDEST, _COMPONENTS = 4096, 1024
_ITERATIONS = 25
# The cross-entropy's, near its minimum, where most images are classified with confidence.
_TYPICAL_CURVATURE = 0.03


@dataclass(frozen=True)
class Affine:
    # (inputs, outputs)
    weight: Tensor
    bias: Tensor

    @classmethod
    def mean(cls, maps: Sequence[Self]) -> Self:
        weights, biases = [item.weight for item in maps], [item.bias for item in maps]
        return cls(torch.stack(weights).mean(dim=0), torch.stack(biases).mean(dim=0))

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.addmm(self.bias, rows, self.weight)

    def followed_by(self, other: "Affine") -> "Affine":
        return Affine(self.weight @ other.weight, other(self.bias[None])[0])

    def as_layer(self) -> nn.Linear:
        layer: nn.Linear = nn.utils.skip_init(nn.Linear, *self.weight.shape).requires_grad_(False)
        layer.weight.copy_(self.weight.T)
        layer.bias.copy_(self.bias)
        return layer


class Components(Affine):
    """PCA of the standardised features. Fits are far quicker on the components."""

    @classmethod
    def of(cls, features: Tensor) -> Self:
        mean, spread = mean_and_spread(features)
        standard = (features - mean) / spread
        # The smaller of the two Gram matrices.
        is_wide = len(standard) < standard.shape[1]
        gram = standard @ standard.T if is_wide else standard.T @ standard
        energy, axes = (part[..., -_COMPONENTS:] for part in torch.linalg.eigh(gram))
        if is_wide:
            axes = standard.T @ axes / energy.clamp(min=1e-6 * float(energy[-1]) + 1e-9).sqrt()
        weight = axes / spread[:, None]
        return cls(weight, -mean @ weight)


def mean_and_spread(features: Tensor) -> tuple[Tensor, Tensor]:
    """A feature that hardly varies is not blown up to the size of the others."""
    spread = features.std(dim=0)
    return features.mean(dim=0), spread + 0.1 * spread.mean().clamp(min=1e-9)


@dataclass(frozen=True)
class FitData:
    """What one fit learns from."""

    targets: Targets
    features: Tensor
    # The logits that the fit corrects, in the columns of the targets.
    offsets: Tensor

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(self.targets[rows], self.features[rows], self.offsets[rows])


Fit: TypeAlias = Callable[[FitData], Affine]


def ridge(data: FitData, penalty: float) -> Affine:
    residuals = data.targets.logits - data.offsets
    if data.targets.task.spec.kind == "one-label":
        # Softmax ignores what all classes share.
        residuals = residuals - residuals.mean(dim=1, keepdim=True)
    shares = data.targets.importance() / len(residuals)
    centred = data.features - (centre := shares @ data.features)
    gram = (weighted := centred.T * shares) @ centred
    gram.diagonal().add_(penalty * data.targets.restraint)
    weight = torch.linalg.solve(gram, weighted @ residuals)
    return Affine(weight, shares @ residuals - centre @ weight)


def no_correction(data: FitData) -> Affine:
    columns = data.offsets.shape[1]
    return Affine(torch.zeros(data.features.shape[1], columns), torch.zeros(columns))


def cross_entropy(data: FitData, penalty: float) -> Affine:
    targets, importance = data.targets, data.targets.importance()
    (images, columns), penalty = targets.logits.shape, penalty * targets.restraint
    # The components are uncorrelated, so these scales give each about the same curvature.
    scales = (_TYPICAL_CURVATURE * data.features.var(dim=0) + penalty / images).rsqrt()[:, None]
    unscaled = torch.zeros(len(scales), columns, requires_grad=True)
    bias = torch.zeros(columns, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [unscaled, bias], max_iter=_ITERATIONS, history_size=8, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        weight = unscaled * scales
        logits = data.offsets + data.features @ weight + bias
        total = importance @ targets.cross_entropy(logits, targets.logits)
        total = (total + (penalty * weight.square().sum() + bias.square().sum()) / 2) / images
        total.backward()
        return total

    optimiser.step(loss)
    return Affine(unscaled.detach() * scales, bias.detach())
