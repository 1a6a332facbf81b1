"""open_clip's zero-shot models, such as BioCLIP: by name, from the hub or from a folder."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dfbnet.engines.bundle.geometry_steps import Pad, parse_colour
from dfbnet.engines.errors import DfbnetError, missing_extra
from dfbnet.models.loaders.pretrained import ModelRequest, Pretrained
from dfbnet.models.loaders.processors import matched_processor
from dfbnet.models.loaders.questions import Question
from dfbnet.models.loaders.zero_shot import (
    ZeroShotClassifier,
    describe_zero_shot,
    not_for_naflex,
    prompt_head,
    too_long,
)

OPEN_CLIP_CONFIG = "open_clip_config.json"
OWNER = "open_clip"


class _ImageTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.visual

    def forward(self, images: Tensor) -> Tensor:
        output = self.encoder(images)
        # CoCa's also gives its tokens.
        embeddings: Tensor = output[0] if isinstance(output, tuple) else output
        return embeddings


def load_open_clip(request: ModelRequest) -> Pretrained:
    """The name is `open_clip/ARCHITECTURE.WEIGHTS`, a folder, or a name on the hub."""
    if not request.prompts:
        raise DfbnetError(f"{request.name} is a zero-shot model; give it classes with --prompts")
    try:
        import open_clip
    except ModuleNotFoundError:
        raise missing_extra(f"the open_clip model {request.name}", "open_clip") from None
    identifier, weights = _identify(request, open_clip)
    if "naflex" in str(open_clip.get_model_config(identifier)).lower():
        raise not_for_naflex(request.name, f"{OWNER}/ViT-B-16-SigLIP2.webli")
    options = request.preprocessing
    size = options.size and options.cut((options.size, options.size))
    model, transform = open_clip.create_model_from_pretrained(
        identifier, weights, force_image_size=size
    )
    embed = partial(_embedded, model.eval(), open_clip.get_tokenizer(identifier))
    bias = getattr(model, "logit_bias", None)
    head = prompt_head(request.prompts, embed, model.logit_scale, bias)
    processor = matched_processor(
        "open_clip transform",
        lambda image: transform(image)[None],
        [_preprocessing(model.visual.preprocess_cfg)],
    )
    described = describe_zero_shot(
        Path(request.name).resolve().name,
        ZeroShotClassifier(_ImageTower(model), head),
        request.prompts,
        options.over(**processor.fields),
        has_sigmoids=bias is not None,
    )
    if not request.weights:
        return replace(described, processor=processor)
    question = Question(
        "Preprocessing: weights do not say how their images were prepared. Pass --preprocessing "
        "NAME, or --expect",
        {"preprocessing": "clip" if bias is None else "siglip"},
        is_about_preprocessing=True,
    )
    return described if options.is_whole else replace(described, questions=(question,))


def _identify(request: ModelRequest, open_clip: Any) -> tuple[str, str | None]:
    """The model's name and its `pretrained`, as open_clip takes them."""
    name, is_folder = request.name, Path(request.name).is_dir()
    if is_folder or not name.startswith(f"{OWNER}/"):
        if request.weights:
            raise DfbnetError(f"{name} has its own weights; --weights is for {OWNER}/ARCHITECTURE")
        return f"{'local-dir' if is_folder else 'hf-hub'}:{name}", None
    architecture, _, tag = name.removeprefix(f"{OWNER}/").partition(".")
    if architecture not in open_clip.list_models():
        raise DfbnetError(f"open_clip has no {architecture!r}; see `open_clip.list_pretrained()`")
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if bool(request.weights) == bool(tag) or (tag and tag not in tags):
        published = f"{OWNER}/{architecture}.NAME, with one of {', '.join(tags)}; or " * bool(tags)
        raise DfbnetError(f"write {published}{OWNER}/{architecture} with --weights")
    needs_quick_gelu = tag and open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu")
    if needs_quick_gelu and not open_clip.get_model_config(architecture).get("quick_gelu"):
        raise DfbnetError(
            f"the weights {tag!r} were trained with QuickGELU, which {architecture} lacks; write "
            f"{OWNER}/{architecture}-quickgelu.{tag}"
        )
    return architecture, tag or str(request.weights)


def _preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    size, mode = config["size"], config["resize_mode"]
    height, width = (size, size) if isinstance(size, int) else size
    letterbox = Pad(kind="letterbox", colour=parse_colour(str(config["fill_color"])))
    return {
        "size": height,
        "width": width,
        "resize": height,
        "squash": mode == "squash",
        "steps": (letterbox,) if mode == "longest" else (),
        # Outside training, its "random" is bicubic.
        "interpolation": "bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        "mean": tuple(config["mean"]),
        "std": tuple(config["std"]),
    }


def _embedded(model: Any, tokenizer: Any, texts: list[str]) -> Tensor:
    # The tokenizer cuts a long text short in silence. One more word then changes nothing.
    for text in texts:
        if torch.equal(tokens := tokenizer([text]), tokenizer([f"{text} a"])):
            raise too_long(text, tokens.shape[1])
    embeddings: Tensor = model.encode_text(tokenizer(texts))
    return embeddings
