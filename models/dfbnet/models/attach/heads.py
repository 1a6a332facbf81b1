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

from dfbnet.models.attach.answers import Answers, Targets, in_columns
from dfbnet.models.attach.candidate import BranchCandidate, TimedBody

FOLDS = 4
# A body that gives the logits of very many classes keeps them as they are.
_WIDEST = 4096
_ROWS = 256
# A head for other classes, or for the same in another order, agrees by chance alone.
_KNOWS_THE_CLASSES = 0.2
_CLEARLY_BETTER = 0.93
_ITERATIONS = 40

# From standardised features, the wanted logits and those said so far, to weights and biases.
Fit = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@torch.no_grad()
def best_candidate(timed: TimedBody, targets: Targets) -> BranchCandidate:
    own, found = None, []
    if as_it_came := with_own_head(timed, targets):
        found.append(as_it_came)
        if (as_it_came.answers.classes == targets.classes).float().mean() > _KNOWS_THE_CLASSES:
            own = as_it_came.head()
    if not found or next(timed.outputs(len(targets))).shape[1] <= _WIDEST:
        problem = _HeadProblem.of(timed, targets, own)
        for method, fit, penalties in _METHODS:
            found += (problem.candidate(method, partial(fit, penalty=item)) for item in penalties)
    return min(
        found,
        key=lambda item: (
            item.answers.gate_loss(targets.classes) / (_CLEARLY_BETTER if item.learns else 1)
        ),
    )


@torch.no_grad()
def with_own_head(timed: TimedBody, targets: Targets) -> BranchCandidate | None:
    if (own := timed.body.own_head) is None:
        return None
    answers = Answers.tempered(map(own, timed.outputs(len(targets))), targets.classes)
    head = partial(scaled, own, answers.scale)
    return BranchCandidate(timed, "its own head", head, answers, learns=False)


class _Times(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = factor

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self._factor


@torch.no_grad()
def scaled(head: nn.Module, scale: float) -> nn.Module:
    if not isinstance(head, nn.Linear):
        return nn.Sequential(head, _Times(scale))
    head = copy.deepcopy(head)
    head.weight.mul_(scale)
    head.bias.mul_(scale)
    return head


@dataclass(frozen=True)
class _HeadProblem:
    timed: TimedBody
    targets: Targets
    prior: nn.Module | None
    features: Tensor
    # The prior's logits, in the columns of the targets.
    said: Tensor

    @classmethod
    def of(cls, timed: TimedBody, targets: Targets, prior: nn.Module | None) -> "_HeadProblem":
        features = torch.cat(list(timed.outputs(len(targets))))
        said = torch.zeros_like(targets.logits)
        if prior is not None:
            parts = (in_columns(prior(rows), targets.column_of) for rows in features.split(_ROWS))
            said = torch.cat(list(parts))
        return cls(timed, targets, prior, features, said)

    def candidate(self, method: str, fit: Fit) -> BranchCandidate:
        answers = Answers.tempered(self._held_out_logits(fit), self.targets.classes)
        # Not `self`, which would keep the features of every body in memory.
        timed, targets, prior = self.timed, self.targets, self.prior

        @torch.no_grad()
        def head() -> nn.Module:
            everything = torch.arange(len(targets))
            fitted = _HeadProblem.of(timed, targets, prior)._head(fit, everything)
            return scaled(fitted, answers.scale)

        return BranchCandidate(timed, method, head, answers)

    def _held_out_logits(self, fit: Fit) -> Iterator[Tensor]:
        folds = torch.arange(len(self.targets)).tensor_split(FOLDS)
        for index, held_out in enumerate(folds):
            head = self._head(fit, torch.cat([*folds[:index], *folds[index + 1 :]]))
            yield from map(head, self.features[held_out].split(_ROWS))

    def _head(self, fit: Fit, rows: Tensor) -> nn.Module:
        features, column_of = self.features[rows], self.targets.column_of
        mean = features.mean(dim=0)
        spread = features.var(dim=0).mean().sqrt().clamp(min=1e-9)
        weight, bias = fit((features - mean) / spread, self.targets.logits[rows], self.said[rows])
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


def _ridge(features: Tensor, wanted: Tensor, said: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    missing = wanted - said
    # Softmax ignores what all classes share.
    missing = missing - missing.mean(dim=1, keepdim=True)
    gram = features.T @ features / len(features)
    gram.diagonal().add_(penalty)
    return torch.linalg.solve(gram, features.T @ missing / len(features)), missing.mean(dim=0)


def _cross_entropy(
    features: Tensor, wanted: Tensor, said: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    weight = torch.zeros(features.shape[1], wanted.shape[1], requires_grad=True)
    bias = torch.zeros(wanted.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=8, line_search_fn="strong_wolfe"
    )
    probabilities = wanted.exp()

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = said + features @ weight + bias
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
