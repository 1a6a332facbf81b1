"""Folds batch norms into the convolutions before them, in modules or in a traced graph.

Folding comes before any rounding: a variance can overflow fp16 where the product does not.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_conv_bn_weights

_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default
_EPSILON = 1e-5


def fold_in_modules(network: nn.Module) -> None:
    for layers in [module for module in network.modules() if type(module) is nn.Sequential]:
        for index, (conv, norm) in enumerate(list(pairwise(layers))):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                layers[index], layers[index + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()


def fold_in_graph(graph: fx.Graph, weights: dict[str, Tensor]) -> None:
    """Adds the new weights to `weights`."""

    def stored(name: str, value: Tensor) -> fx.Node:
        with graph.inserting_before(next(iter(graph.nodes))):
            node = graph.placeholder(name)
        weights[node.name] = value.detach()
        return node

    def value_of(node: Any) -> Any:
        return None if node is None else weights[node.name]

    for norm in graph.find_nodes(op="call_function", target=_BATCH_NORM):
        source, gain, bias, mean, variance, _, epsilon = norm.args
        if not _are_stored((gain, bias, mean, variance), weights):
            continue
        statistics = (value_of(mean), value_of(variance), epsilon, value_of(gain), value_of(bias))
        if (
            source.target is torch.ops.aten.conv2d.default
            and len(source.users) == 1
            and _are_stored(source.args[1:3], weights)
        ):
            features, filters, offset, *others = (*source.args, None)[: max(3, len(source.args))]
            fused = fuse_conv_bn_weights(value_of(filters), value_of(offset), *statistics)
            filters, offset = map(stored, (f"{source.name}_weight", f"{source.name}_bias"), fused)
            source.args = (features, filters, offset, *others)
            for result in list(norm.users):
                result.replace_all_uses_with(source)
        else:
            # It stays a batch norm, which runtimes fuse better than a product and a sum.
            ones = torch.ones_like(value_of(mean))
            scale, shift = fuse_conv_bn_weights(ones[:, None], None, *statistics)
            plain = {
                "scale": scale[:, 0],
                "shift": shift,
                "mean": 0 * ones,
                "variance": (1 - _EPSILON) * ones,
            }
            nodes = (stored(f"norm_{name}", value) for name, value in plain.items())
            norm.args = (source, *nodes, 0.0, _EPSILON)


def _are_stored(nodes: Any, weights: dict[str, Tensor]) -> bool:
    return all(node is None or node.name in weights for node in nodes)
