"""The settings of `optimize`, `attach` and the Python function. A field's docstring is its help."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass
from typer import Argument, Option

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.geometry_steps import Colour, Pad, Step, parse_colour, parse_steps
from dfbnet.engines.bundle.goal import MAX_DISAGREEMENT, check_fractions
from dfbnet.engines.bundle.manifest import MAX_BATCH_LIMIT, Precision
from dfbnet.engines.bundle.model_metadata import Channels, Interpolation, Rounding
from dfbnet.engines.cli import options
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.sources.listing import WithColumn
from dfbnet.engines.sources.sampling import MAX_IMAGES
from dfbnet.models.loaders.named_preprocessing import NAMED_PREPROCESSING, PreprocessingName

DATA_HELP = (
    "A random sample of your traffic, with no labels; about 2,000 images work well. "
    f"{options.SOURCE_HELP}"
)
BRANCH_FROM_HELP = (
    "A small model to build an early exit from, in place of the built-in ones: a timm name, or "
    "anything else that `optimize` takes as its model. Repeat it for more."
)
TRAIN_MINUTES_HELP = (
    "The most minutes for training early exits; 0 turns training off. By default, training takes "
    "a fixed number of steps, so that a slow or busy machine gives the same exits."
)
BATCH_SIZE_HELP = (
    "The batch size at which candidate exits are timed. By default 32 on a GPU, and 1 on a CPU."
)
PRECISIONS = "fp32, fp16, int8-branches (with an fp32 full model) or int8-branches-fp16"
_PREPROCESSING_HELP = (
    "How your pipeline resizes and normalises images, if the model does not say: "
    f"{', '.join(NAMED_PREPROCESSING)}. The Preprocessing options override parts of it."
)
_FOR_CLASSIFIERS = (
    *("one_label", "multi_label", "top_label", "tag_threshold", "flag", "accept_above"),
    "output_name",
)

_Repeated: TypeAlias = Annotated[list[str] | None, options.if_text(lambda text: [text])]
_Cuts: TypeAlias = Annotated[
    list[float] | None, BeforeValidator(lambda cut: [cut] if isinstance(cut, Real | str) else cut)
]
_Pixels: TypeAlias = Annotated[int | None, Field(ge=1), Panel.PREPROCESSING]
_PerChannel: TypeAlias = Annotated[
    tuple[float, float, float] | None, Option(metavar="R,G,B"), Panel.PREPROCESSING
]
_FileOrList: TypeAlias = Annotated[Path | Sequence[str] | None, Option(parser=str, metavar="FILE")]


@dataclass(frozen=True, config=ConfigDict(extra="forbid", use_attribute_docstrings=True))
class OptimizerSettings:
    # From Python it may be an `nn.Module`, which cannot be named here without importing torch.
    model: Annotated[Any, Argument(parser=str, metavar="MODEL")]
    """Your model: a timm or torchvision name; a timm, transformers or open_clip hub name or folder;
    an .onnx, .pt2 or TorchScript file; or a bundle."""
    data: Annotated[Path | str | None, Option(help=DATA_HELP, parser=str, metavar="SOURCE")]
    out: Annotated[Path, Option(metavar="BUNDLE")]
    """The bundle folder to write. A bundle that is already there is kept for `dfbnet rollback`.
    If it has exits for an earlier version of your model, the search starts from those."""
    max_disagreement: float = MAX_DISAGREEMENT
    """The largest share of answers that may differ from your model's (0.01 is 1%)."""
    labels: _FileOrList = None
    """The class names, if the model has none: a file with one per line in the order of the outputs,
    or a table or JSON; or the word imagenet, or numbers. For a filter, the names of its scores."""
    preprocessing: Annotated[
        PreprocessingName | None, Option(help=_PREPROCESSING_HELP, metavar="NAME")
    ] = None
    report: Annotated[Path | None, Option(dir_okay=False)] = None
    """Also write an HTML report to this file, with the saving, the bound and changed answers."""

    confidence: options.ConfidenceOption = 0.95
    min_recall: options.MinRecallOption = None

    one_label: Annotated[bool, Panel.TASK] = False
    """The outputs are the logits of a softmax, and you act on the top class. A model that does not
    state its task needs this, --multi-label or --top-label."""
    multi_label: Annotated[bool, Panel.TASK] = False
    """Each class has its own sigmoid, and you act on all the tags above --tag-threshold."""
    top_label: Annotated[bool, Panel.TASK] = False
    """Each class has its own sigmoid, but you act only on the top class."""
    tag_threshold: Annotated[
        float | Path | None,
        Field(union_mode="left_to_right"),
        Option(parser=str, metavar="P|FILE"),
        Panel.TASK,
    ] = None
    """For a multi-label model, the probability above which a tag is given: one number, a file with
    one for each tag, or one for each category, as general=0.35,character=0.85. By default 0.5."""
    flag: Annotated[_Repeated, Option(metavar="LABEL[=P]"), Panel.TASK] = None
    """A class that you must not miss, such as weapon=0.2. It is flagged when its probability is
    above P or, with no P, when it is the top class. Its recall is certified. Repeat it for more."""
    accept_above: Annotated[_Cuts, Option(metavar="P"), Panel.TASK] = None
    """You accept an answer only if its confidence is above P, such as 0.8. The bound then covers
    which answers are accepted, and their classes. Repeat it for more bands."""
    keep_if: Annotated[_Repeated, Option(metavar="RULE"), Panel.TASK] = None
    """For a filter on raw outputs: a rule such as 'aesthetic>5.5', in quotes. Repeat it for more;
    an image is kept if all hold. Exits only rule images out, and their recall is certified."""
    also_return: Annotated[_Repeated, Option(metavar="OUTPUT"), Panel.TASK] = None
    """An output of several numbers, such as an embedding, that a filter returns beside its scores.
    Repeat it for more."""
    raw: Annotated[bool, Panel.TASK] = False
    """The outputs are raw numbers, such as ratings or embeddings. Without --keep-if, the model is
    served as it is, and nothing is saved."""
    prompts: Annotated[_FileOrList, Panel.TASK] = None
    """For a zero-shot model, such as CLIP or SigLIP: a text file with a prompt on each line. A line
    may start with a label and a tab; prompts with the same label are averaged."""

    name: Annotated[str | None, Field(min_length=1), Panel.MODEL] = None
    """The name to serve the model under. By default, that of its file, folder or architecture."""
    weights: Annotated[Path | None, Panel.MODEL] = None
    """Your own weights for a timm, torchvision or open_clip architecture: a .safetensors file, or a
    PyTorch state dict or training checkpoint."""
    ema: Annotated[bool, Panel.MODEL] = True
    """Use the EMA weights in --weights, if it has them."""
    output_name: Annotated[str | None, Field(coerce_numbers_to_str=True), Panel.MODEL] = None
    """For a model with several outputs, the one with the class scores: its name, or its position
    from 0. By default dfbnet skips features and auxiliary heads, and asks if two are left."""
    transform_input: Annotated[bool | None, Panel.MODEL] = None
    """For torchvision's Inception or GoogLeNet with --weights: the `transform_input` setting that
    they were trained with."""

    expect: Annotated[Path | None, Panel.PREPROCESSING] = None
    """A CSV file of file,label rows from your own pipeline, for 150 images or more. dfbnet checks
    that it gives the same answers and, if not, searches for the preprocessing that does."""
    size: _Pixels = None
    """The height of the model's input, in pixels. By default, the model's own."""
    width: _Pixels = None
    """The width of the model's input, in pixels, if it differs from --size."""
    resize: _Pixels = None
    """The length of the shorter side before the centre crop, in pixels: the 256 of Resize(256),
    CenterCrop(224)."""
    squash: Annotated[bool | None, Option("--squash/--crop"), Panel.PREPROCESSING] = None
    """--squash scales both sides to the input's size, as Resize((224, 224)) does. --crop keeps the
    aspect ratio, and crops the centre."""
    pad: Annotated[
        Colour | None,
        options.if_text(parse_colour),
        Option(parser=str, metavar="COLOUR"),
        Panel.PREPROCESSING,
    ] = None
    """Pad the image to a square, or to the input's shape, before resizing: a name such as white,
    or R,G,B from 0 to 255."""
    steps: Annotated[
        tuple[Step, ...] | None,
        options.if_text(parse_steps),
        Option(parser=str, metavar="STEPS"),
        Panel.PREPROCESSING,
    ] = None
    """Crops before the resize, and any padding, in order and with spaces between them: such as
    crop-height=0.7, crop-square or letterbox=black. By default the model's own, or none."""
    interpolation: Annotated[Interpolation | None, Option(metavar="NAME"), Panel.PREPROCESSING] = (
        None
    )
    """The resizing filter: Pillow's nearest, bilinear, bicubic or lanczos; or opencv-nearest,
    opencv-linear, opencv-cubic, opencv-area or opencv-lanczos4. By default the model's own, or
    bilinear."""
    resize_rounding: Annotated[Rounding | None, Panel.PREPROCESSING] = None
    """How the longer side is rounded when resizing: down as in torchvision, or nearest as in
    Albumentations. By default the model's own, or down."""
    crop_rounding: Annotated[Rounding | None, Panel.PREPROCESSING] = None
    """How an odd margin is halved when cropping: nearest as in torchvision, or down as in
    transformers. By default the model's own, or nearest."""
    mean: _PerChannel = None
    """The mean to subtract from red, green and blue, for values from 0 to 1, such as
    0.485,0.456,0.406."""
    std: _PerChannel = None
    """The standard deviation to divide red, green and blue by, for values from 0 to 1, such as
    0.229,0.224,0.225."""
    channels: Annotated[Channels | None, Panel.PREPROCESSING] = None
    """The colour channels that the model takes. By default the model's own, or rgb."""

    column: options.ColumnOption = None
    max_images: Annotated[options.MaxImagesOption, Field(ge=1)] = MAX_IMAGES
    exact_resize: options.ExactResizeOption = False

    branch_from: Annotated[_Repeated, Panel.SEARCH.option(BRANCH_FROM_HELP, metavar="MODEL")] = None
    train_minutes: Annotated[
        float | None, Field(ge=0, allow_inf_nan=False), Panel.SEARCH.option(TRAIN_MINUTES_HELP)
    ] = None
    epochs: Annotated[int, Field(ge=1), Panel.SEARCH] = 12
    """The most passes over the images when training an exit. Up to 25 times as many are run if your
    model is fast enough to score every random crop, as on a GPU."""
    keep_scores: Annotated[Path | None, Option(metavar="DIR"), Panel.SEARCH] = None
    """A folder that caches each image's scores, so that another run with other options or more
    images is faster."""

    precision: Annotated[
        Precision | None,
        Panel.HARDWARE.option(
            f"{PRECISIONS}. By default fp16 on a GPU and fp32 on a CPU, with int8 early exits "
            "where they are faster. The full model is never quantised.",
            metavar="NAME",
        ),
    ] = None
    backend: options.BackendOption = "auto"
    device: Annotated[
        DeviceChoice,
        options.if_text(options.parse_device),
        Panel.HARDWARE.option(options.DEVICE_HELP, parser=str, metavar="N|cpu"),
    ] = None
    batch_size: Annotated[
        int | None, Field(ge=1, le=MAX_BATCH_LIMIT), Panel.HARDWARE.option(BATCH_SIZE_HELP)
    ] = None
    threads: Annotated[options.ThreadsOption, Field(ge=1)] = None
    decode_on: options.CertifyDecoderOption = "auto"

    def __post_init__(self) -> None:
        shares = {"max-disagreement": self.max_disagreement, "confidence": self.confidence}
        check_fractions(shares | {"min-recall": self.min_recall})
        options.decode_on_with(self.exact_resize, self.decode_on)
        if self.report and self.data is None:
            raise DfbnetError("--report describes what a bundle does with images, so give --data")
        if self.one_label + self.multi_label + self.top_label > 1:
            raise DfbnetError("give one of --one-label, --multi-label and --top-label")
        if self.pad is not None and any(isinstance(step, Pad) for step in self.steps or ()):
            raise DfbnetError("--pad and --steps both pad the image; give it once")
        for cut in self.accept_above or ():
            check_fractions({"accept-above": cut})
        if self.raw or self.keep_if or self.also_return:
            self._refuse_a_classifiers_options()
        if self.weights and not isinstance(self.model, str):
            raise DfbnetError("a module has its own weights; load yours into it first")
        if self.prompts is not None and not isinstance(self.model, str):
            raise DfbnetError(
                "prompts need the model's tokenizer, so name its folder, not a module"
            )

    @property
    def source(self) -> WithColumn | None:
        return None if self.data is None else WithColumn(str(self.data), self.column)

    def _refuse_a_classifiers_options(self) -> None:
        for name in _FOR_CLASSIFIERS:
            if (value := getattr(self, name)) is not None and value is not False and value != []:
                raise DfbnetError(
                    f"--{name.replace('_', '-')} is for a classifier, and --keep-if, --also-return "
                    "and --raw are for raw outputs; give one kind"
                )
