"""A zero-shot model as a classifier: its image tower, with the prompts' embeddings as the head."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.pretrained import Pretrained, Prompts

_PROMPTS_AT_ONCE = 64


class ZeroShotClassifier(nn.Module):
    def __init__(self, tower: nn.Module, head: nn.Linear) -> None:
        """`tower` gives an embedding for each image."""
        super().__init__()
        self.tower, self.head = tower, head

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(_unit_length(self.tower(images)))
        return logits


@torch.no_grad()
def prompt_head(
    prompts: Prompts, embed: Callable[[list[str]], Tensor], log_scale: Tensor, bias: Tensor | None
) -> nn.Linear:
    """The text tower runs here. A class is the mean direction of its prompts."""
    texts = [*chain.from_iterable(prompts)]
    starts = range(0, len(texts), _PROMPTS_AT_ONCE)
    each = _unit_length(torch.cat([embed(texts[at : at + _PROMPTS_AT_ONCE]) for at in starts]))
    classes = torch.stack([own.mean(dim=0) for own in each.split([*map(len, prompts)])])
    head = nn.Linear(classes.shape[1], len(prompts))
    head.weight.copy_(_unit_length(classes) * log_scale.exp())
    head.bias.fill_(0 if bias is None else bias.item())
    return head


def describe_zero_shot(
    name: str,
    network: ZeroShotClassifier,
    prompts: Prompts,
    preprocessing: Preprocessing,
    has_sigmoids: bool,
) -> Pretrained:
    return Pretrained(
        name,
        network.eval(),
        preprocessing,
        tuple(own[0] for own in prompts),
        activations=("softmax", "sigmoid") if has_sigmoids else ("softmax",),
        has_low_sigmoids=has_sigmoids,
    )


def too_long(prompt: str, tokens: int) -> DfbnetError:
    return DfbnetError(
        f"the prompt {prompt[:60]!r} is longer than the {tokens} tokens that the model reads; "
        "shorten it"
    )


def not_for_naflex(name: str, instead: str) -> DfbnetError:
    return DfbnetError(
        f"{name} is a NaFlex model, which takes each image at a shape of its own, and dfbnet's "
        f"engines have one. Use a SigLIP 2 of fixed resolution, such as {instead}"
    )


def _unit_length(rows: Tensor) -> Tensor:
    # Scaled down first, since in fp16 a sum of squares soon overflows.
    rows = rows / rows.abs().amax(dim=-1, keepdim=True)
    return rows / rows.square().sum(dim=-1, keepdim=True).sqrt()
