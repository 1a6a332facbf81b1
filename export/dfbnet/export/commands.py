"""`export-engines`. torch is imported only once it runs."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

from dfbnet.engines.manifest import MAX_BATCH_LIMIT
from dfbnet.engines.options import BackendOption, DeviceOption, parse_device
from dfbnet.export.default import default_precision
from dfbnet.models import BUNDLED_CHECKPOINT


def export_engines(
    out: Annotated[Path, Option(help="The bundle folder to write, or to replace.")],
    checkpoint: Annotated[
        Path | None, Argument(help="By default, the bundled CIFAR-10 model.")
    ] = None,
    precision: Annotated[
        Literal["fp32", "fp16"] | None, Option(help="By default fp16 with a GPU, fp32 without.")
    ] = None,
    max_batch: Annotated[
        int, Option(min=1, max=MAX_BATCH_LIMIT, help="The most images in one launch.")
    ] = 32,
    name: Annotated[str | None, Option(help="The name to serve it under.")] = None,
    backend: BackendOption = "auto",
    device: DeviceOption = None,
) -> None:
    """Export one ONNX graph per exit, check each against PyTorch, and build TensorRT engines."""
    from dfbnet.export.exporter import export_bundle

    place = parse_device(device)
    exported = export_bundle(
        checkpoint or BUNDLED_CHECKPOINT,
        out,
        precision or default_precision(place),
        max_batch=max_batch,
        name=name,
        backend=backend,
        device=place,
    )
    manifest = exported.bundle.manifest
    echo(
        f"Wrote {out}: {manifest.exits} segments and the main stream in {manifest.precision}, "
        f"all within {manifest.tolerance:g} of PyTorch."
    )
    if exported.backend == "tensorrt":
        echo("TensorRT engines for this GPU are built and checked.")
    else:
        echo("TensorRT engines will be built at first load, on a machine with TensorRT and a GPU.")
    echo(f"Next: dfbnet serve {out}")
