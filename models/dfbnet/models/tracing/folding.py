"""Takes the statistics out of a traced network's batch norms.

It is done in fp32, before any rounding: a variance can overflow fp16 where the product does not.
"""

from typing import Any

import torch
from torch import Tensor, fx

_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default
_EPSILON = 1e-5


def fold_batch_norms(graph: fx.Graph, weights: dict[str, Tensor]) -> None:
    """Into the convolution before each, where there is one. New weights join `weights`."""

    def stored(name: str, value: Tensor) -> fx.Node:
        with graph.inserting_before(next(iter(graph.nodes))):
            node = graph.placeholder(name)
        weights[node.name] = value
        return node

    def value_of(node: Any, otherwise: float) -> Tensor:
        return torch.tensor(otherwise) if node is None else weights[node.name]

    for norm in graph.find_nodes(op="call_function", target=_BATCH_NORM):
        source, gain, bias, mean, variance, _, epsilon = norm.args
        if not _are_stored((gain, bias, mean, variance), weights):
            continue
        scale = value_of(gain, 1) / (value_of(variance, 1) + epsilon).sqrt()
        shift = value_of(bias, 0) - value_of(mean, 0) * scale
        if (
            source.target is torch.ops.aten.conv2d.default
            and len(source.users) == 1
            and _are_stored(source.args[1:3], weights)
        ):
            features, filters, offset, *others = (*source.args, None)[: max(3, len(source.args))]
            filters = stored(
                f"{source.name}_weight", value_of(filters, 1) * scale.view(-1, 1, 1, 1)
            )
            offset = stored(f"{source.name}_bias", value_of(offset, 0) * scale + shift)
            source.args = (features, filters, offset, *others)
            for result in list(norm.users):
                result.replace_all_uses_with(source)
        else:
            # It stays a batch norm, which runtimes fuse better than a product and a sum.
            plain = {
                "scale": scale,
                "shift": shift,
                "mean": torch.zeros_like(scale),
                "variance": torch.full_like(scale, 1 - _EPSILON),
            }
            nodes = (stored(f"norm_{name}", value) for name, value in plain.items())
            norm.args = (source, *nodes, 0.0, _EPSILON)


def _are_stored(nodes: Any, weights: dict[str, Tensor]) -> bool:
    return all(node is None or node.name in weights for node in nodes)
