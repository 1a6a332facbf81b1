"""Command-line options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from typer import Context, Option

from dfbnet.engines.backends.selection import BACKENDS, DeviceChoice
from dfbnet.engines.errors import BackendError, DfbnetError
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.model import Model

BACKEND_HELP = f"auto takes the fastest that works of {', '.join(BACKENDS)}."
DEVICE_HELP = "A GPU's number, or cpu. By default GPU 0, where there is one."
THREADS_HELP = "CPU threads for inference. By default half the cores."
THRESHOLDS_HELP = "One per exit, such as 0.99,0.99,0.75. By default the bundle's."
DECODE_ON_HELP = "Where JPEGs are decoded. auto adds the GPU when the CPU's cores fall behind."
FIXED_THRESHOLDS_HELP = "Keep the bundle's thresholds, with no error budget, and so no bound."
SOURCE_HELP = "A folder, a tar file or a text file of paths, local or a URL such as s3://."
MIN_RECALL_HELP = (
    "The share of each flag's images that must keep it; by default 0.95. With many labels, the "
    "share of tags in common, in place of --max-disagreement."
)

BackendOption: TypeAlias = Annotated[str, Option(help=BACKEND_HELP)]
DeviceOption: TypeAlias = Annotated[str | None, Option(help=DEVICE_HELP, metavar="N|cpu")]
ThreadsOption: TypeAlias = Annotated[int | None, Option(min=1, help=THREADS_HELP)]
ThresholdsOption: TypeAlias = Annotated[str | None, Option(help=THRESHOLDS_HELP)]
NoLabelsOption: TypeAlias = Annotated[bool, Option("--no-labels", help="Folders are not classes.")]
ExactResizeOption: TypeAlias = Annotated[
    bool, Option("--exact-resize", help="Prove, and so serve, with Pillow's slower resizing.")
]
FixedThresholdsOption: TypeAlias = Annotated[
    bool, Option("--fixed-thresholds", help=FIXED_THRESHOLDS_HELP)
]
DecodeOnOption: TypeAlias = Annotated[DecodeOn, Option(help=DECODE_ON_HELP)]
ProveDecoderOption: TypeAlias = Annotated[
    DecodeOn, Option(help="With auto, the proof also covers a GPU's JPEG decoder, if that works.")
]
MinRecallOption: TypeAlias = Annotated[float | None, Option(help=MIN_RECALL_HELP)]
MaxImagesOption: TypeAlias = Annotated[
    int, Option(min=1, help="The most images to take from --data, at random from all of it.")
]
JsonOption: TypeAlias = Annotated[bool, Option("--json", help="Print one JSON document.")]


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


def decode_on_with(exact_resize: bool, decode_on: DecodeOn) -> DecodeOn:
    if exact_resize and decode_on == "gpu":
        raise DfbnetError("--exact-resize asks for Pillow's pixels, so it takes no --decode-on gpu")
    return "cpu" if exact_resize else decode_on


def bundled_model(context: Context, device: DeviceChoice) -> Path:
    """Making it takes the export part, which only `dfbnet.cli` may know, and so passes in."""
    locate: Callable[[DeviceChoice], Path] = context.obj
    return locate(device)


def load_model(context: Context, bundle: Path | None, device: DeviceChoice, **others: Any) -> Model:
    """With no bundle, the bundled model, in the precision that suits where it runs."""
    model = Model.load(bundle or bundled_model(context, device), device=device, **others)
    if bundle or model.gpu is not None or model.bundle.manifest.precision == "fp32":
        return model
    # The GPU looked fit, and then every back end failed on it.
    model.close()
    return load_model(context, None, "cpu", **others)
