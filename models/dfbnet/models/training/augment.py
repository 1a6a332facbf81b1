"""Flips, shifts, scale and aspect ratio as one resampling of a whole batch, and then cutout."""

import torch
from torch import Tensor
from torch.nn import functional

from dfbnet.models.training.presets.preset import Augmentation

_GREY = 127.5


def augment(pixels: Tensor, flipped: Tensor, augmentation: Augmentation) -> Tensor:
    """uint8 NHWC to float NHWC, still in 0..255."""
    count, size = pixels.shape[:2]
    stretched = torch.rand(count) < augmentation.stretched_share
    scale = augmentation.scale ** ((2 * torch.rand(count) - 1) * stretched)
    aspect = augmentation.aspect_ratio ** ((torch.rand(count) - 0.5) * stretched)

    transform = torch.zeros(count, 2, 3)
    transform[:, 0, 0] = scale * aspect * torch.where(flipped, -1, 1)
    transform[:, 1, 1] = scale / aspect
    # Whole pixels, so that an image that is not stretched is not blurred either.
    transform[:, :, 2] = (
        torch.randint(-augmentation.shift, augmentation.shift + 1, (count, 2)) * 2 / size
    )

    images = pixels.permute(0, 3, 1, 2).float()
    grid = functional.affine_grid(
        transform.to(pixels.device), list(images.shape), align_corners=False
    )
    moved = functional.grid_sample(
        images, grid, mode="bicubic", padding_mode="reflection", align_corners=False
    )
    moved = moved.clamp_(0, 255).permute(0, 2, 3, 1).contiguous()
    return _cut_out(moved, augmentation.cutout) if augmentation.cutout else moved


def _cut_out(images: Tensor, side: int) -> Tensor:
    """A square may hang over the edge, so every pixel is as likely to be hidden."""
    count, size = images.shape[:2]
    offsets = torch.arange(size) - torch.randint(1 - side, size, (2, count, 1))
    rows, columns = ((offsets >= 0) & (offsets < side)).to(images.device)
    return images.masked_fill_(rows[:, :, None, None] & columns[:, None, :, None], _GREY)
