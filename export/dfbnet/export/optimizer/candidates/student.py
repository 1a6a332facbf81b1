"""A branch in training: it gives the full model's logits and, to learn more, its embedding.

An image's class is a few bits, and its embedding is hundreds of numbers. So the embedding teaches
a branch far more from each image. The layer that predicts it is thrown away afterwards.
"""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.export.optimizer.candidates.kind import Context, PricedBody, TrainingSplit
from dfbnet.export.optimizer.candidates.regression import Affine, mean_and_spread
from dfbnet.export.optimizer.targets import Targets

_TEMPERATURE = 2
# Relative to the cross-entropy, for an embedding of variance 1.
_EMBEDDING_WEIGHT = 5
# Enough for the statistics, and for a first guess at the embedding.
_IMAGES_TO_START_FROM = 4000
_RIDGE = 0.5


class Student(nn.Module):
    def __init__(self, body: nn.Module, head: nn.Module, embedder: "_Embedder | None") -> None:
        super().__init__()
        self.body, self.head, self.embedder = body, head, embedder

    @classmethod
    @torch.no_grad()
    def of_frozen(
        cls,
        context: Context,
        body: nn.Module,
        head: nn.Module,
        frozen: PricedBody,
        split: TrainingSplit,
    ) -> Self:
        """Starts from the best fit to the frozen body."""
        images, embedder = split.training.images[:_IMAGES_TO_START_FROM], None
        features = torch.cat(list(frozen.outputs(images)))
        standardise = _Standardise(*mean_and_spread(features))
        if context.scorer.embedding:
            embeddings = _embeddings(context, split)
            embedder = _Embedder(standardise, features.shape[1], embeddings)
            embedder.fit(features, embeddings)
        head = standardise.in_front_of(head) if isinstance(head, nn.Linear) else head
        return cls(body, head, embedder).to(context.teacher.device)

    @classmethod
    def untrained(
        cls, context: Context, body: nn.Module, head: nn.Module, split: TrainingSplit
    ) -> Self:
        embedder = None
        if context.scorer.embedding:
            width = next(head.parameters()).shape[1]
            embedder = _Embedder(nn.Identity(), width, _embeddings(context, split))
        return cls(body, head, embedder).to(context.teacher.device)

    def trained_head(self) -> nn.Module:
        """As one linear layer, if it began as one."""
        match list(self.head.children()):
            case [_Standardise() as standardise, nn.Linear() as layer]:
                return standardise.folded_into(layer)
        return self.head

    def loss(
        self, features: Tensor, wanted: Targets, importance: Tensor, embeddings: Tensor | None
    ) -> Tensor:
        """`wanted` is on this device, and `features` are the body's, in fp32."""
        logits = wanted.in_columns(self.head(features))
        loss = importance @ wanted.cross_entropy(logits, wanted.logits, _TEMPERATURE) / len(logits)
        if self.embedder and embeddings is not None:
            loss = loss + _EMBEDDING_WEIGHT * self.embedder.loss(features, embeddings)
        return loss


class _Standardise(nn.Module):
    """Behind this, one learning rate suits all of a layer's weights."""

    mean: Tensor
    spread: Tensor

    def __init__(self, mean: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread

    def in_front_of(self, layer: nn.Linear) -> nn.Sequential:
        """The same function as `layer`."""
        weight = layer.weight.T * self.spread[:, None]
        return nn.Sequential(self, Affine(weight, layer(self.mean)).as_layer())

    def folded_into(self, layer: nn.Linear) -> nn.Linear:
        """The same function as `layer` behind this."""
        weight = layer.weight.T / self.spread[:, None]
        return Affine(weight, layer.bias - self.mean @ weight).as_layer()


class _Embedder(nn.Module):
    def __init__(self, in_front: nn.Module, width: int, embeddings: Tensor) -> None:
        super().__init__()
        self.in_front, self.layer = in_front, nn.Linear(width, embeddings.shape[1])
        # One scale for all, so that the features that vary most still count most.
        spread = embeddings.var(dim=0).mean().sqrt().clamp(min=1e-9)
        self.standardise = _Standardise(embeddings.mean(dim=0), spread)

    def fit(self, features: Tensor, embeddings: Tensor) -> None:
        """By ridge regression."""
        features = self.in_front(features)
        gram = features.T @ features
        gram.diagonal().add_(_RIDGE * len(features))
        weight = torch.linalg.solve(gram, features.T @ self.standardise(embeddings))
        self.layer.weight.copy_(weight.T)

    def loss(self, features: Tensor, embeddings: Tensor) -> Tensor:
        guessed = self.layer(self.in_front(features))
        return functional.mse_loss(guessed, self.standardise(embeddings.float()))


def _embeddings(context: Context, split: TrainingSplit) -> Tensor:
    assert context.scorer.embedding
    return torch.cat(list(context.scorer.embedding(split.training.images[:_IMAGES_TO_START_FROM])))
