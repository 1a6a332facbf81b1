"""The flags that `optimize` and `attach` share."""

from pathlib import Path
from typing import Annotated, Any, TypeAlias

from typer import Argument, Option

from dfbnet.engines.bundle import card
from dfbnet.engines.bundle.manifest import MAX_BATCH_LIMIT


def _of_the_model(*names: str, text: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Your model")


def _of_the_recipe(*names: str, text: str, **limits: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="If not as the model's recipe says", **limits)


Model: TypeAlias = Annotated[
    str,
    Argument(
        help="A timm or torchvision name; a timm or transformers hub name or folder; or an .onnx, "
        ".pt2 or TorchScript file."
    ),
]
Data: TypeAlias = Annotated[Path, Option(help="Images like those that will be served. No labels.")]
Weights: TypeAlias = Annotated[Path | None, _of_the_model(text="Safetensors, or a state dict.")]
Ema: TypeAlias = Annotated[bool, _of_the_model(text="Prefer the EMA weights in --weights.")]
Labels: TypeAlias = Annotated[Path | None, _of_the_model(text="One per line, or JSON.")]
Expect: TypeAlias = Annotated[
    Path | None, _of_the_model(text="A CSV file of file,label from your own pipeline, to check by.")
]
BranchFrom: TypeAlias = Annotated[
    list[str] | None,
    Option(
        help="A small model to make branches of, in place of the usual ones. It can be repeated."
    ),
]
Epochs: TypeAlias = Annotated[int, Option(min=1, help="For branches that start from nothing.")]
BatchSize: TypeAlias = Annotated[
    int | None,
    Option(min=1, max=MAX_BATCH_LIMIT, help="To time at. By default 32 on a GPU, and 1 on a CPU."),
]
KeepScores: TypeAlias = Annotated[
    Path | None, Option(help="A folder to keep the scores in, for a run with other flags.")
]

Size: TypeAlias = Annotated[int | None, _of_the_recipe(text="The height of the crop.", min=1)]
Width: TypeAlias = Annotated[int | None, _of_the_recipe(text="If it is not square.", min=1)]
Resize: TypeAlias = Annotated[
    int | None, _of_the_recipe(text="The shorter side before the crop.", min=1)
]
Squash: TypeAlias = Annotated[
    bool | None,
    _of_the_recipe("--squash/--crop", text="Scale both sides, as Resize((224, 224)) does."),
]
Interpolation: TypeAlias = Annotated[
    card.Interpolation | None, _of_the_recipe(text="To resize by.")
]
CropRounding: TypeAlias = Annotated[
    card.CropRounding | None, _of_the_recipe(text="Of an odd margin. transformers rounds down.")
]
Levels: TypeAlias = Annotated[
    tuple[float, float, float] | None, _of_the_recipe(text="Of R, G, B in 0..1.")
]
Channels: TypeAlias = Annotated[card.Channels | None, _of_the_recipe(text="What the model takes.")]
