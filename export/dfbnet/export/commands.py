"""`export-engines`. torch is imported only once it runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from dfbnet.engines.bundle.manifest import MAX_BATCH_LIMIT, Precision
from dfbnet.engines.cli.options import (
    SOURCE_HELP,
    BackendOption,
    ColumnOption,
    DeviceOption,
    parse_device,
)
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.sources.listing import WithColumn
from dfbnet.export.bundled_model import default_precision
from dfbnet.models import BUNDLED_CHECKPOINT


def export_engines(
    out: Annotated[
        Path,
        Option(
            help="The bundle folder to write. A bundle that is already there is kept for "
            "`dfbnet rollback`.",
            metavar="BUNDLE",
        ),
    ],
    checkpoint: Annotated[
        Path | None,
        Argument(
            help="A checkpoint from `dfbnet train` or `dfbnet attach`. By default, the built-in "
            "CIFAR-10 model."
        ),
    ] = None,
    precision: Annotated[
        Precision | None,
        Option(
            help="fp32, fp16 or int8; or int8-branches or int8-branches-fp16, which keep the full "
            "model in fp32 or fp16. By default fp16 with a GPU, and fp32 without.",
            metavar="NAME",
        ),
    ] = None,
    data: Annotated[
        str | None,
        Option(
            help=f"Images like your traffic, to calibrate int8. {SOURCE_HELP}", metavar="SOURCE"
        ),
    ] = None,
    name: Annotated[
        str | None, Option(help="The name to serve the model under. By default, the checkpoint's.")
    ] = None,
    column: ColumnOption = None,
    backend: BackendOption = "auto",
    device: DeviceOption = None,
    max_batch: Annotated[
        int,
        Panel.HARDWARE.option(
            "The largest batch of the full model, in images. On a GPU, a cheap early exit takes up "
            "to four times as many.",
            min=1,
            max=MAX_BATCH_LIMIT,
        ),
    ] = 32,
) -> None:
    """Export a checkpoint as a bundle: one checked ONNX graph per exit, and TensorRT engines.

    Without TensorRT and a GPU here, the engines are built when the bundle is first loaded.
    """
    from dfbnet.export.exporter import export_bundle

    choice = parse_device(device)
    exported = export_bundle(
        checkpoint or BUNDLED_CHECKPOINT,
        out,
        precision or default_precision(choice),
        data=None if data is None else WithColumn(data, column),
        max_batch=max_batch,
        name=name,
        backend=backend,
        device=choice,
    )
    manifest = exported.bundle.manifest
    wrote = f"Wrote {out}: {manifest.exits} segments and the full model in {manifest.precision}"
    if not (quantised := exported.quantised):
        echo(f"{wrote}, all within {manifest.tolerance:g} of PyTorch.")
    else:
        echo(f"{wrote}.")
        echo(f"Answers that match fp32, of {quantised.judged_on} images:")
        for number, (on_gpu, on_cpu) in enumerate(quantised.agreements, start=1):
            echo(
                f"  exit {number}: {on_gpu:.1%} with the GPU's graphs, {on_cpu:.1%} with the CPU's"
            )
    if manifest.precision == "int8-branches" and default_precision(choice) == "fp16":
        echo("Its full model is fp32, without tensor cores. On a GPU, --precision fp16 is faster.")
    if exported.backend == "tensorrt":
        echo("TensorRT engines for this GPU are built and checked.")
    else:
        echo("TensorRT engines will be built at first load, on a machine with TensorRT and a GPU.")
    echo(f"Next: dfbnet serve {out}")
