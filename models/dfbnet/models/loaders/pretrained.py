"""What every loader is asked, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from PIL import Image
from torch import Tensor, nn

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.bundle.onnx_signature import OnnxSignature
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.questions import Question
from dfbnet.models.loaders.raw_outputs import OutputRequest, RawChoice
from dfbnet.models.networks.network import Normalise

# "none" is for a model that says that its outputs are raw.
Activation: TypeAlias = Literal["softmax", "sigmoid", "none"]
# For each class of a zero-shot model, the texts whose embeddings are averaged.
Prompts: TypeAlias = tuple[tuple[str, ...], ...]

# The mean difference, out of 255. PyTorch's resize rounds differently from Pillow's, by less.
_SAME_PIXELS = 0.5


@dataclass(frozen=True)
class ModelRequest:
    name: str
    weights: Path | None = None
    preprocessing: PreprocessingOptions = field(default_factory=PreprocessingOptions)
    prefer_ema: bool = True
    prompts: Prompts = ()
    output: OutputRequest = None
    # torchvision's option of that name, which `weights` do not record.
    transform_input: bool | None = None


@dataclass(frozen=True)
class Processor:
    """A model's own code for preparing images."""

    name: str
    # From an image to a batch of one, as the network takes it.
    prepare: Callable[[Image.Image], Tensor]
    # The fields of the `Preprocessing` that does the same, or else of the nearest one.
    fields: dict[str, Any]
    is_matched: bool = True

    def is_matched_by(self, preprocessing: Preprocessing, image: Image.Image) -> bool:
        theirs, ours = self.prepare(image), prepared(image, preprocessing)
        if theirs.shape != ours.shape:
            return False
        return bool((theirs - ours).abs().mean() * 255 * min(preprocessing.std) <= _SAME_PIXELS)


def prepared(image: Image.Image, preprocessing: Preprocessing) -> Tensor:
    images: Tensor = Normalise(preprocessing)(torch.tensor(to_pixels(image, preprocessing))[None])
    return images


@dataclass(frozen=True)
class Pretrained:
    name: str
    # From normalised NCHW images to one tensor: logits, probabilities, or the outputs of `raw`.
    network: nn.Module
    preprocessing: Preprocessing
    # The labels that its publisher gave, if any.
    labels: tuple[str, ...] = ()
    # For a network that is built for one height and width: the same for another.
    at_size: Callable[[tuple[int, int]], nn.Module] | None = None
    # The activations that may turn its logits into scores, the default first. Empty if unknown.
    activations: tuple[Activation, ...] = ()
    # The manifest of the bundle that it came from. `network` then gives a logit for each class.
    manifest: Manifest | None = None
    # The signature of the ONNX file that it came from, directly or through a bundle.
    onnx_signature: OnnxSignature | None = None
    # Its last activation, if the output's values alone may not show it; and whether they have
    # then been rounded, as by quantisation.
    ends_in: Activation | None = None
    is_rounded: bool = False
    # Why its publisher's labels cannot be used, so that the user must give some.
    no_labels_reason: str = ""
    # A list of tags that was published beside it, for when it has no labels of its own.
    tag_file: Path | None = None
    processor: Processor | None = None
    # What the user should know of how it is served.
    notes: tuple[str, ...] = ()
    # While there are any, it runs on provisional answers, which will do only for a branch.
    questions: tuple[Question, ...] = ()
    # Its sigmoids are far below 0.5 even for a correct tag, as SigLIP's are.
    has_low_sigmoids: bool = False
    # Its weights are the user's own, in an architecture that was published with others.
    is_fine_tuned: bool = False
    # The answer to a `RawRequest`, from a loader whose models have outputs with names.
    raw: RawChoice | None = None

    @property
    def has_known_preprocessing(self) -> bool:
        is_in_question = any(item.is_about_preprocessing for item in self.questions)
        return not is_in_question and (self.processor is None or self.processor.is_matched)


class OneOutput(nn.Module):
    """For a network that is called with `options`, and may return a tuple or a mapping."""

    def __init__(self, network: nn.Module, name: str, **options: Any) -> None:
        super().__init__()
        self.network = network
        self._name, self._options = name, options

    def forward(self, images: Tensor) -> Tensor:
        return named_outputs(self.network(images, **self._options))[self._name]


class SideBySide(nn.Module):
    """Gives these outputs of a network as one row for each image."""

    def __init__(self, network: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        self._names = names

    def forward(self, images: Tensor) -> Tensor:
        outputs = named_outputs(self.network(images))
        rows = [outputs[name].reshape(images.shape[0], -1) for name in self._names]
        return torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]


def named_outputs(output: Any, name: str = "") -> dict[str, Tensor]:
    """The tensors in `output`, named by their keys and positions, joined with dots."""
    if isinstance(output, Tensor):
        return {name or "0": output}
    output = output._asdict() if hasattr(output, "_asdict") else output
    parts = enumerate(output) if isinstance(output, tuple | list) else ()
    return {
        full_name: tensor
        for key, part in (output.items() if isinstance(output, Mapping) else parts)
        for full_name, tensor in named_outputs(part, f"{name}.{key}".lstrip(".")).items()
    }
