"""`dfbnet train`. torch is imported only once it runs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dfbnet.engines.allocator import keep_freed_memory
from dfbnet.engines.cli.options import SOURCE_HELP, ColumnOption
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.sources.listing import WithColumn
from dfbnet.models.training.presets.catalogue import PRESETS, find_preset


def train(
    preset: Annotated[
        str,
        Option(
            help="The network and its training schedule: a .toml file of your own, or one of "
            f"{', '.join(PRESETS)}.",
            metavar="NAME|FILE",
        ),
    ],
    data: Annotated[
        str,
        Option(
            help="The training images, in one subfolder per class or with a label column. Splits "
            f"named test or val are left out. A tenth is held out. {SOURCE_HELP}",
            metavar="SOURCE",
        ),
    ],
    out: Annotated[Path, Option(help="The .safetensors checkpoint to write.", metavar="FILE")],
    epochs: Annotated[
        int | None,
        Option(
            min=1, help="The total number of epochs, over all phases. By default, the preset's."
        ),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue an interrupted run from its last complete epoch.")
    ] = False,
    start_from: Annotated[
        Path | None,
        Option(
            help="Start from the weights of this checkpoint, which has the same network and "
            "classes.",
            metavar="FILE",
        ),
    ] = None,
    column: ColumnOption = None,
    workers: Annotated[
        int | None,
        Panel.HARDWARE.option(
            "Processes that decode images, for each GPU. By default up to 8, and 0 on a CPU.", min=0
        ),
    ] = None,
    mixed_precision: Annotated[
        bool | None,
        Panel.HARDWARE.option("Train in bf16, or fp16 on older GPUs. By default, on with a GPU."),
    ] = None,
) -> None:
    """Train an early-exit network from scratch on labelled images, and write a checkpoint.

    Its default thresholds are chosen on held-out images. Follow it with export-engines.
    """
    chosen = find_preset(preset)
    chosen = chosen.with_epochs(epochs or chosen.epochs)

    import torch

    from dfbnet.models.training import run, trainer

    # These last for the whole process, so only a command may set them.
    torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)
    keep_freed_memory()
    hardware = trainer.Hardware(workers, mixed_precision)
    run.train(chosen, WithColumn(data, column), out, resume, hardware, start_from)
