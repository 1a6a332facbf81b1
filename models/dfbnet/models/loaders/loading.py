"""Picks the loader for the model that the user named."""

import difflib
import json
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import timm

from dfbnet.engines.bundle.bundle import MANIFEST
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.models.loaders import torchvision_models
from dfbnet.models.loaders.adapters import ADAPTER_CONFIG, load_adapter
from dfbnet.models.loaders.bundles import load_bundle
from dfbnet.models.loaders.onnx_files import load_onnx
from dfbnet.models.loaders.open_clip_models import OPEN_CLIP_CONFIG, OWNER, load_open_clip
from dfbnet.models.loaders.places import find_file, hub_failure, no_such_path
from dfbnet.models.loaders.preprocessing_options import differing_options
from dfbnet.models.loaders.pretrained import ModelRequest, Pretrained
from dfbnet.models.loaders.questions import Question
from dfbnet.models.loaders.tag_lists import WD14_TAGS, with_tags_beside
from dfbnet.models.loaders.timm_models import load_timm
from dfbnet.models.loaders.torch_files import load_torch_file
from dfbnet.models.loaders.transformers_models import load_transformers
from dfbnet.models.loaders.weights import MisfitError

log = logging.getLogger(__name__)

Loader = Callable[[ModelRequest], Pretrained]

_FILE_SUFFIXES = (".onnx", ".pt2", ".pt", ".pth", ".ts", ".torchscript", ".safetensors")
_WEIGHTS = ("*.safetensors", "*pytorch_model*.bin", "*.pth")


def load_model(request: ModelRequest, loader: Loader | None = None) -> Pretrained:
    """With no `loader`, the name chooses one."""
    try:
        return (loader or _load)(request)
    except DfbnetError:
        raise
    except Exception as error:  # The hub, the network and each library have their own.
        reason = hub_failure(error) or first_line(error)
        raise DfbnetError(f"{request.name} cannot be loaded: {reason}") from error


def _load(request: ModelRequest) -> Pretrained:
    if request.transform_input is not None and not torchvision_models.is_own_inception(request):
        raise DfbnetError(
            "--transform-input is for torchvision's inception_v3 and googlenet, with --weights"
        )
    request = replace(request, name=request.name.removeprefix("local-dir:"))
    path = _graph_in(Path(request.name)) or Path(request.name)
    if path.is_file():
        _refuse_prompts(request)
        loader = load_onnx if path.suffix.lower() == ".onnx" else load_torch_file
        model = _with_its_own_weights(loader, replace(request, name=str(path)))
        return with_tags_beside(model, path)
    if isinstance(request.output, str):
        raise DfbnetError(f"--output-name is for a model's file, and {request.name} is not one")
    if any((path / name).is_file() for name in (ADAPTER_CONFIG, "config.json", OPEN_CLIP_CONFIG)):
        return _by_config(request, f"local-dir:{path}")
    if (path / MANIFEST).is_file():
        _refuse_prompts(request)
        return _with_its_own_weights(load_bundle, request)
    name = request.name.removeprefix("hf-hub:").replace("torchvision:", "torchvision/")
    owner, _, short = name.rpartition("/")
    is_a_path = path.suffix.lower() in _FILE_SUFFIXES or name.startswith((".", "/")) or not short
    if owner == OWNER and not is_a_path:
        return load_open_clip(replace(request, name=name))
    # timm publishes open_clip's models on the hub too.
    is_zero_shot = owner == "timm" and bool(request.prompts or re.search("CLIP|SigLIP", short))
    if owner in ("", "timm", "torchvision") and not (is_a_path or is_zero_shot):
        _refuse_prompts(request)
        return _by_name(owner, replace(request, name=short))
    if is_a_path or path.is_dir():
        raise DfbnetError(_no_model_at(request.name))
    return _by_config(replace(request, name=name), f"hf-hub:{name}")


def _graph_in(folder: Path) -> Path | None:
    """The ONNX file of a folder that has no other weights, as Optimum writes it."""
    if (folder / MANIFEST).exists() or any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        return None
    if timm.is_model(str(folder)) and not (folder / "config.json").exists():
        # A folder of results is often named for its network.
        return None
    graphs = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    graphs = [item for item in graphs if item.stem == "model"] or graphs
    if len(graphs) > 1:
        raise DfbnetError(f"{folder} has several models; name one: {', '.join(map(str, graphs))}")
    return next(iter(graphs), None)


def _no_model_at(name: str) -> str:
    if not Path(name).is_dir():
        return no_such_path(name)
    inside = sorted(Path(name).glob("*/*config.json"))
    hint = f"; name a folder inside it, such as {inside[-1].parent}" if inside else ""
    return f"the folder {name} has no config.json and no ONNX file{hint}"


