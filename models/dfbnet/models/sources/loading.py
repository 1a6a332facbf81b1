"""From what the user typed to the loader that takes it."""

import difflib
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import timm
from huggingface_hub import hf_hub_download

from dfbnet.engines.bundle.bundle import MANIFEST
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.models.sources import torchvision_models
from dfbnet.models.sources.bundles import load_bundle
from dfbnet.models.sources.onnx_files import load_onnx
from dfbnet.models.sources.pretrained import ModelRequest, Pretrained
from dfbnet.models.sources.recipes import as_flags
from dfbnet.models.sources.timm_models import load_timm, timm_recipe
from dfbnet.models.sources.torch_files import load_torch_file
from dfbnet.models.sources.transformers_models import load_transformers
from dfbnet.models.sources.weights import MisfitError

log = logging.getLogger(__name__)

Loader = Callable[[ModelRequest], Pretrained]

_FILE_SUFFIXES = (".onnx", ".pt2", ".pt", ".pth", ".ts", ".torchscript", ".safetensors")


def load_model(request: ModelRequest) -> Pretrained:
    try:
        return _load(request)
    except DfbnetError:
        raise
    except Exception as error:  # The hub, the network and each library have their own.
        raise DfbnetError(f"{request.name} cannot be loaded: {first_line(error)}") from error


def _load(request: ModelRequest) -> Pretrained:
    path = Path(request.name)
    if path.is_file():
        _refuse_prompts(request)
        loader = load_onnx if path.suffix.lower() == ".onnx" else load_torch_file
        return _with_its_own_weights(loader, request)
    if (path / "config.json").is_file():
        return _by_config(path / "config.json", request, f"local-dir:{path}")
    if (path / MANIFEST).is_file():
        _refuse_prompts(request)
        return _with_its_own_weights(load_bundle, request)
    name = request.name.removeprefix("hf-hub:").replace("torchvision:", "torchvision/")
    owner, _, short = name.rpartition("/")
    if path.suffix.lower() in _FILE_SUFFIXES or name.startswith((".", "/")) or "/" in owner:
        raise DfbnetError(f"there is no model file, nor a folder with a config.json, at {path}")
    if owner in ("", "timm", "torchvision"):
        _refuse_prompts(request)
        return _by_name(owner, replace(request, name=short))
    config = Path(hf_hub_download(name, "config.json"))
    return _by_config(config, replace(request, name=name), f"hf-hub:{name}")


def _refuse_prompts(request: ModelRequest) -> None:
    if request.prompts:
        raise DfbnetError(
            f"--prompts is for CLIP and SigLIP, by their transformers name or folder, and "
            f"{request.name} is neither"
        )


def _with_its_own_weights(loader: Loader, request: ModelRequest) -> Pretrained:
    if request.weights:
        raise DfbnetError(
            f"{request.name} has its own weights, and --weights is for timm and torchvision "
            "models; save your model whole, and name that"
        )
    return loader(request)


def _by_config(config: Path, request: ModelRequest, for_timm: str) -> Pretrained:
    fields = json.loads(config.read_bytes())
    if "architecture" in fields:
        _refuse_prompts(request)
        model = load_timm(replace(request, name=for_timm))
        return replace(model, name=Path(request.name).resolve().name)
    if "model_type" in fields:
        return _with_its_own_weights(load_transformers, request)
    raise DfbnetError(
        f"the config.json of {request.name} is neither timm's nor transformers'; "
        "export the model to ONNX, and name that file"
    )


def _by_name(owner: str, request: ModelRequest) -> Pretrained:
    """A bare name may be in both libraries, with other names for its weights."""
    name, theirs = request.name, torchvision_models.names()
    loaders: dict[str, Loader] = {}
    if owner in ("", "timm") and timm.is_model(name):
        loaders["timm"] = load_timm
    if owner in ("", "torchvision") and name.partition(".")[0] in theirs:
        loaders["torchvision"] = torchvision_models.load_torchvision
    if not loaders:
        near = difflib.get_close_matches(name, sorted({*timm.list_models(), *theirs}))
        hint = f"; the nearest are {', '.join(near)}" if near else ""
        raise DfbnetError(f"neither timm nor torchvision has a model {name!r}{hint}")
    misfits = []
    for library, loader in loaders.items():
        try:
            model = loader(request)
        except MisfitError as error:
            misfits.append(error)
            continue
        if len(loaders) > 1 and "." not in name and not misfits:
            _compare_with_torchvision(request)
        elif misfits:
            log.info("Taking %s's %s, since the weights fit only that", library, name)
        return model
    raise DfbnetError(
        f"the weights in {request.weights} do not fit {name}: {misfits[0]}. If the network is "
        "your own design, export it to ONNX, or pass the module to dfbnet.export.optimize"
    )


def _compare_with_torchvision(request: ModelRequest) -> None:
    name = request.name
    taken = request.recipe.over(**timm_recipe(vars(timm.get_pretrained_cfg(name))))
    other = request.recipe.over(**torchvision_models.recipe(name))
    if taken != other:
        log.warning(
            "Taking timm's %s. torchvision's prepares images otherwise (%s); for that one, "
            "name torchvision/%s",
            *(name, " ".join(_differing_flags(as_flags(other), as_flags(taken))), name),
        )


def _differing_flags(flags: str, others: str) -> list[str]:
    known = {flag.strip() for flag in others.split("--")}
    return [f"--{flag.strip()}" for flag in flags.split("--") if flag.strip() not in known]
