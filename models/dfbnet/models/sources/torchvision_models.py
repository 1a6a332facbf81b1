"""torchvision models, by name and, after a dot, the version of their weights."""

import logging
from functools import partial
from typing import Any

import torchvision.models

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.sources.fitting import build_with, takes_grey
from dfbnet.models.sources.pretrained import ModelRequest, Pretrained
from dfbnet.models.sources.weights import read_weights

log = logging.getLogger(__name__)

# As they are when made from their published weights, less the heads that only training uses.
_INCEPTION = {"transform_input": True, "aux_logits": False, "init_weights": False}


def names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))


def load_torchvision(request: ModelRequest) -> Pretrained:
    architecture, published = request.name.partition(".")[0], recipe(request.name)
    build = partial(torchvision.models.get_model, architecture)
    if request.weights is None:
        network = build(weights=_version(request.name))
    else:
        is_inception = architecture in ("inception_v3", "googlenet")
        weights = read_weights(request.weights, request.prefer_ema)
        network = build_with(partial(build, **_INCEPTION if is_inception else {}), weights)
        if is_inception:
            log.warning(
                "Taking %s with transform_input on, as it is when fine-tuned from the published "
                "weights. If yours had it off, export the model to ONNX",
                architecture,
            )
    if (size := getattr(network, "image_size", published["size"])) != published["size"]:
        published |= {"size": size, "resize": round(size * published["resize"] / published["size"])}
    published["channels"] = "grey" if takes_grey(network) else "rgb"
    return Pretrained(request.name, network.eval(), request.recipe.over(**published))


def recipe(name: str) -> dict[str, Any]:
    transforms = _version(name).transforms()
    return {
        "size": transforms.crop_size[0],
        "resize": max(transforms.crop_size[0], transforms.resize_size[0]),
        "interpolation": transforms.interpolation.value,
        "mean": transforms.mean,
        "std": transforms.std,
    }


def _version(name: str) -> Any:
    architecture, _, tag = name.partition(".")
    versions = torchvision.models.get_model_weights(architecture)
    if (tag := tag.upper() or "DEFAULT") not in versions.__members__:
        raise DfbnetError(f"{architecture} has the versions {', '.join(versions.__members__)}")
    return versions[tag]
