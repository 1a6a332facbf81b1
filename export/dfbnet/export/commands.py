"""`export-engines`. torch is imported only once it runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer, echo

from dfbnet.engines.bundle.manifest import MAX_BATCH_LIMIT, Precision
from dfbnet.engines.cli.options import BackendOption, DeviceOption, parse_device
from dfbnet.engines.terminal import run_program
from dfbnet.export.bundled_model import default_precision
from dfbnet.models import BUNDLED_CHECKPOINT


def main() -> None:
    program = Typer(add_completion=False, pretty_exceptions_enable=False)
    program.command()(export_engines)
    run_program(program)


def export_engines(
    out: Annotated[Path, Option(help="The bundle folder to write, or to replace.")],
    checkpoint: Annotated[
        Path | None, Argument(help="By default, the bundled CIFAR-10 model.")
    ] = None,
    precision: Annotated[
        Precision | None, Option(help="By default fp16 with a GPU, fp32 without.")
    ] = None,
    data: Annotated[str | None, Option(help="For int8: images like those to be served.")] = None,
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
        data=data,
        max_batch=max_batch,
        name=name,
        backend=backend,
        device=place,
    )
    manifest = exported.bundle.manifest
    wrote = f"Wrote {out}: {manifest.exits} segments and the full model in {manifest.precision}"
    if not (quantised := exported.quantised):
        echo(f"{wrote}, all within {manifest.tolerance:g} of PyTorch.")
    else:
        echo(f"{wrote}.")
        echo(f"Answers that are as in fp32, of {quantised.judged_on} images:")
        for number, (on_gpu, on_cpu) in enumerate(quantised.agreements, start=1):
            echo(
                f"  exit {number}: {on_gpu:.1%} with the GPU's graphs, {on_cpu:.1%} with the CPU's"
            )
    if manifest.precision == "int8-branches" and default_precision(place) == "fp16":
        echo("Its full model is fp32, without tensor cores. On a GPU, --precision fp16 is faster.")
    if exported.backend == "tensorrt":
        echo("TensorRT engines for this GPU are built and checked.")
    else:
        echo("TensorRT engines will be built at first load, on a machine with TensorRT and a GPU.")
    echo(f"Next: dfbnet serve {out}")
