"""The real jobs of docs/results.md: the plans that were chosen on a CPU, and each exit's share."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Network:
    # As timm calls it.
    name: str
    size: int = 224
    int8: bool = False

    def __str__(self) -> str:
        return f"{self.name} at {self.size}" + " in int8" * self.int8


@dataclass(frozen=True)
class Workload:
    job: str
    model: Network
    # Each branch forks at the pixels, and answers this share of the images.
    branches: tuple[tuple[Network, float], ...]

    @property
    def exit_ratios(self) -> tuple[float, ...]:
        shares = [share for _, share in self.branches]
        return (*shares, round(1 - sum(shares), 6))

    def without_int8(self) -> Self:
        """The model's int8 copy would be the model again, so its images go on to that."""
        floats = ((replace(network, int8=False), share) for network, share in self.branches)
        return replace(self, branches=tuple(item for item in floats if item[0] != self.model))


_MOBILENET_V4, _MOBILENET_V3 = "mobilenetv4_conv_small", "mobilenetv3_large_100"
_EFFICIENTNET, _RESNET_18 = "efficientnet_b0", "resnet18"
_VIT, _RESNET_50, _DENSENET = "vit_base_patch16_224", "resnet50", "densenet121"

WORKLOADS = (
    Workload(
        "scenes",
        Network(_VIT),
        (
            (Network(_MOBILENET_V3), 0.675),
            (Network(_EFFICIENTNET), 0.115),
            (Network(_VIT, int8=True), 0.205),
        ),
    ),
    Workload(
        "imagenet",
        Network(_RESNET_50),
        ((Network(_MOBILENET_V3, 160), 0.57), (Network(_RESNET_50, int8=True), 0.27)),
    ),
    Workload(
        "imagenet",
        Network(_VIT),
        ((Network(_EFFICIENTNET), 0.69), (Network(_VIT, int8=True), 0.28)),
    ),
    Workload(
        "grocery",
        Network(_RESNET_50),
        ((Network(_MOBILENET_V4), 0.37), (Network(_RESNET_50, int8=True), 0.42)),
    ),
    Workload("imagenet", Network(_DENSENET), ((Network(_MOBILENET_V3), 0.69),)),
)

# What the search makes branches of, and the models beside them.
CANDIDATES = (
    *(
        Network(name, size)
        for name in (_MOBILENET_V4, _MOBILENET_V3, _EFFICIENTNET, _RESNET_18, _RESNET_50, _VIT)
        for size in (224, 160)
    ),
    Network(_DENSENET),
    *(Network(name, int8=True) for name in (_RESNET_18, _RESNET_50, _VIT)),
)
