"""timm models, by name, from the hub or from a folder."""

import copy
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import timm
from torch import nn

from dfbnet.models.sources.fitting import build_with, takes_grey
from dfbnet.models.sources.pretrained import ModelRequest, Pretrained
from dfbnet.models.sources.recipes import RecipeFlags
from dfbnet.models.sources.weights import read_weights


def load_timm(request: ModelRequest) -> Pretrained:
    name, flags = request.name, request.recipe
    build = partial(timm.create_model, name)
    config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    if config and config.fixed_input_size and (flags.size or flags.width):
        build = partial(build, img_size=flags.cut(config.input_size[1:]))
    if request.weights is None:
        network = build(pretrained=True)
        labels = network.pretrained_cfg.get("label_names")  # type: ignore[union-attr, operator]
    else:
        weights = read_weights(request.weights, request.prefer_ema)
        network, labels = build_with(build, weights, size_option="img_size"), None
    return describe_timm(name, network.eval(), flags, tuple(labels or ()))


def describe_timm(
    name: str, network: Any, flags: RecipeFlags, labels: tuple[str, ...] = ()
) -> Pretrained:
    config = dict(network.pretrained_cfg)
    if config.get("crop_mode") == "border":
        flags.require_a_cut(name, "it pads them to a square")
    built_for = getattr(getattr(network, "patch_embed", None), "img_size", None)
    if config.get("fixed_input_size") and isinstance(built_for, tuple):
        config["input_size"] = (3, *built_for)
    published = timm_recipe(config) | {"channels": "grey" if takes_grey(network) else "rgb"}
    at_size = partial(_at_size, network) if hasattr(network, "set_input_size") else None
    return Pretrained(name, network, flags.over(**published), labels, at_size)


def timm_recipe(config: Mapping[str, Any]) -> dict[str, Any]:
    _, height, width = config["input_size"]
    scaled = [max(side, math.floor(side / config["crop_pct"])) for side in (height, width)]
    return {
        "size": height,
        "width": width,
        "resize": scaled[0],
        "resize_width": None if height == width else scaled[1],
        "squash": config.get("crop_mode") == "squash",
        "interpolation": config["interpolation"],
        # A grey model may have just one of each.
        "mean": (tuple(config["mean"]) * 3)[:3],
        "std": (tuple(config["std"]) * 3)[:3],
    }


def _at_size(network: Any, size: tuple[int, int]) -> nn.Module:
    resized = copy.deepcopy(network)
    resized.set_input_size(img_size=size)
    return resized  # type: ignore[no-any-return]
