"""A trunk cut into stages, with an exit at the end of each."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dfbnet.engines.bundle.model_metadata import Preprocessing


class Normalise(nn.Module):
    """NHWC pixels in 0..255 to normalised NCHW."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        # For a whole row of pixels: ONNX Runtime is ten times slower on three numbers at a time.
        _, width, channels = preprocessing.shape
        mean = torch.tensor([preprocessing.mean[:channels]] * width)
        std = torch.tensor([preprocessing.std[:channels]] * width)
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self._is_bgr = preprocessing.channels == "bgr"

    def forward(self, pixels: Tensor) -> Tensor:
        # The cast comes first: TensorRT lets a uint8 input feed nothing else.
        images = (pixels.to(self.scale.dtype) * self.scale + self.shift).permute(0, 3, 1, 2)
        return images.flip(1) if self._is_bgr else images

    def extra_repr(self) -> str:
        """Kept scores are keyed by a network's `repr` and weights, and no weight shows this."""
        return "bgr" if self._is_bgr else ""


class BranchyNetwork(nn.Module):
    """`heads[s]` turns the output of `stages[s]` into logits. The last is the full model's."""

    def __init__(
        self, stages: Sequence[nn.Module], heads: Sequence[nn.Module], preprocessing: Preprocessing
    ) -> None:
        super().__init__()
        self.normalise = Normalise(preprocessing)
        self.stages = nn.ModuleList(stages)
        self.heads = nn.ModuleList(heads)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The logits of every exit."""
        features = self.normalise(pixels)
        logits = []
        for stage, head in zip(self.stages, self.heads, strict=True):
            features = stage(features)
            logits.append(head(features))
        return logits

    def path(self, exit_index: int) -> nn.Sequential:
        """From pixels to one exit's logits, without the others. `path(-1)` is the full model."""
        last = range(len(self.heads))[exit_index]
        return nn.Sequential(self.normalise, *list(self.stages)[: last + 1], self.heads[last])

    def last_layers(self) -> list[nn.Linear]:
        """The layer that gives the logits, for each exit."""
        return [
            [layer for layer in head.modules() if isinstance(layer, nn.Linear)][-1]
            for head in self.heads
        ]
