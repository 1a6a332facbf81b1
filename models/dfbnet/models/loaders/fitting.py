"""Builds the network that a user's weights came from. Every weight must match one of its own."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.weights import EMA, MisfitError, Weights

log = logging.getLogger(__name__)

# torchvision's published files have `norm.1` for `norm1`.
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")
# DDP, `AveragedModel` and `torch.compile` add these, around the model or any part of it.
_WRAPPER_WORDS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# What training keeps beside a model, and no answer depends on.
_FOR_TRAINING = re.compile(
    r"(^|\.)(\w*(loss|criterion)\w*|class_weights?|n_averaged|AuxLogits|aux[12])(\.|$)"
)
_POSITIONS = ("pos_embed", "encoder.pos_embedding")


def build_with(
    build: Callable[..., nn.Module], weights: Weights, size_option: str = "image_size"
) -> nn.Module:
    """The network, with as many classes, input channels and positions as the weights have."""
    network = build()
    layers = [n for n, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    tensors = _as_named_in(network.state_dict(), weights)
    tensors = _with_head_at(layers[-1], tensors, network.state_dict())
    if options := _options_for(tensors, network, f"{layers[-1]}.weight", size_option):
        network = build(**options)
    first = network.get_submodule(layers[0])
    given = tensors.get(f"{layers[0]}.weight")
    if isinstance(first, nn.Conv2d) and given is not None and given.shape[1:2] == (1,):
        first.in_channels, first.weight = 1, nn.Parameter(first.weight[:, :1].clone())

    expected = network.state_dict()
    wanted = [name for name in expected if not name.endswith("num_batches_tracked")]
    problems = {
        "missing": [name for name in wanted if name not in tensors],
        "left over": [name for name in tensors if name not in expected],
        "of another shape": [
            name
            for name in wanted
            if name in tensors and tensors[name].shape != expected[name].shape
        ],
    }
    if any(problems.values()):
        raise MisfitError(
            "; ".join(f"{len(v)} {kind}, such as {v[0]}" for kind, v in problems.items() if v)
        )
    network.load_state_dict({**expected, **tensors})
    return network


def takes_grey(network: nn.Module) -> bool:
    kernels = (weight for weight in network.parameters() if weight.ndim == 4)
    return (first := next(kernels, None)) is not None and first.shape[1] == 1


def _as_named_in(expected: Mapping[str, Tensor], weights: Weights) -> dict[str, Tensor]:
    tensors = {
        _WRAPPER_WORDS.sub("", _OLD_DENSENET.sub(r"\1\2", name)): value
        for name, value in weights.tensors.items()
    }
    # Lightning puts an attribute's name before each key, and may hold the model twice.
    anchor = max(expected, key=len)
    copies = [name.removesuffix(anchor) for name in tensors if f".{name}".endswith(f".{anchor}")]
    copies.sort(key=lambda prefix: (bool(EMA.search(prefix)) != weights.prefer_ema, len(prefix)))
    taken = copies[0] if copies else ""
    for other in copies[1:]:
        is_alike = bool(EMA.search(other)) == bool(EMA.search(taken))
        if is_alike and _differ(tensors, taken, other):
            raise DfbnetError(
                f"the weights hold two models, under {taken!r} and {other!r}; save the state dict "
                "of the one that you serve"
            )
    if len(copies) > 1:
        kind = "EMA weights (--no-ema takes the others)" if EMA.search(taken) else "weights"
        log.info("Using the %s whose names begin %r", kind, taken)

    def owner(name: str) -> str:
        return max((prefix for prefix in copies if name.startswith(prefix)), key=len, default=taken)

    own = {name.removeprefix(taken): tensors[name] for name in tensors if owner(name) == taken}
    return {k: v for k, v in own.items() if k in expected or not _FOR_TRAINING.search(k)}


def _differ(tensors: Mapping[str, Tensor], one: str, other: str) -> bool:
    twins = ((name, other + name.removeprefix(one)) for name in tensors if name.startswith(one))
    return any(not tensors[name].equal(tensors[twin]) for name, twin in twins if twin in tensors)


def _with_head_at(
    layer: str, tensors: dict[str, Tensor], expected: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A head of `Sequential(Dropout, Linear)` has its weights one level down."""
    top = layer.partition(".")[0]
    strays = {
        name.rpartition(".")[0]
        for name in tensors
        if name not in expected and name.startswith(f"{top}.")
    }
    if f"{layer}.weight" in tensors or len(strays) != 1:
        return tensors
    (found,) = strays
    if (place := found.rpartition(".")[2]).isdecimal() and int(place) > 1:
        raise MisfitError(f"{found} comes after {place} layers, and weights do not say which")
    log.info("Taking %s for the classifier %s, with only dropout before it", found, layer)
    moved = {f"{found}.{kind}": f"{layer}.{kind}" for kind in ("weight", "bias")}
    return {moved.get(name, name): value for name, value in tensors.items()}


def _options_for(
    tensors: Mapping[str, Tensor], network: Any, classifier: str, size_option: str
) -> dict[str, int]:
    expected, options = network.state_dict(), {}

    def differs(name: str) -> bool:
        return name in tensors and name in expected and tensors[name].shape != expected[name].shape

    if differs(classifier):
        options["num_classes"] = len(tensors[classifier])
    for name in filter(differs, _POSITIONS):
        # The integer square root drops the class token, and any registers.
        patch = getattr(network, "patch_size", None) or network.patch_embed.patch_size[0]
        options[size_option] = patch * math.isqrt(tensors[name].shape[1:-1].numel())
    return options
