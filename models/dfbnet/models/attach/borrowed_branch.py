"""Branches that borrow a pretrained network, and show it the image at a lower resolution.

Its layers stay frozen, and only the classifier is fitted to the main stream's logits, by ridge
regression. That needs few images. It also keeps what the network knows of classes that are not
among them, so that it seldom takes such a photo for one of those that are.
"""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.models.attach.candidate import BranchCandidate
from dfbnet.models.attach.teacher import Teacher
from dfbnet.models.dataset import Images
from dfbnet.models.sources.pretrained import Pretrained
from dfbnet.models.tracing.capture import capture

log = logging.getLogger(__name__)

# Of the network's own size: 96, 128, 160 and 224 pixels for most.
_RESOLUTIONS = (3 / 7, 4 / 7, 5 / 7, 1)
# A branch that costs more than this share of the main stream can hardly win.
_MAX_COST = 0.35
# Cut from each side at a lower resolution, which keeps objects nearer to the size that was learnt.
_MARGIN = 1 / 14
_RIDGE = 0.5
_FOLDS = 5


class View(nn.Module):
    """From the main stream's input to the borrowed network's."""

    scale: Tensor
    shift: Tensor

    def __init__(self, main: Preprocessing, own: Preprocessing, size: int) -> None:
        super().__init__()
        self._size = size
        margin = round(main.size * _MARGIN) if size < own.size else 0
        self._kept = slice(margin, main.size - margin)
        mean, std, own_mean, own_std = (
            torch.tensor(values).view(1, 3, 1, 1)
            for values in (main.mean, main.std, own.mean, own.std)
        )
        self.register_buffer("scale", std / own_std)
        self.register_buffer("shift", (mean - own_mean) / own_std)

    def forward(self, image: Tensor) -> Tensor:
        # TensorRT cannot resize with antialiasing.
        kept = image[:, :, self._kept, self._kept]
        return functional.interpolate(kept, self._size, mode="bilinear") * self.scale + self.shift


@dataclass(frozen=True)
class Backbone:
    description: str
    cost: float
    body: nn.Module
    # The network's own last layer, where it has one for as many classes as the main stream.
    own_classifier: tuple[Tensor, Tensor] | None


def backbones(teacher: Teacher, source: Pretrained) -> list[Backbone]:
    """At each resolution that is cheap enough, or else at the cheapest that it takes."""
    found: list[Backbone] = []
    native = source.preprocessing.size
    # Networks halve the map five times, and a size in between would pay for padding.
    unit = 32 if native >= 160 else 4
    for size in sorted({max(unit, round(native * share / unit) * unit) for share in _RESOLUTIONS}):
        try:
            backbone = _backbone(teacher, source, size)
        except DfbnetError as error:
            log.debug("Not at %d pixels: %s", size, error)
            continue
        if found and backbone.cost > _MAX_COST:
            break
        found.append(backbone)
    return found or [_backbone(teacher, source, native)]


@torch.no_grad()
def borrowed_options(
    teacher: Teacher, backbones: list[Backbone], images: Images, targets: Tensor
) -> list[BranchCandidate]:
    features: list[list[Tensor]] = [[] for _ in backbones]
    for batch in teacher.every_input(images, "Running the branches"):
        for backbone, found in zip(backbones, features, strict=True):
            found.append(torch.stack([backbone.body(batch), backbone.body(batch.flip(3))]).cpu())
    return [
        _fit_option(backbone, torch.cat(found, dim=1), targets)
        for backbone, found in zip(backbones, features, strict=True)
    ]


def _backbone(teacher: Teacher, source: Pretrained, size: int) -> Backbone:
    view = View(teacher.preprocessing, source.preprocessing, size)
    body = capture(nn.Sequential(view, source.network), teacher.example, source.name)
    last, own_classifier = body.program.steps[-1], None
    if (
        last.operator == "aten.linear.default"
        and len(body.program.steps) - 1 in body.program.narrows()
    ):
        classifier = body.part(len(body.program.steps) - 1)
        body = body.part(0, -1)
        # An affine map is given by what it does to nothing and to each unit vector.
        width = body(teacher.example).shape[1]
        bias = classifier(torch.zeros(1, width))[0]
        if len(bias) == teacher.classes:
            own_classifier = (classifier(torch.eye(width)) - bias, bias)
    teacher.place(body)
    (cost,) = teacher.shares_of_time([body])
    return Backbone(f"{source.name} at {size} pixels", cost, body, own_classifier)


def _fit_option(backbone: Backbone, features: Tensor, targets: Tensor) -> BranchCandidate:
    """`features` has the shape (views, images, width). Each image is held out in turn."""
    held_out = torch.empty_like(targets)
    for fold in range(_FOLDS):
        rows = torch.arange(len(targets)) % _FOLDS == fold
        classifier = _regress(features[:, ~rows], targets[~rows], backbone.own_classifier)
        held_out[rows] = classifier(features[0, rows])
    classifier = _regress(features, targets, backbone.own_classifier)
    return BranchCandidate(
        backbone.description, 0, 0, backbone.cost, backbone.body, classifier, held_out
    )


def _regress(features: Tensor, targets: Tensor, prior: tuple[Tensor, Tensor] | None) -> nn.Linear:
    def centred(values: Tensor) -> Tensor:
        """Softmax ignores what all classes share."""
        return values.double() - values.double().mean(dim=-1, keepdim=True)

    inputs, wanted = features.flatten(0, 1).double(), centred(targets).repeat(len(features), 1)
    classifier = nn.Linear(inputs.shape[1], wanted.shape[1])
    weight, bias = inputs.new_zeros(classifier.weight.T.shape), inputs.new_zeros(wanted.shape[1])
    if prior:
        # Trusted as far as it explains the main stream: not at all, if its classes are others.
        weight, bias = map(centred, prior)
        said = inputs @ weight + bias
        trust = (said * wanted).sum() / said.square().sum().clamp(min=1e-12)
        weight, bias, wanted = trust * weight, trust * bias, wanted - trust * said
    mean = inputs.mean(dim=0)
    gram = (inputs - mean).T @ (inputs - mean)
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
    correction = torch.linalg.solve(gram, (inputs - mean).T @ wanted)
    classifier.weight.copy_((weight + correction).T)
    classifier.bias.copy_(bias + wanted.mean(dim=0) - mean @ correction)
    return classifier
