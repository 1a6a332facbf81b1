"""torchvision models, by name and, after a dot, the version of their weights."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torchvision.models

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.fitting import build_with, takes_grey
from dfbnet.models.loaders.labels import imagenet_labels
from dfbnet.models.loaders.pretrained import ModelRequest, Pretrained
from dfbnet.models.loaders.questions import Question
from dfbnet.models.loaders.weights import read_weights

# Without the heads that only training uses.
_INCEPTION = {"aux_logits": False, "init_weights": False}
_TRANSFORM_INPUT = Question(
    "`transform_input`: torchvision turns it on only if training starts from the published "
    "weights. Pass --transform-input or --no-transform-input",
    {"transform_input": True},
)


def names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))


def is_own_inception(request: ModelRequest) -> bool:
    architecture = re.sub("^torchvision[/:]", "", request.name).partition(".")[0]
    return bool(request.weights) and architecture in ("inception_v3", "googlenet")


def load_torchvision(request: ModelRequest) -> Pretrained:
    architecture, published = request.name.partition(".")[0], _preprocessing(request.name)
    build = partial(torchvision.models.get_model, architecture)
    is_inception = is_own_inception(request)
    if request.weights is None:
        network = build(weights=_version(request.name))
    else:
        options = _INCEPTION | {"transform_input": request.transform_input is not False}
        weights = read_weights(request.weights, request.prefer_ema)
        network = build_with(partial(build, **options if is_inception else {}), weights)
    if (size := getattr(network, "image_size", published["size"])) != published["size"]:
        published |= {"size": size, "resize": round(size * published["resize"] / published["size"])}
    published["channels"] = "grey" if takes_grey(network) else "rgb"
    model = Pretrained(request.name, network.eval(), request.preprocessing.over(**published))
    if request.weights is None:
        return replace(model, labels=imagenet_labels()[0], activations=("softmax",))
    must_ask = is_inception and request.transform_input is None
    return replace(model, is_fine_tuned=True, questions=(_TRANSFORM_INPUT,) * must_ask)


def _preprocessing(name: str) -> dict[str, Any]:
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
