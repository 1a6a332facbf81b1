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

from dfbnet.export.optimizer.branch_answers import BranchAnswers
from dfbnet.export.optimizer.candidates.kind import Candidate, PricedBody
from dfbnet.export.optimizer.targets import MOST_COLUMNS, Targets

FOLDS = 4
# A body that gives the logits of very many classes keeps them as they are.
_WIDEST = 4096
_ROWS = 256
# A head for other classes, or for the same in another order, disagrees more than this.
_KNOWS_THE_CLASSES = 0.8
_CLEARLY_BETTER = 0.93
_ITERATIONS = 40


@dataclass(frozen=True)
class _Rows:
    """What one fit learns from."""

    targets: Targets
    # Standardised.
    features: Tensor
    # In the columns of the targets: the main stream's logits, and the prior's.
    wanted: Tensor
    offsets: Tensor
    importance: Tensor


# It gives weights and biases.
Fit = Callable[[_Rows], tuple[Tensor, Tensor]]


@torch.no_grad()
def with_best_head(priced: PricedBody, targets: Targets) -> Candidate:
    prior, found = None, []
    if own := with_own_head(priced, targets):
        found.append(own)
        # Of very many tags, even the model's own copy seldom gets the whole set right.
        is_own_tagger = targets.task.spec.is_multi_label and not priced.body.small_network
        if is_own_tagger or own.disagreement < _KNOWS_THE_CLASSES:
            prior = own.head()
    if not found or next(priced.outputs(targets.images)).shape[1] <= _WIDEST:
        problem = _HeadProblem.of(priced, targets, prior)
        # With a column for each of thousands of tags, only a closed form is quick enough.
        methods = _METHODS[:1] if targets.logits.shape[1] > MOST_COLUMNS + 1 else _METHODS
        for method, fit, penalties in methods:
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
        offsets = torch.zeros_like(targets.logits)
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
        columns = (self.targets.logits, self.offsets, self.targets.importance())
        weight, bias = fit(
            _Rows(self.targets, (features - mean) / spread, *(item[rows] for item in columns))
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


def _ridge(rows: _Rows, penalty: float) -> tuple[Tensor, Tensor]:
    residuals = rows.wanted - rows.offsets
    if not rows.targets.task.spec.has_sigmoids:
        # Softmax ignores what all classes share.
        residuals = residuals - residuals.mean(dim=1, keepdim=True)
    shares = rows.importance / rows.importance.sum()
    centred = rows.features - (centre := shares @ rows.features)
    gram = (weighted := centred.T * shares) @ centred
    gram.diagonal().add_(penalty)
    weight = torch.linalg.solve(gram, weighted @ residuals)
    return weight, shares @ residuals - centre @ weight


def _cross_entropy(rows: _Rows, penalty: float) -> tuple[Tensor, Tensor]:
    weight = torch.zeros(rows.features.shape[1], rows.wanted.shape[1], requires_grad=True)
    bias = torch.zeros(rows.wanted.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=8, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = rows.offsets + rows.features @ weight + bias
        total = rows.importance @ rows.targets.cross_entropy(logits, rows.wanted)
        total = (total + (penalty * weight.square().sum() + bias.square().sum()) / 2) / len(logits)
        total.backward()
        return total

    optimiser.step(loss)
    return weight.detach(), bias.detach()


_METHODS: tuple[tuple[str, Callable[..., tuple[Tensor, Tensor]], tuple[float, ...]], ...] = (
    ("a head by ridge regression", _ridge, (0.1, 1)),
    ("a head by cross-entropy", _cross_entropy, (10, 100, 1000)),
)
