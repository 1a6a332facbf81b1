"""timm models, by name, from the hub or from a folder."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import timm
from timm.data.imagenet_info import infer_imagenet_subset
from torch import nn

from dfbnet.engines.bundle.geometry_steps import Pad, as_colour
from dfbnet.models.loaders.fitting import build_with, takes_grey
from dfbnet.models.loaders.labels import IMAGENET_CLASSES, imagenet_labels
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest, Pretrained
from dfbnet.models.loaders.weights import read_weights


def load_timm(request: ModelRequest) -> Pretrained:
    name, options = request.name, request.preprocessing
    build = partial(timm.create_model, name)
    config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    if config and config.fixed_input_size and (options.size or options.width):
        build = partial(build, img_size=options.cut(config.input_size[1:]))
    if request.weights:
        weights = read_weights(request.weights, request.prefer_ema)
        network = build_with(build, weights, size_option="img_size")
        return replace(describe_timm(name, network.eval(), options), is_fine_tuned=True)
    published: Any = build(pretrained=True)
    labels = tuple(published.pretrained_cfg.get("label_names") or ())
    model = describe_timm(name, published.eval(), options, labels)
    # timm's own classifiers have one label. A config from elsewhere has no field for that.
    if not (config and (labels or infer_imagenet_subset(published))):
        return model
    if not labels and published.num_classes == IMAGENET_CLASSES:
        labels = imagenet_labels()[0]
    return replace(model, labels=labels, activations=("softmax",))


def describe_timm(
    name: str, network: Any, options: PreprocessingOptions, labels: tuple[str, ...] = ()
) -> Pretrained:
    config = dict(network.pretrained_cfg)
    built_for = getattr(getattr(network, "patch_embed", None), "img_size", None)
    if config.get("fixed_input_size") and isinstance(built_for, tuple):
        config["input_size"] = (3, *built_for)
    published = timm_preprocessing(config) | {"channels": "grey" if takes_grey(network) else "rgb"}
    at_size = partial(_at_size, network) if hasattr(network, "set_input_size") else None
    return Pretrained(name, network, options.over(**published), labels, at_size)


def timm_preprocessing(config: Mapping[str, Any]) -> dict[str, Any]:
    _, height, width = config["input_size"]
    scaled = [max(side, math.floor(side / config["crop_pct"])) for side in (height, width)]
    # A grey model may have just one of each.
    mean, std = ((tuple(config[name]) * 3)[:3] for name in ("mean", "std"))
    letterbox = Pad(kind="letterbox", colour=as_colour(mean))
    return {
        "steps": (letterbox,) if config.get("crop_mode") == "border" else (),
        "size": height,
        "width": width,
        "resize": scaled[0],
        "resize_width": None if height == width else scaled[1],
        "squash": config.get("crop_mode") == "squash",
        "interpolation": config["interpolation"],
        "mean": mean,
        "std": std,
    }


def _at_size(network: Any, size: tuple[int, int]) -> nn.Module:
    resized = copy.deepcopy(network)
    resized.set_input_size(img_size=size)
    return resized  # type: ignore[no-any-return]
