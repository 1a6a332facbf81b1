"""What every loader is asked, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from torch import Tensor, nn

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.bundle.onnx_signature import OnnxSignature
from dfbnet.models.sources.recipes import RecipeFlags

Activation: TypeAlias = Literal["softmax", "sigmoid"]


@dataclass(frozen=True)
class ModelRequest:
    name: str
    weights: Path | None = None
    recipe: RecipeFlags = field(default_factory=RecipeFlags)
    prefer_ema: bool = True
    # For a zero-shot model, a text for each class.
    prompts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pretrained:
    name: str
    # From normalised NCHW images to one tensor: logits or probabilities.
    network: nn.Module
    preprocessing: Preprocessing
    # Those that its publisher gave, if any.
    labels: tuple[str, ...] = ()
    # For a network that is built for one height and width: the same for another.
    at_size: Callable[[tuple[int, int]], nn.Module] | None = None
    # What may make scores of its logits, the default first. Empty if it does not tell.
    activations: tuple[Activation, ...] = ()
    # Of the bundle that it came from. `network` then gives a logit for each class.
    manifest: Manifest | None = None
    # Of the ONNX file that it came from, at first or second hand.
    onnx_signature: OnnxSignature | None = None


class FirstOutput(nn.Module):
    """For a network that returns a tuple or a mapping, and is called with `options`."""

    def __init__(self, network: nn.Module, **options: Any) -> None:
        super().__init__()
        self.network = network
        self._options = options

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images, **self._options)
        if isinstance(output, Mapping):
            output = output["logits"] if "logits" in output else list(output.values())
        first: Tensor = output[0] if isinstance(output, tuple | list) else output
        return first
