"""The heads that compete for a body: its own, and those that are fitted to the full model.

A fitted head is a correction to the body's own, where there is one that knows these classes. It
is chosen only if it is clearly better on held-out images, so fitting makes no body worse.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dfbnet.engines.runtime.task import Task
from dfbnet.engines.runtime.tasks.one_label import OneLabel
from dfbnet.export.optimizer.branch_answers import BranchAnswers
from dfbnet.export.optimizer.candidates.kind import Candidate, PricedBody
from dfbnet.export.optimizer.candidates.regression import (
    WIDEST,
    Affine,
    Components,
    Fit,
    FitData,
    cross_entropy,
    no_correction,
    ridge,
)
from dfbnet.export.optimizer.score_scale import Scale
from dfbnet.export.optimizer.targets import MOST_COLUMNS, Targets

_FOLDS = 4
_ROWS = 256
# A head for other classes, or for the same in another order, disagrees more than this.
_KNOWS_THE_CLASSES = 0.8
_CLEARLY_BETTER = 0.93
_RIDGES = [partial(ridge, penalty=penalty) for penalty in (0.5, 0.1)]
_CROSS_ENTROPIES = [partial(cross_entropy, penalty=penalty) for penalty in (1000, 100, 10)]
# With fewer, the top classes alone cannot improve on a head that knows them.
_IMAGES_PER_CLASS = 4


@torch.no_grad()
def with_best_head(priced: PricedBody, targets: Targets, judged: int | None = None) -> Candidate:
    """If the body has learnt from all but the last `judged` targets, only those judge a head."""
    own = with_own_head(priced, targets)
    prior, found = _prior(own, targets), [own] if own else []
    # A body that gives the logits of very many classes keeps them as they are.
    if not found or next(priced.outputs(targets.images)).shape[1] <= WIDEST:
        found += _HeadProblem(priced, targets, prior, judged).candidates()
    return min(
        found, key=lambda c: c.predictions.gate_loss / (_CLEARLY_BETTER if c.is_fitted else 1)
    )


@torch.no_grad()
def ridge_head(priced: PricedBody, targets: Targets) -> nn.Module:
    return _HeadProblem(priced, targets, _prior(with_own_head(priced, targets), targets)).head(
        _RIDGES[:1]
    )


def _prior(own: Candidate | None, targets: Targets) -> nn.Module | None:
    """The body's own head, if it knows the classes well enough for a fit to start from it."""
    if own is None:
        return None
    # With very many tags, even the model's own copy seldom gets the whole set right.
    is_own_tagger = targets.task.spec.is_multi_label and not own.priced.body.small_network
    if not (is_own_tagger or own.disagreement < _KNOWS_THE_CLASSES):
        return None
    if not isinstance(targets.task, OneLabel):
        return own.head()
    # The prior is unbiased, and not sharpened for its gate. A fit would have to undo the
    # sharpening, and would undo more of it on all the images than on the folds.
    everywhere = own.predictions.unbiased_on(np.arange(len(targets)))
    return with_answers(own, everywhere, targets.task).head()


@torch.no_grad()
def with_own_head(priced: PricedBody, targets: Targets) -> Candidate | None:
    # A small network's classes are no estimate of raw outputs, even if there are as many.
    is_unrelated = targets.task.spec.is_raw and priced.body.small_network
    if (own := priced.body.own_head) is None or is_unrelated:
        return None
    return with_head(priced, own, targets, "its own head", is_fitted=False)


@torch.no_grad()
def with_head(
    priced: PricedBody, head: nn.Module, targets: Targets, method: str, is_fitted: bool = True
) -> Candidate:
    """`head` has learnt nothing from `targets`."""
    found = BranchAnswers.calibrated(lambda: map(head, priced.outputs(targets.images)), targets)
    calibrated = scaled(head, found.inverse_temperature, targets.task)
    return Candidate(priced, method, lambda _=None: calibrated, found, is_fitted)


@torch.no_grad()
def with_trained_head(
    priced: PricedBody, trained: nn.Module, targets: Targets, held_out: int, method: str
) -> Candidate:
    """For a body and a head that were trained on all but the last `held_out` of the targets.

    The head is averaged with one by ridge regression. The two err on different images, and the
    regression also learns from the held-out ones, once they have judged it.
    """

    @torch.no_grad()
    def head(images: int | None = None) -> nn.Module:
        return _HeadProblem(priced, targets[:images], trained).head([_RIDGES[0], no_correction])

    found = with_head(priced, head(-held_out), targets[-held_out:], method)
    scale = found.predictions.inverse_temperature
    return replace(found, head=lambda images=None: scaled(head(images), scale, targets.task))


