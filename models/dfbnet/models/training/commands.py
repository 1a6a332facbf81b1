"""`dfbnet train`. torch is imported only once it runs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dfbnet.models.training.presets.catalogue import PRESETS, find_preset


def train(
    preset: Annotated[str, Option(help=f"A .toml file, or one of {', '.join(PRESETS)}.")],
    data: Annotated[Path, Option(help="A folder per class, or a folder with train/ in it.")],
    out: Annotated[Path, Option(help="The checkpoint to write.")],
    epochs: Annotated[int | None, Option(min=1, help="In all, in place of the preset's.")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry on from the last whole epoch.")] = False,
    start_from: Annotated[
        Path | None, Option(help="A checkpoint of the same network and classes to train further.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=0, help="Processes that decode. By default up to 8 per GPU.")
    ] = None,
    mixed_precision: Annotated[bool | None, Option(help="By default, on with a GPU.")] = None,
) -> None:
    """Train a branchy network, and choose its default thresholds on held-out images."""
    chosen = find_preset(preset)
    chosen = chosen.with_epochs(epochs or chosen.epochs)

    from dfbnet.models.training import process_settings, run, trainer

    process_settings.tune_process()
    hardware = trainer.Hardware(workers, mixed_precision)
    run.train(chosen, data, out, resume, hardware, start_from)
