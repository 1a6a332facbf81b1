"""Random views of a batch of images: crops and flips."""

import torch
from torch import Tensor
from torch.nn import functional

_ASPECT = 0.15


def random_pixel_views(pixels: Tensor, closest: float) -> Tensor:
    """From and to uint8 NHWC, which is what a back end takes."""
    views = random_views(pixels.permute(0, 3, 1, 2).float(), closest)
    return views.permute(0, 2, 3, 1).round().byte()


def random_views(images: Tensor, closest: float) -> Tensor:
    """Each is a crop whose sides are from `closest` to all of the image's; half are mirrored."""

    def uniform(low: float, high: float, columns: int) -> Tensor:
        return images.new_empty(len(images), columns).uniform_(low, high)

    sides = (uniform(closest, 1, 1) * uniform(1 - _ASPECT, 1 + _ASPECT, 2)).clamp(max=1)
    centres = (1 - sides) * uniform(-1, 1, 2)
    sides[:, :1] *= torch.where(uniform(0, 1, 1) < 0.5, -1, 1)
    crops = torch.cat([sides.diag_embed(), centres[:, :, None]], dim=2)
    grid = functional.affine_grid(crops, list(images.shape), align_corners=False)
    views = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return views.contiguous(memory_format=torch.channels_last)