def _refuse_prompts(request: ModelRequest) -> None:
    if request.prompts:
        raise DfbnetError(
            "--prompts is for CLIP and SigLIP, by a hub name, a folder or a name such as "
            f"{OWNER}/ViT-B-32.laion2b_s34b_b79k, and {request.name} is neither"
        )


def _with_its_own_weights(loader: Loader, request: ModelRequest) -> Pretrained:
    if request.weights:
        raise DfbnetError(
            f"{request.name} has its own weights, and --weights is for timm and torchvision "
            "models; save your model whole, and name that"
        )
    return loader(request)


def _by_config(request: ModelRequest, for_timm: str) -> Pretrained:
    is_open_clip = partial(find_file, request.name, OPEN_CLIP_CONFIG, is_optional=True)
    takes_prompts = bool(request.prompts and is_open_clip())
    config = find_file(request.name, "config.json", is_optional=takes_prompts)
    fields = json.loads(config.read_bytes()) if config else {}
    if takes_prompts and "model_type" not in fields:
        return load_open_clip(request)
    # On the hub, a full checkpoint has a config, and looking for an adapter would cost a request.
    if (Path(request.name).is_dir() or not config) and find_file(request.name, ADAPTER_CONFIG):
        _refuse_prompts(request)
        return _with_its_own_weights(load_adapter, request)
    # A TimmWrapper has both fields. Only timm can load other weights into one.
    if "architecture" in fields and ("model_type" not in fields or request.weights):
        _refuse_prompts(request)
        model = load_timm(replace(request, name=for_timm))
        tag_file = find_file(request.name, WD14_TAGS, is_optional=True)
        return replace(model, name=Path(request.name).resolve().name, tag_file=tag_file)
    if "model_type" in fields:
        return _with_its_own_weights(load_transformers, request)
    if is_open_clip():
        return load_open_clip(request)
    found = "a config.json that is neither timm's nor transformers'" if config else "no config.json"
    raise DfbnetError(f"{request.name} has {found}; export the model to ONNX, and name that file")


def _by_name(owner: str, request: ModelRequest) -> Pretrained:
    """A bare name may be in both libraries, with other names for its weights."""
    name, theirs = request.name, torchvision_models.names()
    loaders: dict[str, Loader] = {}
    # Only torchvision has that option.
    owner = owner or ("" if request.transform_input is None else "torchvision")
    if owner in ("", "timm") and timm.is_model(name):
        loaders["timm"] = load_timm
    if owner in ("", "torchvision") and name.partition(".")[0] in theirs:
        loaders["torchvision"] = torchvision_models.load_torchvision
    if not loaders:
        near = difflib.get_close_matches(name, sorted({*timm.list_models(), *theirs}))
        hint = f"; the nearest are {', '.join(near)}" if near else ""
        folder = "" if owner else f"{_no_model_at(name)}; and "
        raise DfbnetError(f"{folder}neither timm nor torchvision has a model {name!r}{hint}")
    if request.weights is None:
        library, loader = next(iter(loaders.items()))
        if len(loaders) > 1 and "." not in name:
            log.info("Taking %s's %s; torchvision/%s has other weights", library, name, name)
        return loader(request)
    fitting, misfits = {}, []
    for library, loader in loaders.items():
        try:
            fitting[library] = loader(request)
        except MisfitError as error:
            misfits.append(error)
        # The part after a dot names published weights, which only one library has.
        if fitting and "." in name:
            break
    if not fitting:
        raise DfbnetError(
            f"the weights in {request.weights} do not fit {name}: {misfits[0]}. If the network is "
            "your own design, export it to ONNX, or pass the module to dfbnet.export.optimize"
        )
    (library, model), *others = fitting.items()
    if misfits:
        log.info("Taking %s's %s, since the weights fit only that", library, name)
    return _asking_which_library(model, others[0][1]) if others else model


def _asking_which_library(timms: Pretrained, torchvisions: Pretrained) -> Pretrained:
    one, other, name = timms.preprocessing, torchvisions.preprocessing, timms.name
    # timm's Inception takes torchvision's weights too, whether or not their input was transformed.
    timms = replace(timms, questions=(*timms.questions, *torchvisions.questions))
    if not differing_options(one, other) + differing_options(other, one):
        return timms
    question = Question(
        f"Preprocessing: the weights fit both timm/{name} ({differing_options(one, other)}) and "
        f"torchvision/{name} ({differing_options(other, one)}). Name one of those, or pass "
        "--preprocessing NAME, or --expect with your own pipeline's answers",
        {"preprocessing": "imagenet"},
        is_about_preprocessing=True,
    )
    return replace(timms, questions=(*timms.questions, question))
