"""Command-line options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator
from typer import Context

from dfbnet.engines.backends.selection import BACKENDS, DeviceChoice
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.errors import BackendError, DfbnetError
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.model import Model

BUNDLE_HELP = "The bundle's folder. By default, the built-in CIFAR-10 model."
SOURCE_HELP = (
    "A folder, a tar or zip file, a table, or a text file of paths; local, or a URL such as s3://."
)
BACKEND_HELP = f"What runs the model: {', '.join(BACKENDS)}, or auto for the fastest that works."
DEVICE_HELP = "A GPU's number, or cpu. By default GPU 0 if there is one, or else the CPU."
THREADS_HELP = "CPU threads for inference. By default, half the cores."
JSON_HELP = "Print the result as one JSON document."
MIN_RECALL_HELP = (
    "For each flag, or for a filter: of the images that the full model flags or keeps, the share "
    "that must not be missed; by default the certificate's, or 0.95. For a multi-label model, "
    "the share of tags that must match, in place of --max-disagreement."
)

ThresholdsOption: TypeAlias = Annotated[
    str | None,
    Panel.BOUND.option(
        "Fixed thresholds, one per exit, such as 0.99,0.99,0.75: 0 always exits and 1 never does. "
        "No bound applies to them. By default, the bundle's.",
        metavar="T",
    ),
]
FixedThresholdsOption: TypeAlias = Annotated[
    bool,
    Panel.BOUND.option(
        "Keep the bundle's thresholds fixed. There is then no error budget, so nothing holds the "
        "bound when your images change.",
        "--fixed-thresholds",
    ),
]
MainOnlyOption: TypeAlias = Annotated[
    bool,
    Panel.BOUND.option(
        "Run only the full model, with no early exits: the baseline for an A/B test.", "--main-only"
    ),
]
ConfidenceOption: TypeAlias = Annotated[
    float, Panel.BOUND.option("The probability that the certified bound holds.")
]
MinRecallOption: TypeAlias = Annotated[float | None, Panel.BOUND.option(MIN_RECALL_HELP)]
MaxImagesOption: TypeAlias = Annotated[
    int, Panel.IMAGES.option("The most images to use, drawn at random from all of --data.", min=1)
]
ColumnOption: TypeAlias = Annotated[
    str | None,
    Panel.IMAGES.option(
        "For a table: the column with the images, or with their paths or URLs. By default, the "
        "only one that has any.",
        metavar="NAME",
    ),
]
NoLabelsOption: TypeAlias = Annotated[
    bool,
    Panel.IMAGES.option(
        "Do not read the subfolders of --data, or a table's label column, as true classes. "
        "Answers are then compared only with the full model's.",
        "--no-labels",
    ),
]
ExactResizeOption: TypeAlias = Annotated[
    bool,
    Panel.IMAGES.option(
        "Certify, and so serve, with Pillow's own resizing. The default is faster, but rounds a "
        "few pixels differently.",
        "--exact-resize",
    ),
]
JsonOption: TypeAlias = Annotated[bool, Panel.OUTPUT.option(JSON_HELP, "--json")]
BackendOption: TypeAlias = Annotated[str, Panel.HARDWARE.option(BACKEND_HELP, metavar="NAME")]
DeviceOption: TypeAlias = Annotated[str | None, Panel.HARDWARE.option(DEVICE_HELP, metavar="N|cpu")]
ThreadsOption: TypeAlias = Annotated[int | None, Panel.HARDWARE.option(THREADS_HELP, min=1)]
DecodeOnOption: TypeAlias = Annotated[
    DecodeOn,
    Panel.HARDWARE.option(
        "Where JPEGs are decoded. auto uses the CPU, and adds the GPU when the cores are busy."
    ),
]
CertifyDecoderOption: TypeAlias = Annotated[
    DecodeOn,
    Panel.HARDWARE.option(
        "Which JPEG decoders the certificate covers. auto adds the GPU's to the CPU's if it works, "
        "gpu requires it, and cpu leaves it out."
    ),
]


def parse_device(text: str | None) -> DeviceChoice:
    if text is None:
        return None
    if text.isdecimal():
        return int(text)
    if text == "cpu":
        return "cpu"
    raise BackendError(f"--device takes a GPU's number or cpu, not {text!r}")


def parse_devices(text: str | None) -> tuple[DeviceChoice, ...]:
    devices = tuple(parse_device(item.strip()) for item in text.split(",")) if text else (None,)
    require_one_kind(devices)
    return devices


def require_one_kind(devices: tuple[DeviceChoice, ...]) -> None:
    if len({type(device) for device in devices}) != 1:
        raise DfbnetError("--device takes GPUs or the CPU, but not both")


def if_text(parse: Callable[[str], object]) -> BeforeValidator:
    """For a settings field that takes text from a command line, and other types from Python."""
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def decode_on_with(exact_resize: bool, decode_on: DecodeOn) -> DecodeOn:
    if exact_resize and decode_on == "gpu":
        raise DfbnetError("--exact-resize asks for Pillow's pixels, so it takes no --decode-on gpu")
    return "cpu" if exact_resize else decode_on


def bundled_model(context: Context, device: DeviceChoice) -> Path:
    """The built-in model's bundle. `dfbnet.cli` passes in the function that exports it."""
    locate: Callable[[DeviceChoice], Path] = context.obj
    return locate(device)


def load_model(context: Context, bundle: Path | None, device: DeviceChoice, **others: Any) -> Model:
    """With no bundle, loads the built-in model in the precision that suits the device."""
    model = Model.load(bundle or bundled_model(context, device), device=device, **others)
    if bundle or model.gpu is not None or model.bundle.manifest.precision == "fp32":
        return model
    # The GPU looked usable, but every back end failed on it.
    model.close()
    return load_model(context, None, "cpu", **others)
