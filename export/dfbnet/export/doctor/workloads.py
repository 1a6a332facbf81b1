"""The networks that `--bench` times when it is given no bundle."""

from dataclasses import dataclass

from dfbnet.engines.bundle.model_metadata import Preprocessing


@dataclass(frozen=True)
class Network:
    # timm's name for it.
    name: str
    size: int = 224
    int8: bool = False

    def __str__(self) -> str:
        return f"{self.name} at {self.size}" + " in int8" * self.int8


_MOBILENET_V4, _MOBILENET_V3 = "mobilenetv4_conv_small", "mobilenetv3_large_100"
_VIT_TINY, _RESNET_18 = "vit_tiny_patch16_224", "resnet18"
_DINOV2_SMALL, _DINOV2_BASE = "vit_small_patch14_dinov2", "vit_base_patch14_dinov2"
_VIT, _RESNET_50, _DENSENET = "vit_base_patch16_224", "resnet50", "densenet121"

PREPROCESSING = Preprocessing(size=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

# The first exit that `optimize` chose for ResNet-50 on ImageNet, and its early-exit rate.
MODEL, BRANCH, EARLY_EXIT_RATE = Network(_RESNET_50), Network(_MOBILENET_V3, 160), 0.57

_SMALL = (_MOBILENET_V4, _MOBILENET_V3, _VIT_TINY)
# The first is the baseline. A forecast can do without the last ones, if the time runs out.
CANDIDATES = (
    *map(Network, (_RESNET_50, *_SMALL, _DINOV2_SMALL, _VIT)),
    *(Network(name, 160) for name in _SMALL),
    Network(_DINOV2_SMALL, 112),
    *map(Network, (_DINOV2_BASE, _DENSENET)),
    *(Network(name, 160) for name in (_RESNET_50, _VIT)),
    *(Network(name, int8=True) for name in (_DINOV2_SMALL, _RESNET_50, _VIT)),
    Network("vit_large_patch14_clip_224"),
)

# The model and the small network of a short `optimize`. A CPU has no time for a larger model.
TO_OPTIMIZE_ON_GPU = Network(_RESNET_50), Network(_MOBILENET_V4)
TO_OPTIMIZE_ON_CPU = Network(_RESNET_18, 128), Network("test_convnext", 160)
