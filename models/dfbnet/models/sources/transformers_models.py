"""transformers image classifiers and zero-shot models, from the hub or from a folder."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.models.networks.network import Normalise
from dfbnet.models.sources.pretrained import Activation, FirstOutput, ModelRequest, Pretrained
from dfbnet.models.sources.recipes import RecipeFlags
from dfbnet.models.sources.zero_shot import ZERO_SHOT_TYPES, describe_zero_shot

# In grey levels, on average. PyTorch's resize rounds otherwise than Pillow's; a shift is far more.
_SAME_PIXELS = 0.5
# ConvNeXt's processor, which ResNet and others share, squashes from this size up.
_SQUASHES_FROM = 384
_ACTIVATIONS: dict[str, tuple[Activation, ...]] = {
    "single_label_classification": ("softmax",),
    "multi_label_classification": ("sigmoid",),
}


def load_transformers(request: ModelRequest) -> Pretrained:
    try:
        import transformers
    except ModuleNotFoundError:
        raise DfbnetError(
            f"{request.name} is a transformers model, and that package is an extra; "
            "`pip install transformers sentencepiece`"
        ) from None
    name = request.name
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    can_take_prompts = config.model_type in ZERO_SHOT_TYPES
    if request.prompts and not can_take_prompts:
        raise DfbnetError(f"--prompts is for CLIP and SigLIP, and {name} is a {config.model_type}")
    kind = (
        transformers.AutoModel if request.prompts else transformers.AutoModelForImageClassification
    )
    network, loading = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if missing := loading["missing_keys"]:
        advice = "Name a model that was fine-tuned for classification"
        if can_take_prompts:
            advice = "Leave out --prompts" if request.prompts else "Give it classes with --prompts"
        raise DfbnetError(
            f"{name} has no trained {'text tower' if request.prompts else 'classifier'}: "
            f"{min(missing)} is missing, and would be random. {advice}"
        )
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    recipe = _recipe(name, processor, request.recipe, getattr(network.config, "num_channels", 3))
    short_name = Path(name).resolve().name
    if not request.prompts:
        return describe_transformers(short_name, network, recipe)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return describe_zero_shot(short_name, network.eval(), tokenizer, request.prompts, recipe)


def describe_transformers(name: str, network: Any, recipe: Preprocessing) -> Pretrained:
    config = network.config
    if config.problem_type == "regression":
        raise DfbnetError(f"{name} is a regression model, and dfbnet serves classifiers")
    labels = tuple(config.id2label[index] for index in range(config.num_labels))
    any_size = {}
    if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        any_size["interpolate_pos_encoding"] = True
    is_own_size = recipe.cut == (getattr(config, "image_size", None),) * 2
    return Pretrained(
        name,
        FirstOutput(network.eval(), **{} if is_own_size else any_size),
        recipe,
        labels,
        at_size=lambda _: FirstOutput(network, **any_size),
        activations=_ACTIVATIONS.get(config.problem_type, ()),
    )


def _recipe(name: str, processor: Any, flags: RecipeFlags, channels: int) -> Preprocessing:
    """Processors differ in more than their settings, so the reading of those is put to a test."""
    published = _geometry(processor) | _levels(processor)
    published["channels"] = "grey" if channels == 1 else "rgb"
    if getattr(processor, "do_flip_channel_order", False):
        published["channels"] = "bgr"
    for rounding in ("down", "nearest"):
        if _reproduces(processor, RecipeFlags().over(**published, crop_rounding=rounding)):
            return flags.over(**published, crop_rounding=rounding)
    flags.require_a_cut(name, f"its {type(processor).__name__} does more than scale and crop")
    return flags.over(**published)


def _geometry(processor: Any) -> dict[str, Any]:
    size = dict(processor.size)
    shorter, share = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    height, width = (shorter, shorter) if shorter else (size["height"], size["width"])
    fields = {"size": height, "width": width, "resize": height, "squash": not shorter}
    if getattr(processor, "do_center_crop", False):
        crop = dict(processor.crop_size)
        fields |= {"size": crop["height"], "width": crop["width"]}
        fields["resize_width"] = None if crop["height"] == crop["width"] else width
        fields["resize"] = max(int(height / (share or 1)), crop["height"])
    elif shorter and share:
        fields |= {"resize": int(height / share)} if height < _SQUASHES_FROM else {"squash": True}
    return fields | {"interpolation": Image.Resampling(processor.resample).name.lower()}


def _levels(processor: Any) -> dict[str, Any]:
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else (0, 1)
    return {
        "mean": np.broadcast_to(np.divide(mean, scale), 3).tolist(),
        "std": np.broadcast_to(np.divide(std, scale), 3).tolist(),
    }


def _reproduces(processor: Any, recipe: Preprocessing) -> bool:
    random = np.random.default_rng(0)
    # Among these, some leave an odd margin, whatever the model's size.
    for extra in (61, 62, 63, 64, 65):
        noise = random.integers(0, 256, (24, 24, 3), np.uint8)
        sides = (2 * recipe.size, 2 * recipe.size + extra)
        photo = Image.fromarray(noise).resize(sides if extra % 2 else sides[::-1])
        photo = photo.convert("L" if recipe.channels == "grey" else "RGB")
        theirs = processor(photo, return_tensors="pt")["pixel_values"]
        ours = Normalise(recipe)(torch.tensor(to_pixels(photo, recipe))[None])
        if theirs.shape != ours.shape:
            return False
        if (theirs - ours).abs().mean() * 255 * min(recipe.std) > _SAME_PIXELS:
            return False
    return True
