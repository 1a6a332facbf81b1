"""CLIP and SigLIP as classifiers: the image tower, with the prompts' embeddings as its head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.pretrained import Pretrained

# As `model_type` has them in a config.json.
ZERO_SHOT_TYPES = ("clip", "siglip")
_PROMPTS_AT_ONCE = 64


class _ImageTower(nn.Module):
    def __init__(self, model: Any, head: nn.Linear, any_size: bool) -> None:
        super().__init__()
        self.tower = model.vision_model
        self.projection = getattr(model, "visual_projection", nn.Identity())
        self.head = head
        self._any_size = any_size

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.tower(images, interpolate_pos_encoding=self._any_size).pooler_output
        logits: Tensor = self.head(_unit_length(self.projection(pooled)))
        return logits


@torch.no_grad()
def describe_zero_shot(
    name: str, model: Any, tokenizer: Any, prompts: Sequence[str], preprocessing: Preprocessing
) -> Pretrained:
    """The text tower runs here, and is no part of the result."""
    is_siglip = model.config.model_type == "siglip"
    texts = _embedded(model, tokenizer, prompts, is_siglip)
    head = nn.Linear(texts.shape[1], len(prompts))
    head.weight.copy_(_unit_length(texts) * model.logit_scale.exp())
    head.bias.fill_(model.logit_bias.item() if is_siglip else 0)
    is_own_size = preprocessing.cut == (model.config.vision_config.image_size,) * 2
    at_any_size = _ImageTower(model, head, any_size=True).eval()
    return Pretrained(
        name,
        _ImageTower(model, head, any_size=not is_own_size).eval(),
        preprocessing,
        tuple(prompts),
        at_size=lambda _: at_any_size,
        activations=("softmax", "sigmoid") if is_siglip else ("softmax",),
        has_low_sigmoids=is_siglip,
    )


def _embedded(model: Any, tokenizer: Any, prompts: Sequence[str], is_siglip: bool) -> Tensor:
    longest = model.config.text_config.max_position_embeddings
    for prompt, tokens in zip(prompts, tokenizer([*prompts])["input_ids"], strict=True):
        if len(tokens) > longest:
            raise DfbnetError(
                f"the prompt {prompt[:60]!r} has {len(tokens)} tokens, and the model reads "
                f"{longest}; shorten it"
            )
    # SigLIP pools the last position, and was trained with every text padded to the full length.
    padding = {"padding": "max_length", "max_length": longest} if is_siglip else {"padding": True}
    batches = (
        tokenizer([*prompts[start : start + _PROMPTS_AT_ONCE]], return_tensors="pt", **padding)
        for start in range(0, len(prompts), _PROMPTS_AT_ONCE)
    )
    return torch.cat([model.get_text_features(**batch).pooler_output for batch in batches])


def _unit_length(rows: Tensor) -> Tensor:
    # Scaled down first, since in fp16 a sum of squares soon overflows.
    rows = rows / rows.abs().amax(dim=-1, keepdim=True)
    return rows / rows.square().sum(dim=-1, keepdim=True).sqrt()
