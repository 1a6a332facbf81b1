"""Keeps float32 where a traced network asks for it, when the rest of it runs in fp16.

A network is traced in fp32, where `x.float()` and the later `.to(x.dtype)` look the same. So both
are kept as casts to float32, and a value returns to fp16 where a product mixes it with fp16.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

_ATEN = torch.ops.aten
_CASTS = (_ATEN.to.dtype, _ATEN.to.device, _ATEN.to.dtype_layout)
# What tensor cores run. They add up in float32 by themselves.
_PRODUCTS = frozenset(
    {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "convolution", "linear", "einsum"}
    | {"matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"}
)


def keep_upcasts(module: fx.GraphModule) -> None:
    """Turns each cast to float32 into a copy, which PyTorch will not drop as doing nothing."""
    for node in module.graph.nodes:
        if node.target in _CASTS and torch.float32 in (*node.args[1:], node.kwargs.get("dtype")):
            source = node.args[0]
            # The result always takes the precision of the input, so a last cast would do nothing.
            is_last = all(user.op == "output" for user in node.users)
            if source.meta["val"].dtype == torch.float32 and not is_last:
                node.target, node.args = _ATEN._to_copy.default, (source,)
                node.kwargs = {"dtype": torch.float32}
    module.recompile()


def in_one_precision(
    operator: str, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Where fp16 and float32 meet, a product runs in fp16, and anything else in float32."""
    name = operator.removeprefix("aten.").partition(".")[0]
    dtypes = {item.dtype for item in pytree.tree_leaves((args, kwargs)) if isinstance(item, Tensor)}
    if name == "type_as" or not dtypes >= {torch.float16, torch.float32}:
        return args, kwargs
    old, new = torch.float16, torch.float32
    if name in _PRODUCTS:
        old, new = new, old

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(new) if tensor.dtype == old else tensor

    return pytree.tree_map_only(Tensor, cast, (args, kwargs))  # type: ignore[no-any-return]
