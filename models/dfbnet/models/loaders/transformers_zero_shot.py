"""CLIP and SigLIP, as transformers has them."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.models.loaders.pretrained import Pretrained, Prompts
from dfbnet.models.loaders.zero_shot import (
    ZeroShotClassifier,
    describe_zero_shot,
    prompt_head,
    too_long,
)

# As `model_type` has them in a config.json. SigLIP 2 is a "siglip" too, except for NaFlex.
ZERO_SHOT_TYPES, NAFLEX_TYPE = ("clip", "siglip"), "siglip2"


class _ImageTower(nn.Module):
    def __init__(self, model: Any, any_size: bool) -> None:
        super().__init__()
        self.encoder = model.vision_model
        self.projection = getattr(model, "visual_projection", nn.Identity())
        self._any_size = any_size

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.encoder(images, interpolate_pos_encoding=self._any_size).pooler_output
        embeddings: Tensor = self.projection(pooled)
        return embeddings


def with_prompts(
    name: str, model: Any, tokenizer: Any, prompts: Prompts, preprocessing: Preprocessing
) -> Pretrained:
    bias = getattr(model, "logit_bias", None)
    head = prompt_head(prompts, partial(_embedded, model, tokenizer), model.logit_scale, bias)
    is_own_size = preprocessing.cut == (model.config.vision_config.image_size,) * 2
    network = ZeroShotClassifier(_ImageTower(model, any_size=not is_own_size), head)
    at_any_size = ZeroShotClassifier(_ImageTower(model, any_size=True), head).eval()
    described = describe_zero_shot(name, network, prompts, preprocessing, bias is not None)
    return replace(described, at_size=lambda _: at_any_size)


def _embedded(model: Any, tokenizer: Any, texts: list[str]) -> Tensor:
    longest = model.config.text_config.max_position_embeddings
    for text, tokens in zip(texts, tokenizer(texts)["input_ids"], strict=True):
        if len(tokens) > longest:
            raise too_long(text, longest)
    # SigLIP pools the last position, and was trained with every text padded to the full length.
    is_siglip = model.config.model_type == "siglip"
    padding = {"padding": "max_length", "max_length": longest} if is_siglip else {"padding": True}
    features = model.get_text_features(**tokenizer(texts, return_tensors="pt", **padding))
    embeddings: Tensor = features.pooler_output
    return embeddings
