"""A vision transformer whose later blocks get fewer tokens, by averaging neighbours.

Token merging as published (Bolya et al., 2023) pairs the tokens that are most alike. Rounding can
change those pairs, so a back end could not be held to stored scores, nor an image to the same
answer in every batch. Fixed neighbours keep the network continuous.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.engines.errors import DfbnetError

# After this share of the blocks, the grid of tokens is halved each way.
_WHEN = 1 / 3
_FEWEST_BLOCKS = 3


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
    later = blocks[round(len(blocks) * _WHEN) :]
    later[0].register_forward_pre_hook(_merge)
    for block in later:
        block.register_forward_pre_hook(_without_mask, with_kwargs=True)
    return network


def token_grid(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The class token and any registers; and the patches, as an NCHW map."""
    side = math.isqrt(tokens.shape[1])
    others = tokens.shape[1] - side**2
    return tokens[:, :others], tokens[:, others:].transpose(1, 2).unflatten(2, (side, side))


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
