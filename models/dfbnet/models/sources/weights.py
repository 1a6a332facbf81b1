"""A user's weights, as training scripts save them."""

import argparse
import logging
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from dfbnet.engines.errors import DfbnetError, first_line

log = logging.getLogger(__name__)

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
# torchvision's published files have `norm.1` for `norm1`.
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise DfbnetError(f"there is no weights file at {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        # The training scripts of timm and torchvision both save their arguments.
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DfbnetError(
            f"{path} is not a plain state dict, and other objects could run code as they load; "
            "save the weights with torch.save(model.state_dict(), path)"
        ) from error
    except Exception as error:  # A damaged archive fails in many ways.
        raise DfbnetError(f"{path} is damaged, or holds no weights: {first_line(error)}") from error

    saved = saved if isinstance(saved, Mapping) else {}
    if wrapper := next((key for key in _WRAPPERS if isinstance(saved.get(key), Mapping)), None):
        log.info("Using the weights under %r in %s", wrapper, path)
        saved = saved[wrapper]
    weights = {str(name): value for name, value in saved.items() if isinstance(value, Tensor)}
    if not weights:
        raise DfbnetError(f"{path} has no state dict, at the top or under {', '.join(_WRAPPERS)}")
    return weights


def build_with(build: Callable[..., nn.Module], weights: dict[str, Tensor]) -> nn.Module:
    """The network, with as many classes as the weights have. Every weight must find its place."""
    network = build()
    expected = network.state_dict()
    weights = {_OLD_DENSENET.sub(r"\1\2", name): value for name, value in weights.items()}
    weights = _without_prefixes(weights, expected)
    layers = [n for n, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    last = f"{layers[-1]}.weight"
    if last in weights and weights[last].shape[:1] != expected[last].shape[:1]:
        network = build(num_classes=len(weights[last]))
        expected = network.state_dict()

    wanted = [name for name in expected if not name.endswith("num_batches_tracked")]
    problems = {
        "missing": [name for name in wanted if name not in weights],
        "left over": [name for name in weights if name not in expected],
        "of another shape": [
            name
            for name in wanted
            if weights.get(name, expected[name]).shape != expected[name].shape
        ],
    }
    if any(problems.values()):
        raise DfbnetError(
            "; ".join(f"{len(v)} {kind}, such as {v[0]}" for kind, v in problems.items() if v)
        )
    network.load_state_dict({**expected, **weights})
    return network


def _without_prefixes(
    weights: dict[str, Tensor], expected: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """DDP, `torch.compile` and Lightning each put a word of their own before every name."""
    first = next(iter(expected))
    prefixes = {name.removesuffix(first) for name in weights if name.endswith(f".{first}")}
    if first in weights or not prefixes:
        return weights
    prefix = min(prefixes, key=len)
    return {name.removeprefix(prefix): value for name, value in weights.items()}
