"""A vision transformer whose later blocks get fewer tokens, by averaging neighbours.

Token merging as published (Bolya et al., 2023) pairs the tokens that are most alike. Rounding can
change those pairs, so a back end could not be held to stored scores, nor an image to the same
answer in every batch. Fixed neighbours keep the network continuous.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer.candidates.copies import priced_copies
from dfbnet.export.optimizer.candidates.kind import Kind, PricedBody
from dfbnet.export.optimizer.forks import token_grid
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.interpreter import Interpreter

# After this share of the blocks, the grid of tokens is halved each way.
_MERGE_AFTER = 1 / 3
_FEWEST_BLOCKS = 3


class MergedTokens(Kind):
    def frozen_bodies(self) -> Iterator[PricedBody]:
        model, example = self.context.teacher.model, self.context.teacher.example

        def make() -> Interpreter:
            return capture(with_merged_tokens(model.network), example, model.name)

        return priced_copies(self.context, "with merged tokens", make)


def with_merged_tokens(network: nn.Module) -> nn.Module:
    stacks = [
        name
        for name, module in network.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
        and len(module) >= _FEWEST_BLOCKS
        and len(set(map(type, module))) == 1
        and any(isinstance(layer, nn.LayerNorm) for layer in module.modules())
    ]
    if len(stacks) != 1:
        raise DfbnetError("it is not one stack of transformer blocks")
    network = copy.deepcopy(network)
    blocks = list(network.get_submodule(stacks[0]).children())
    later = blocks[round(len(blocks) * _MERGE_AFTER) :]
    later[0].register_forward_pre_hook(_merge)
    for block in later:
        block.register_forward_pre_hook(_without_mask, with_kwargs=True)
    return network


def _merge(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    tokens, *rest = arguments
    others, patches = token_grid(tokens)
    merged = functional.avg_pool2d(patches, 2, ceil_mode=True).flatten(2).transpose(1, 2)
    return torch.cat([others, merged], dim=1), *rest


def _without_mask(
    _: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """While it is traced, transformers passes a mask that hides nothing, sized for all tokens."""

    def kept(value: Any) -> Any:
        return None if isinstance(value, Tensor) and value.ndim == 4 else value

    tokens, *rest = arguments
    return (tokens, *map(kept, rest)), {name: kept(value) for name, value in named.items()}
