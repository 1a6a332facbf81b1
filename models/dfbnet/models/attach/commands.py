"""`dfbnet attach`. torch is imported only once it runs."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from dfbnet.engines.bundle.card import Interpolation
from dfbnet.engines.errors import DfbnetError

log = logging.getLogger(__name__)


def _override(description: str, **limits: Any) -> Any:
    return Option(help=description, rich_help_panel="If not as the model's recipe says", **limits)


def attach(
    model: Annotated[
        str, Argument(help="Such as timm/resnet50.a1_in1k, torchvision/resnet50 or a timm folder.")
    ],
    data: Annotated[Path, Option(help="Images like those that will be served. No labels.")],
    out: Annotated[Path, Option(help="The checkpoint to write.")],
    weights: Annotated[Path | None, Option(help="Your own: safetensors, or a state dict.")] = None,
    labels: Annotated[Path | None, Option(help="A text file with one label per line.")] = None,
    branch_from: Annotated[
        str | None, Option(help="A small pretrained model to make the branch of.")
    ] = None,
    epochs: Annotated[int, Option(min=1, help="For branches that start from nothing.")] = 12,
    size: Annotated[int | None, _override("The side of the crop, in pixels.", min=1)] = None,
    resize: Annotated[int | None, _override("The shorter side before the crop.", min=1)] = None,
    interpolation: Annotated[Interpolation | None, _override("How to resize.")] = None,
    mean: Annotated[tuple[float, float, float] | None, _override("Of R, G, B in 0..1.")] = None,
    std: Annotated[tuple[float, float, float] | None, _override("Of R, G, B in 0..1.")] = None,
) -> None:
    """Add early exits to a pretrained classifier, which stays as it is and is the last exit."""
    from dfbnet.models.attach.pipeline import attach_exits
    from dfbnet.models.attach.summary import summarise
    from dfbnet.models.checkpoint import prepare_to_write
    from dfbnet.models.sources.pretrained import load_pretrained
    from dfbnet.models.training.process_settings import tune_process

    tune_process()
    prepare_to_write(out)
    if weights and out.resolve() == weights.resolve():
        raise DfbnetError("--out is the --weights file, which would be lost; choose another")
    main = load_pretrained(model, weights).with_preprocessing(
        size=size, resize=resize, interpolation=interpolation, mean=mean, std=std
    )
    log.info("Preprocessing: %s", main.preprocessing)
    small = load_pretrained(branch_from) if branch_from else None
    attached = attach_exits(main, data, labels, small, epochs)
    attached.checkpoint.save(out)
    echo(summarise(attached, data, out))
