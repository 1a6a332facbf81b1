"""The pretrained networks that become exits, from the cheapest to the strongest.

All are under Apache-2.0. Each is pinned to a commit, since its weights end up in the user's bundle.
docs/method.md has each one's cost on a GPU, and the job that it wins.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import timm

from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer.candidates.adapting import smaller
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest, Pretrained
from dfbnet.models.loaders.timm_models import describe_timm

log = logging.getLogger(__name__)

# Beyond the first, a network is tried up to this share of the full model's multiply-adds. Small
# networks use a GPU less well, so that is about a quarter of its time.
_AFFORDABLE = 0.15
_SIZE = 224
# As shares of the input size of a network that the user names.
_RESOLUTIONS = (1, 5 / 7, 4 / 7, 3 / 7)


@dataclass(frozen=True)
class Rung:
    # timm's.
    name: str
    commit: str
    # In billions, at 224 pixels.
    multiply_adds: float
    # Whole numbers of a transformer's patches, or of a convolutional network's stride.
    sizes: tuple[int, ...] = (224, 160, 128, 96)


LADDER = (
    Rung(
        "mobilenetv4_conv_small.e2400_r224_in1k", "331fb803779522b685cf942e15f914fb6741c1eb", 0.19
    ),
    Rung("mobilenetv3_large_100.ra_in1k", "96f46a1c52932f27492dff66c72378eb99b443a7", 0.23),
    Rung(
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106",
        1.26,
        (224, 160),
    ),
    Rung(
        "vit_small_patch14_dinov2.lvd142m",
        "4610ca143709d58a633b6397a74412c2c3842454",
        6.1,
        (224, 154, 112),
    ),
    Rung(
        "vit_base_patch14_dinov2.lvd142m",
        "4685c99dabffe5affac90bd99dbffd25801ae58d",
        23,
        (224, 154),
    ),
)


@dataclass(frozen=True)
class SmallNetwork:
    pretrained: Pretrained
    # The input sizes to try, from the largest.
    sizes: tuple[tuple[int, int], ...]


def load_small_networks(names: Sequence[str] | None, model_work: float) -> list[SmallNetwork]:
    """The named networks, or the rungs that suit a model of `model_work` multiply-adds.

    A named network must load. A rung that does not is skipped.
    """
    if names:
        return [_as_named(load_model(ModelRequest(name))) for name in names]
    found, missing = [], []
    for rung in LADDER:
        sizes = tuple(
            (size, size)
            for size in rung.sizes
            if rung is LADDER[0]
            or 1e9 * rung.multiply_adds * (size / _SIZE) ** 2 <= _AFFORDABLE * model_work
        )
        try:
            if sizes:
                found.append(SmallNetwork(_download(rung), sizes))
        except DfbnetError as error:
            missing.append(rung.name)
            reason = error
    # Fewer candidates can cost only speed: whichever exits are chosen, the proof is the same.
    if missing:
        log.warning(
            "The Hugging Face hub did not give %s, so branches are made of %s, and may save less. "
            "--branch-from takes a folder. The cause: %s",
            *(", ".join(missing), "the others" if found else "the model itself", reason),
        )
    return found


def _as_named(pretrained: Pretrained) -> SmallNetwork:
    sizes = (smaller(pretrained.preprocessing.cut, share) for share in _RESOLUTIONS)
    return SmallNetwork(pretrained, tuple(dict.fromkeys(sizes)))


def _download(rung: Rung) -> Pretrained:
    def load(request: ModelRequest) -> Pretrained:
        # DINOv2 was published for 518 pixels.
        size = {"img_size": _SIZE} if rung.name.startswith("vit_") else {}
        network = timm.create_model(request.name, pretrained=True, **size)  # type: ignore[arg-type]
        return describe_timm(rung.name, network.eval(), PreprocessingOptions())

    return load_model(ModelRequest(f"hf-hub:timm/{rung.name}@{rung.commit}"), load)
