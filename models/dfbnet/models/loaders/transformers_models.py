"""transformers image classifiers and zero-shot models, from the hub or from a folder."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.pretrained import ModelRequest, OneOutput, Pretrained
from dfbnet.models.loaders.processors import import_transformers, load_processor
from dfbnet.models.loaders.transformers_configs import activations_of, labels_of
from dfbnet.models.loaders.transformers_zero_shot import NAFLEX_TYPE, ZERO_SHOT_TYPES, with_prompts
from dfbnet.models.loaders.zero_shot import not_for_naflex


def load_transformers(request: ModelRequest) -> Pretrained:
    transformers, name = import_transformers(request.name), request.name
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type == NAFLEX_TYPE:
        raise not_for_naflex(name, "google/siglip2-base-patch16-224")
    can_take_prompts = config.model_type in ZERO_SHOT_TYPES
    if request.prompts and not can_take_prompts:
        raise DfbnetError(f"--prompts is for CLIP and SigLIP, and {name} is a {config.model_type}")
    kind = (
        transformers.AutoModel if request.prompts else transformers.AutoModelForImageClassification
    )
    network, loading = kind.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    if missing := loading["missing_keys"]:
        advice = "Name a model that was fine-tuned for classification"
        if can_take_prompts:
            advice = "Leave out --prompts" if request.prompts else "Give it classes with --prompts"
        raise DfbnetError(
            f"{name} has no trained {'text tower' if request.prompts else 'classifier'}: "
            f"{min(missing)} is missing, and would be random. {advice}"
        )
    return with_processor(request, network, name)


def with_processor(request: ModelRequest, network: Any, place: str) -> Pretrained:
    """`place` is the folder or the name on the hub that has its image processor."""
    processor = load_processor(place, is_grey=getattr(network.config, "num_channels", 3) == 1)
    preprocessing = request.preprocessing.over(**processor.fields)
    name = Path(request.name).resolve().name
    if request.prompts:
        tokenizer = import_transformers(place).AutoTokenizer.from_pretrained(
            place, trust_remote_code=False
        )
        model = with_prompts(name, network.eval(), tokenizer, request.prompts, preprocessing)
    else:
        model = describe_transformers(name, network, preprocessing)
    return replace(model, processor=processor)


def describe_transformers(name: str, network: Any, preprocessing: Preprocessing) -> Pretrained:
    config = network.config
    stated = {"id2label": config.id2label, "problem_type": config.problem_type}
    labels, no_labels_reason = labels_of(stated, name)
    any_size = {}
    if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        any_size["interpolate_pos_encoding"] = True
    is_own_size = preprocessing.cut == (getattr(config, "image_size", None),) * 2
    return Pretrained(
        name,
        OneOutput(network.eval(), "logits", **{} if is_own_size else any_size),
        preprocessing,
        labels,
        at_size=lambda _: OneOutput(network, "logits", **any_size),
        activations=activations_of(stated),
        no_labels_reason=no_labels_reason,
    )