def with_answers(candidate: Candidate, answers: BranchAnswers, task: Task) -> Candidate:
    """The candidate, with its head at the scale of `answers`."""
    scale = answers.inverse_temperature / candidate.predictions.inverse_temperature

    def head(images: int | None = None) -> nn.Module:
        return scaled(candidate.head(images), scale, task)

    return replace(candidate, head=head, predictions=answers)


@torch.no_grad()
def scaled(head: nn.Module, scale: float, task: Task) -> nn.Module:
    if not isinstance(head, nn.Linear):
        return nn.Sequential(head, Scale(scale, task))
    head = copy.deepcopy(head)
    head.weight.mul_(scale)
    head.bias.copy_(Scale(scale, task)(head.bias))
    return head


class _HeadProblem:
    def __init__(
        self,
        priced: PricedBody,
        targets: Targets,
        prior: nn.Module | None,
        judged: int | None = None,
    ) -> None:
        self._first_judged = len(targets) - (judged or len(targets))
        self._priced, self._targets, self._prior = priced, targets, prior
        self._features = torch.cat(list(priced.outputs(targets.images)))
        self._components = Components.of(self._features)
        offsets = torch.zeros_like(targets.logits)
        if prior is not None:
            chunks = self._features.split(_ROWS)
            offsets = torch.cat([targets.in_columns(prior(rows)) for rows in chunks])
        self._data = FitData(targets, self._components(self._features), offsets)
        self._folds = torch.arange(len(targets)).tensor_split(_FOLDS)
        self._fitted: dict[Fit, list[Affine]] = {}

    def candidates(self) -> Iterator[Candidate]:
        """The two methods err on different images, so their mean is often better than either."""
        by_ridge, best = self._best_of("a head by ridge regression", _RIDGES)
        yield best
        images, columns = self._targets.logits.shape
        # With a column for each of thousands of tags, only a closed form is quick enough.
        if columns > MOST_COLUMNS + 1 or (self._prior and images < _IMAGES_PER_CLASS * columns):
            return
        by_cross_entropy, best = self._best_of("a head by cross-entropy", _CROSS_ENTROPIES)
        yield best
        yield self._candidate("a head by ridge and cross-entropy", [by_ridge, by_cross_entropy])

    def head(self, fits: Sequence[Fit]) -> nn.Module:
        reduced = self._for_classes(Affine.mean([fit(self._data) for fit in fits]))
        head = self._components.followed_by(reduced).as_layer()
        if isinstance(self._prior, nn.Linear):
            head.weight.add_(self._prior.weight)
            head.bias.add_(self._prior.bias)
        elif self._prior is not None:
            return _Sum(self._prior, head)
        return head

    def _best_of(self, method: str, fits: Sequence[Fit]) -> tuple[Fit, Candidate]:
        tried = ((fit, self._candidate(method, [fit])) for fit in fits)
        return min(tried, key=lambda pair: pair[1].predictions.gate_loss)

    def _candidate(self, method: str, fits: Sequence[Fit]) -> Candidate:
        # Not `self`, which would keep the features of every body in memory.
        priced, targets, prior = self._priced, self._targets, self._prior
        predictions = BranchAnswers.calibrated(
            partial(self._held_out_logits, fits), targets[self._first_judged :]
        )

        @torch.no_grad()
        def head(images: int | None = None) -> nn.Module:
            fitted = _HeadProblem(priced, targets[:images], prior).head(fits)
            return scaled(fitted, predictions.inverse_temperature, targets.task)

        return Candidate(priced, method, head, predictions)

    def _held_out_logits(self, fits: Sequence[Fit]) -> Iterator[Tensor]:
        for held_out, *own in zip(self._folds, *map(self._by_fold, fits), strict=True):
            head = self._for_classes(Affine.mean(own))
            for rows in filter(len, held_out[held_out >= self._first_judged].split(_ROWS)):
                logits = head(self._data.features[rows])
                yield logits if self._prior is None else logits + self._prior(self._features[rows])

    def _by_fold(self, fit: Fit) -> list[Affine]:
        if fit not in self._fitted:
            others = ([*self._folds[:n], *self._folds[n + 1 :]] for n in range(_FOLDS))
            self._fitted[fit] = [fit(self._data[torch.cat(folds)]) for folds in others]
        return self._fitted[fit]

    def _for_classes(self, by_column: Affine) -> Affine:
        is_added = self._prior is not None
        return Affine(*self._targets.from_columns(by_column.weight, by_column.bias, is_added))


class _Sum(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first = first
        self.second = second

    def forward(self, features: Tensor) -> Tensor:
        total: Tensor = self.first(features) + self.second(features)
        return total
