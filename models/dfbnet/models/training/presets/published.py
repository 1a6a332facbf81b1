"""The published ResNets and DenseNets, each with two branches and its paper's settings."""

from collections.abc import Sequence
from typing import Any

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.models.networks.architecture import Architecture, Branch, Group
from dfbnet.models.training.presets.preset import Augmentation, Phase, Preset

CIFAR_PIXELS = Preprocessing(size=32, mean=(0.491, 0.482, 0.447), std=(0.247, 0.243, 0.262))
IMAGENET_PIXELS = Preprocessing(
    size=224, resize=256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)


def _design(widths: Sequence[int], blocks: Sequence[int], **style: Any) -> Architecture:
    """A branch after the stem and one after the first group, with a sixth and a third as many
    blocks. A shallow residual network has few to spare, so its branches are narrower too."""

    def groups(start: int, fewer: int, narrower: int) -> tuple[Group, ...]:
        return tuple(
            Group(channels=width // narrower, blocks=max(1, count // fewer))
            for width, count in zip(widths[start:], blocks[start:], strict=True)
        )

    shallow = style.get("family") != "dense" and max(blocks) <= 6
    branches = (
        Branch(after_groups=0, groups=groups(0, fewer=6, narrower=2 if shallow else 1)),
        Branch(after_groups=1, groups=groups(1, fewer=3, narrower=2 if shallow else 1)),
    )
    return Architecture(groups=groups(0, 1, 1), branches=branches, **style)


def _preset(
    name: str, design: Architecture, epochs: int, batch_size: int, weight_decay: float = 1e-4
) -> Preset:
    large = design.large_stem
    return Preset(
        name=name,
        architecture=design,
        preprocessing=IMAGENET_PIXELS if large else CIFAR_PIXELS,
        augmentation=Augmentation(shift=28 if large else 4, scale=1.25, aspect_ratio=4 / 3),
        phases=(
            Phase(trains="main stream", epochs=epochs, learning_rate=0.1, decay="steps", warm_up=1),
            Phase(trains="all exits", epochs=epochs // 2, learning_rate=0.02),
        ),
        optimiser="sgd",
        batch_size=batch_size,
        weight_decay=weight_decay,
    )


def _cifar_resnet(depth: int, bottleneck: bool) -> Preset:
    """The published bottleneck ones are those with pre-activation."""
    widths, layers = ((64, 128, 256), 3) if bottleneck else ((16, 32, 64), 2)
    blocks = [(depth - 2) // (3 * layers)] * 3
    design = _design(
        widths, blocks, stem_channels=16, bottleneck=bottleneck, preactivation=bottleneck
    )
    return _preset(f"{'preact-' if bottleneck else ''}resnet-{depth}", design, 164, 128)


def _wide_resnet(depth: int, k: int) -> Preset:
    blocks = [(depth - 4) // 6] * 3
    design = _design((16 * k, 32 * k, 64 * k), blocks, stem_channels=16, preactivation=True)
    return _preset(f"wrn-{depth}-{k}", design, 200, 128, weight_decay=5e-4)


def _cifar_densenet(depth: int, k: int, bc: bool) -> Preset:
    design = _design(
        [k] * 3,
        [(depth - 4) // (6 if bc else 3)] * 3,
        family="dense",
        stem_channels=2 * k if bc else 16,
        bottleneck=bc,
        compression=0.5 if bc else 1,
    )
    return _preset(f"densenet-{'bc-' if bc else ''}{depth}-{k}", design, 300, 64)


def _imagenet_resnet(depth: int, bottleneck: bool) -> Preset:
    widths = [width * (4 if bottleneck else 1) for width in (64, 128, 256, 512)]
    design = _design(widths, (3, 4, 6, 3), stem_channels=64, large_stem=True, bottleneck=bottleneck)
    return _preset(f"resnet-{depth}", design, 90, 256)


def _imagenet_densenet(*blocks: int, depth: int) -> Preset:
    design = _design(
        [32] * 4,
        blocks,
        family="dense",
        stem_channels=64,
        large_stem=True,
        bottleneck=True,
        compression=0.5,
    )
    return _preset(f"densenet-{depth}", design, 90, 256)


PUBLISHED = (
    _cifar_resnet(110, bottleneck=False),
    _cifar_resnet(164, bottleneck=True),
    _cifar_resnet(1001, bottleneck=True),
    _wide_resnet(16, k=8),
    _wide_resnet(28, k=10),
    _cifar_densenet(40, k=12, bc=False),
    _cifar_densenet(100, k=12, bc=False),
    _cifar_densenet(100, k=24, bc=False),
    _cifar_densenet(100, k=12, bc=True),
    _cifar_densenet(250, k=24, bc=True),
    _cifar_densenet(190, k=40, bc=True),
    _imagenet_resnet(34, bottleneck=False),
    _imagenet_resnet(50, bottleneck=True),
    _imagenet_densenet(6, 12, 24, 16, depth=121),
    _imagenet_densenet(6, 12, 32, 32, depth=169),
    _imagenet_densenet(6, 12, 48, 32, depth=201),
    _imagenet_densenet(6, 12, 64, 48, depth=264),
)
