"""A model's name, to its network and its own way of preparing images."""

import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torchvision.models
from pydantic import ValidationError
from torch import nn

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.engines.validation import first_problem
from dfbnet.models.sources.weights import build_with, read_weights

_TORCHVISION = "torchvision/"


@dataclass(frozen=True)
class Pretrained:
    name: str
    network: nn.Module
    preprocessing: Preprocessing
    # Those that its publisher gave, if any.
    labels: tuple[str, ...] = ()

    def with_preprocessing(self, **changes: Any) -> "Pretrained":
        fields = dict(self.preprocessing)
        if (size := changes.get("size")) and fields["resize"]:
            fields["resize"] = round(fields["resize"] * size / fields["size"])
        fields |= {name: value for name, value in changes.items() if value is not None}
        try:
            return Pretrained(self.name, self.network, Preprocessing(**fields), self.labels)
        except ValidationError as error:
            raise DfbnetError(f"the preprocessing is not valid: {first_problem(error)}") from error


def load_pretrained(name: str, weights_file: Path | None = None) -> Pretrained:
    """With the user's weights if there are any, and otherwise with the published ones."""
    libraries = _libraries_with(name)
    weights = read_weights(weights_file) if weights_file else None
    misfits = []
    for library in libraries:
        try:
            if weights is None:
                return library(lambda build: build(pretrained=True), published=True)
            return library(lambda build: build_with(build, weights), published=False)
        except DfbnetError as error:
            if weights is None:
                raise
            misfits.append(str(error))
        except Exception as error:  # The hub, the network and both libraries have their own.
            raise DfbnetError(f"{name} cannot be loaded: {first_line(error)}") from error
    raise DfbnetError(f"the weights in {weights_file} do not fit {name}: {misfits[0]}")


Construct = Callable[[Callable[..., nn.Module]], nn.Module]


def _libraries_with(name: str) -> list[Callable[..., Pretrained]]:
    """A bare name may be in both, with other names for its weights."""
    if Path(name, "config.json").is_file():
        return [partial(_from_timm, f"local-dir:{name}", Path(name).resolve().name)]
    owner, _, short = (
        name.removeprefix("hf-hub:").replace("torchvision:", _TORCHVISION).rpartition("/")
    )
    in_torchvision = torchvision.models.list_models(torchvision.models)
    found: list[Callable[..., Pretrained]] = []
    if owner in ("", "timm") and timm.is_model(short):
        found.append(partial(_from_timm, short, short))
    if owner in ("", "torchvision") and short.partition(".")[0] in in_torchvision:
        found.append(partial(_from_torchvision, short))
    if owner not in ("", "timm", "torchvision"):
        found.append(partial(_from_timm, f"hf-hub:{owner}/{short}", short))
    if not found:
        near = difflib.get_close_matches(short, sorted({*timm.list_models(), *in_torchvision}))
        hint = f"; the nearest are {', '.join(near)}" if near else ""
        raise DfbnetError(f"neither timm nor torchvision has a model {name!r}{hint}")
    return found


def _from_timm(source: str, name: str, construct: Construct, published: bool) -> Pretrained:
    network = construct(partial(timm.create_model, source))
    recipe: Any = network.pretrained_cfg
    channels, size, width = recipe["input_size"]
    crop_mode = recipe.get("crop_mode", "center")
    if channels != 3 or size != width or crop_mode == "border":
        raise DfbnetError(f"{name} does not take a square RGB crop, which is all that dfbnet cuts")
    preprocessing = Preprocessing(
        size=size,
        resize=max(size, math.floor(size / recipe["crop_pct"])),
        squash=crop_mode == "squash",
        interpolation=recipe["interpolation"],
        mean=recipe["mean"],
        std=recipe["std"],
    )
    labels = recipe.get("label_names") if published else None
    return Pretrained(name, network.eval(), preprocessing, tuple(labels or ()))


def _from_torchvision(name: str, construct: Construct, published: bool) -> Pretrained:
    architecture, _, tag = name.partition(".")
    if architecture in ("inception_v3", "googlenet") and not published:
        raise DfbnetError(
            f"torchvision's {architecture} rescales its input or not, by how it was first made, "
            "and its weights do not say which"
        )
    versions = torchvision.models.get_model_weights(architecture)
    if (tag := tag.upper() or "DEFAULT") not in versions.__members__:
        raise DfbnetError(f"{architecture} has the versions {', '.join(versions.__members__)}")

    def build(pretrained: bool = False, **options: Any) -> nn.Module:
        weights = versions[tag] if pretrained else None
        network: nn.Module = torchvision.models.get_model(architecture, weights=weights, **options)
        return network

    recipe = versions[tag].transforms()
    preprocessing = Preprocessing(
        size=recipe.crop_size[0],
        resize=max(recipe.crop_size[0], recipe.resize_size[0]),
        interpolation=recipe.interpolation.value,
        mean=recipe.mean,
        std=recipe.std,
    )
    return Pretrained(name, construct(build).eval(), preprocessing)
