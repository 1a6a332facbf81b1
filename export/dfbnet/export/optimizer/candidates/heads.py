"""The heads that compete for a body: its own, and two that are fitted to the main stream.

A fitted head is a correction to the body's own, where there is one that knows these classes. It
must do clearly better on held-out images to be taken, so no body leaves worse than it came.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.export.optimizer.candidates.kind import Candidate, PricedBody
from dfbnet.export.optimizer.scores import BranchAnswers, Targets

FOLDS = 4
# A body that gives the logits of very many classes keeps them as they are.
_WIDEST = 4096
_ROWS = 256
# A head for other classes, or for the same in another order, disagrees more than this.
_KNOWS_THE_CLASSES = 0.8
_CLEARLY_BETTER = 0.93
_ITERATIONS = 40

# From standardised features, the wanted logits and the prior's, to weights and biases.
Fit = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@torch.no_grad()
def with_best_head(priced: PricedBody, targets: Targets) -> Candidate:
    prior, found = None, []
    if own := with_own_head(priced, targets):
        found.append(own)
        if own.disagreement < _KNOWS_THE_CLASSES:
            prior = own.head()
    if not found or next(priced.outputs(targets.images)).shape[1] <= _WIDEST:
        problem = _HeadProblem.of(priced, targets, prior)
        for method, fit, penalties in _METHODS:
            found += (problem.candidate(method, partial(fit, penalty=item)) for item in penalties)
    return min(
        found, key=lambda c: c.predictions.gate_loss / (_CLEARLY_BETTER if c.is_fitted else 1)
    )


@torch.no_grad()
def with_own_head(priced: PricedBody, targets: Targets) -> Candidate | None:
    if (own := priced.body.own_head) is None:
        return None
    predictions = BranchAnswers.calibrated(map(own, priced.outputs(targets.images)), targets)
    head = partial(scaled, own, predictions.inverse_temperature)
    return Candidate(priced, "its own head", head, predictions, is_fitted=False)


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = factor

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self._factor


@torch.no_grad()
def scaled(head: nn.Module, scale: float) -> nn.Module:
    if not isinstance(head, nn.Linear):
        return nn.Sequential(head, _Scale(scale))
    head = copy.deepcopy(head)
    head.weight.mul_(scale)
    head.bias.mul_(scale)
    return head


@dataclass(frozen=True)
class _HeadProblem:
    priced: PricedBody
    targets: Targets
    prior: nn.Module | None
    features: Tensor
    # The prior's logits, in the columns of the targets.
    offsets: Tensor

    @classmethod
    def of(cls, priced: PricedBody, targets: Targets, prior: nn.Module | None) -> "_HeadProblem":
        features = torch.cat(list(priced.outputs(targets.images)))
        offsets = torch.zeros_like(targets.log_probabilities)
        if prior is not None:
            offsets = torch.cat([targets.in_columns(prior(rows)) for rows in features.split(_ROWS)])
        return cls(priced, targets, prior, features, offsets)

    def candidate(self, method: str, fit: Fit) -> Candidate:
        predictions = BranchAnswers.calibrated(self._held_out_logits(fit), self.targets)
        # Not `self`, which would keep the features of every body in memory.
        priced, targets, prior = self.priced, self.targets, self.prior

        @torch.no_grad()
        def head() -> nn.Module:
            everything = torch.arange(len(targets))
            fitted = _HeadProblem.of(priced, targets, prior)._head(fit, everything)
            return scaled(fitted, predictions.inverse_temperature)

        return Candidate(priced, method, head, predictions)

    def _held_out_logits(self, fit: Fit) -> Iterator[Tensor]:
        folds = torch.arange(len(self.targets)).tensor_split(FOLDS)
        for index, held_out in enumerate(folds):
            head = self._head(fit, torch.cat([*folds[:index], *folds[index + 1 :]]))
            yield from map(head, self.features[held_out].split(_ROWS))

    def _head(self, fit: Fit, rows: Tensor) -> nn.Module:
        features, column_of = self.features[rows], self.targets.column_of
        mean = features.mean(dim=0)
        spread = features.var(dim=0).mean().sqrt().clamp(min=1e-9)
        weight, bias = fit(
            (features - mean) / spread, self.targets.log_probabilities[rows], self.offsets[rows]
        )
        weight = weight / spread
        bias = bias - mean @ weight

        head = nn.utils.skip_init(nn.Linear, len(mean), len(column_of))
        head.weight.copy_(weight.T[column_of])
        head.bias.copy_(bias[column_of])
        if self.prior is None:
            # The classes of one column divide its probability evenly.
            head.bias -= column_of.bincount()[column_of].log()
        elif isinstance(self.prior, nn.Linear):
            head.weight += self.prior.weight
            head.bias += self.prior.bias
        else:
            return _Sum(self.prior, head)
        return head  # type: ignore[no-any-return]


class _Sum(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first = first
        self.second = second

    def forward(self, features: Tensor) -> Tensor:
        total: Tensor = self.first(features) + self.second(features)
        return total


def _ridge(
    features: Tensor, wanted: Tensor, offsets: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    residuals = wanted - offsets
    # Softmax ignores what all classes share.
    residuals = residuals - residuals.mean(dim=1, keepdim=True)
    gram = features.T @ features / len(features)
    gram.diagonal().add_(penalty)
    return torch.linalg.solve(gram, features.T @ residuals / len(features)), residuals.mean(dim=0)


def _cross_entropy(
    features: Tensor, wanted: Tensor, offsets: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    weight = torch.zeros(features.shape[1], wanted.shape[1], requires_grad=True)
    bias = torch.zeros(wanted.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=8, line_search_fn="strong_wolfe"
    )
    probabilities = wanted.exp()

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = offsets + features @ weight + bias
        total = functional.cross_entropy(logits, probabilities, reduction="sum")
        total = (total + (penalty * weight.square().sum() + bias.square().sum()) / 2) / len(logits)
        total.backward()
        return total

    optimiser.step(loss)
    return weight.detach(), bias.detach()


_METHODS: tuple[tuple[str, Callable[..., tuple[Tensor, Tensor]], tuple[float, ...]], ...] = (
    ("a head by ridge regression", _ridge, (0.1, 1)),
    ("a head by cross-entropy", _cross_entropy, (10, 100, 1000)),
)
