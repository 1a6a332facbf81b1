"""The presets of `dfbnet train --preset`. docs/training.md explains the choices."""

import tomllib
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.validation import first_problem
from dfbnet.models.networks.architecture import Architecture, Branch, Group
from dfbnet.models.training.presets.preset import Augmentation, Phase, Preset
from dfbnet.models.training.presets.published import CIFAR_PIXELS, PUBLISHED


def _groups(*widths: int, blocks: int) -> tuple[Group, ...]:
    return tuple(Group(channels=width, blocks=blocks) for width in widths)


def _paper(name: str, downsampling: Literal["conv", "pool"], dropout: float) -> Preset:
    """WRN-50-N6-k6, with side paths of 18 and 38 layers."""
    return Preset(
        name=name,
        architecture=Architecture(
            stem_channels=16,
            groups=_groups(96, 192, 384, 768, blocks=6),
            branches=(
                Branch(after_groups=0, groups=_groups(32, 64, 128, 256, blocks=2)),
                Branch(after_groups=1, groups=_groups(96, 192, 384, blocks=4)),
            ),
            preactivation=True,
            downsampling=downsampling,
            dropout=dropout,
        ),
        preprocessing=CIFAR_PIXELS.model_copy(update={"size": 56}),
        augmentation=Augmentation(shift=7, scale=1.25, aspect_ratio=4 / 3),
        phases=(
            Phase(trains="main stream", epochs=200, learning_rate=0.1),
            Phase(trains="all exits", epochs=100, learning_rate=0.02),
        ),
        optimiser="sgd",
        batch_size=128,
        weight_decay=5e-4,
    )


_CIFAR10 = Preset(
    name="cifar10",
    architecture=Architecture(
        stem_channels=32,
        stem_pool=True,
        groups=_groups(64, 128, 256, blocks=2),
        branches=(
            Branch(after_groups=0, groups=_groups(32, 64, 128, blocks=1)),
            Branch(after_groups=1, groups=_groups(64, 128, blocks=1)),
        ),
        downsampling="pool",
    ),
    preprocessing=CIFAR_PIXELS,
    augmentation=Augmentation(shift=2, scale=1.15, aspect_ratio=1.15, stretched_share=0.4),
    phases=(Phase(trains="all exits", epochs=14, learning_rate=0.06),),
    optimiser="muon",
    batch_size=200,
    label_smoothing=0.02,
    distillation=0.5,
)

# For `--start-from` a `cifar10` checkpoint, whose exit 1 already knows which images are hard.
_CIFAR10_REFINE = _CIFAR10.model_copy(
    update={
        "name": "cifar10-refine",
        "augmentation": _CIFAR10.augmentation.model_copy(update={"shift": 3, "cutout": 10}),
        "phases": (Phase(trains="all exits", epochs=40, learning_rate=0.03, warm_up=0.5),),
        "batch_size": 384,
        "hard_share": 1 / 3,
        "max_accuracy_loss": 0.001,
    }
)

PRESETS = {
    preset.name: preset
    for preset in (
        _CIFAR10,
        _CIFAR10_REFINE,
        _paper("paper-cifar10", downsampling="conv", dropout=0),
        _paper("paper-cifar100", downsampling="pool", dropout=0.3),
        *PUBLISHED,
    )
}


def find_preset(name: str) -> Preset:
    """One of ours by name, or a user's by the path of its TOML file."""
    return _read_preset(Path(name)) if name.lower().endswith(".toml") else _built_in(name)


def _built_in(name: object) -> Preset:
    if not isinstance(name, str) or name not in PRESETS:
        raise DfbnetError(
            f"there is no preset {name!r}; choose from {', '.join(PRESETS)}, or give a .toml file"
        )
    return PRESETS[name]


def _read_preset(path: Path) -> Preset:
    try:
        given = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise DfbnetError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise DfbnetError(f"{path} is not valid TOML: {error}") from error
    fields = _built_in(given.pop("base")).model_dump() if "base" in given else {}
    fields["name"] = path.stem
    for key, value in given.items():
        both_tables = isinstance(value, dict) and isinstance(fields.get(key), dict)
        fields[key] = fields[key] | value if both_tables else value
    try:
        return Preset.model_validate(fields)
    except ValidationError as error:
        raise DfbnetError(f"{path} is not a valid preset: {first_problem(error)}") from error
