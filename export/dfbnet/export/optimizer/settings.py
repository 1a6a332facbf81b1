"""The one set of flags. `optimize`, `attach` and the Python function all fill in these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.goal import MAX_DISAGREEMENT, check_fractions
from dfbnet.engines.bundle.manifest import MAX_BATCH_LIMIT, Precision
from dfbnet.engines.bundle.model_metadata import Channels, Interpolation, Rounding
from dfbnet.engines.cli import options
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.sources.sampling import MAX_IMAGES
from dfbnet.models.loaders.named_preprocessing import NAMED_PREPROCESSING, PreprocessingName

if TYPE_CHECKING:
    from torch import nn

_MODEL = (
    "A timm or torchvision name; a timm or transformers hub name or folder; an .onnx, .pt2 or "
    "TorchScript file; or a bundle."
)
DATA_HELP = f"Images like those to be served, with no labels. {options.SOURCE_HELP}"
_PRECISION = "By default fp16 with a GPU and fp32 without, and int8 branches if they pay."
BRANCH_FROM_HELP = (
    "A small model to make branches of, in place of the usual ones. It can be repeated."
)
TRAIN_MINUTES_HELP = (
    "For training branches. By default 1 for each 1,000 images learnt from; 0 for none."
)
_EPOCHS = "The most passes over the images in training; 25 times this if the model scores views."
BATCH_SIZE_HELP = "To time at. By default 32 on a GPU, and 1 on a CPU."
_FLAG = "A class that you act on above P, or else when it is on top. It can be repeated."
_ONE_LABEL = "The outputs are the logits of a softmax, and you take the top class."
_MULTI_LABEL = "Each class has a sigmoid, and you take all the tags above their thresholds."
_TAG_THRESHOLD = "One number, or a file with one for each tag. By default 0.5."
_TOP_LABEL = "Each class has a sigmoid, and you take the top one."
_LABELS = "A file with one per line, or JSON; or the word imagenet, or numbers."
_EXPECT = (
    "A CSV file of file,label from your own pipeline. It checks, and finds, the preprocessing."
)
_TRANSFORM_INPUT = "As torchvision's Inception or GoogLeNet had it when --weights were trained."
_PREPROCESSING = f"One of {', '.join(NAMED_PREPROCESSING)}. The options below change it."
_LEVELS = "For pixels from 0 to 1. With commas or spaces."
_PROMPTS = "For CLIP or SigLIP: a text on each line. A short label and a tab may come first."


def _of_the_task(text: str, *names: str, **others: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="What you act on", **others)


def _of_the_model(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Your model")


def _preprocessing_option(text: str, *names: str, **limits: Any) -> Any:
    return Option(
        *names, help=text, rich_help_panel="Preprocessing, if the model does not say it", **limits
    )


@dataclass(frozen=True)
class OptimizerSettings:
    model: Annotated["str | nn.Module", Argument(help=_MODEL)]
    data: Annotated[Path | str | None, Option(help=DATA_HELP)]
    out: Annotated[Path, Option(help="The bundle folder to write, or to replace.")]
    max_disagreement: Annotated[float, Option(help="The share of answers that may change.")] = (
        MAX_DISAGREEMENT
    )
    confidence: Annotated[float, Option(help="The probability that the bound holds.")] = 0.95
    precision: Annotated[Precision | None, Option(help=_PRECISION)] = None
    report: Annotated[Path | None, Option(help="Write an HTML page here.", dir_okay=False)] = None
    exact_resize: options.ExactResizeOption = False
    decode_on: options.ProveDecoderOption = "auto"
    max_images: options.MaxImagesOption = MAX_IMAGES

    flag: Annotated[list[str] | None, _of_the_task(_FLAG, metavar="LABEL[=P]")] = None
    min_recall: Annotated[float | None, _of_the_task(options.MIN_RECALL_HELP)] = None
    one_label: Annotated[bool, _of_the_task(_ONE_LABEL, "--one-label")] = False
    multi_label: Annotated[bool, _of_the_task(_MULTI_LABEL, "--multi-label")] = False
    tag_threshold: Annotated[
        float | Path | None, _of_the_task(_TAG_THRESHOLD, metavar="P|FILE")
    ] = None
    top_label: Annotated[bool, _of_the_task(_TOP_LABEL, "--top-label")] = False
    prompts: Annotated[Path | Sequence[str] | None, _of_the_task(_PROMPTS)] = None

    weights: Annotated[Path | None, _of_the_model("Safetensors, or a state dict.")] = None
    ema: Annotated[bool, _of_the_model("Prefer the EMA weights in --weights.")] = True
    labels: Annotated[Path | Sequence[str] | None, _of_the_model(_LABELS)] = None
    output_name: Annotated[
        str | None, _of_the_model("Of several outputs, the one with the scores: a name, or from 0.")
    ] = None
    expect: Annotated[Path | None, _of_the_model(_EXPECT)] = None
    transform_input: Annotated[
        bool | None, _of_the_model(_TRANSFORM_INPUT, "--transform-input/--no-transform-input")
    ] = None

    branch_from: Annotated[list[str] | None, Option(help=BRANCH_FROM_HELP)] = None
    train_minutes: Annotated[float | None, Option(help=TRAIN_MINUTES_HELP)] = None
    epochs: Annotated[int, Option(min=1, help=_EPOCHS)] = 12
    backend: options.BackendOption = "auto"
    device: Annotated[DeviceChoice, Option(help=options.DEVICE_HELP, metavar="N|cpu")] = None
    batch_size: Annotated[int | None, Option(min=1, max=MAX_BATCH_LIMIT, help=BATCH_SIZE_HELP)] = (
        None
    )
    threads: options.ThreadsOption = None
    keep_scores: Annotated[
        Path | None, Option(help="A folder to keep the scores in, for a run with other flags.")
    ] = None

    preprocessing: Annotated[
        PreprocessingName | None, _preprocessing_option(_PREPROCESSING, metavar="NAME")
    ] = None
    size: Annotated[int | None, _preprocessing_option("The height of the crop.", min=1)] = None
    width: Annotated[int | None, _preprocessing_option("If it is not square.", min=1)] = None
    resize: Annotated[
        int | None, _preprocessing_option("The shorter side before the crop.", min=1)
    ] = None
    squash: Annotated[
        bool | None,
        _preprocessing_option("Scale both sides, as Resize((224, 224)) does.", "--squash/--crop"),
    ] = None
    interpolation: Annotated[Interpolation | None, _preprocessing_option("To resize by.")] = None
    resize_rounding: Annotated[
        Rounding | None, _preprocessing_option("Of the longer side. torchvision rounds down.")
    ] = None
    crop_rounding: Annotated[
        Rounding | None, _preprocessing_option("Of an odd margin. transformers rounds down.")
    ] = None
    mean: Annotated[
        tuple[float, float, float] | None, _preprocessing_option(_LEVELS, metavar="R,G,B")
    ] = None
    std: Annotated[
        tuple[float, float, float] | None, _preprocessing_option(_LEVELS, metavar="R,G,B")
    ] = None
    channels: Annotated[Channels | None, _preprocessing_option("What the model takes.")] = None

    def __post_init__(self) -> None:
        shares = {"max-disagreement": self.max_disagreement, "confidence": self.confidence}
        check_fractions(shares | {"min-recall": self.min_recall})
        if (minutes := self.train_minutes) is not None and not 0 <= minutes < math.inf:
            raise DfbnetError(f"--train-minutes must be a number from 0 up, not {minutes}")
        options.decode_on_with(self.exact_resize, self.decode_on)
        if self.report and self.data is None:
            raise DfbnetError("--report describes what a bundle does with images, so give --data")
        if self.max_images < 1:
            raise DfbnetError(f"--max-images must be at least 1, not {self.max_images}")
        if self.one_label + self.multi_label + self.top_label > 1:
            raise DfbnetError("give one of --one-label, --multi-label and --top-label")
        if self.preprocessing not in (None, *NAMED_PREPROCESSING):
            names = ", ".join(NAMED_PREPROCESSING)
            raise DfbnetError(f"--preprocessing takes one of {names}, not {self.preprocessing!r}")
        if (batch := self.batch_size) is not None and not 1 <= batch <= MAX_BATCH_LIMIT:
            raise DfbnetError(f"--batch-size must be from 1 to {MAX_BATCH_LIMIT}, not {batch}")
        if self.weights and not isinstance(self.model, str):
            raise DfbnetError("a module has its own weights; load yours into it first")
        if self.prompts is not None and not isinstance(self.model, str):
            raise DfbnetError(
                "prompts need the model's tokenizer, so name its folder, not a module"
            )
