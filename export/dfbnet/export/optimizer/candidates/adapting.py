"""Makes a body of a whole classifier, by adapting its input and removing its head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.pretrained import Pretrained
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.interpreter import Interpreter

# Cropped from each side at a lower resolution, to keep objects nearer to their size in training.
_MARGIN = 1 / 14


class InputAdapter(nn.Module):
    """From the full model's input to another network's."""

    scale: Tensor
    shift: Tensor

    def __init__(self, full: Preprocessing, own: Preprocessing, size: tuple[int, int]) -> None:
        super().__init__()
        self._size = size
        margins = [round(side * _MARGIN) if size < own.cut else 0 for side in full.cut]
        self._kept = [slice(m, side - m) for m, side in zip(margins, full.cut, strict=True)]
        self._channels = full.channels, own.channels
        mean, std = (
            torch.tensor(v[: full.shape[2]]).view(1, -1, 1, 1) for v in (full.mean, full.std)
        )
        own_mean, own_std = (
            torch.tensor(v[: own.shape[2]]).view(1, -1, 1, 1) for v in (own.mean, own.std)
        )
        self._is_same_scale = (full.mean, full.std, full.shape[2]) == (
            own.mean,
            own.std,
            own.shape[2],
        )
        self.register_buffer("scale", std / own_std)
        self.register_buffer("shift", (mean - own_mean) / own_std)

    def forward(self, image: Tensor) -> Tensor:
        given, wanted = self._channels
        image = image[:, :, self._kept[0], self._kept[1]]
        if image.shape[2:] != self._size:
            # TensorRT cannot resize with antialiasing.
            image = functional.interpolate(image, self._size, mode="bilinear")
        image = image.flip(1) if given == "bgr" else image
        image = image if self._is_same_scale else image * self.scale + self.shift
        if wanted == "grey":
            return image.mean(dim=1, keepdim=True)
        return image.flip(1) if wanted == "bgr" else image


def smaller(size: tuple[int, int], share: float) -> tuple[int, int]:
    # Networks halve the map five times, and a size in between would pay for padding.
    unit = 32 if min(size) >= 160 else 4
    height, width = (max(unit, round(side * share / unit) * unit) for side in size)
    return size if share == 1 else (height, width)


def at_size(teacher: Teacher, pretrained: Pretrained, size: tuple[int, int]) -> Interpreter:
    network = pretrained.network
    if pretrained.at_size and size != pretrained.preprocessing.cut:
        network = pretrained.at_size(size)
    view = InputAdapter(teacher.preprocessing, pretrained.preprocessing, size)
    return capture(nn.Sequential(view, network), teacher.example, pretrained.name)


@torch.no_grad()
def split_off_head(teacher: Teacher, network: Interpreter) -> tuple[Interpreter, nn.Module | None]:
    """The network up to its last linear layer, and that layer if it suits the full model."""
    program = network.program
    last = len(program.steps) - 1
    output = network(teacher.example)
    fits = output.shape[1:] == (teacher.classes,)
    if program.steps[last].operator != "aten.linear.default" or last not in program.bottlenecks():
        if output.ndim != 2:
            raise DfbnetError(f"a branch must be a classifier, but gives {tuple(output.shape[1:])}")
        return network, nn.Identity() if fits else None
    features, classifier = network.part(0, last), network.part(last)
    if not fits:
        return features, None
    # An affine map is given by what it does to zero and to each unit vector.
    width = features(teacher.example).shape[1]
    head = nn.utils.skip_init(nn.Linear, width, teacher.classes).requires_grad_(False)
    head.bias.copy_(classifier(torch.zeros(1, width))[0])
    head.weight.copy_((classifier(torch.eye(width)) - head.bias).T)
    return features, head
