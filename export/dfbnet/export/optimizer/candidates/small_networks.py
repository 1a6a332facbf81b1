"""Small pretrained networks, which fork at the pixels: frozen, and the best one fine-tuned."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer.candidates.adapting import at_size, smaller, split_off_head
from dfbnet.export.optimizer.candidates.distillation import distil
from dfbnet.export.optimizer.candidates.kind import (
    MANY_IMAGES,
    TOO_EXPENSIVE,
    Body,
    Candidate,
    Kind,
    PricedBody,
    TrainingSplit,
)
from dfbnet.export.optimizer.candidates.pooled_layers import with_pooled_layers
from dfbnet.export.optimizer.candidates.student import Student
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.pretrained import ModelRequest, Pretrained
from dfbnet.models.loaders.timm_models import load_timm
from dfbnet.models.tracing.interpreter import Interpreter, uses_onnx

log = logging.getLogger(__name__)

# All Apache-2.0. Depthwise convolutions gain less on a GPU, so a plain network is among them.
# Each is pinned to a commit, since its weights end up in the user's bundle.
SMALL_NETWORKS = (
    "timm/mobilenetv4_conv_small.e2400_r224_in1k@331fb803779522b685cf942e15f914fb6741c1eb",
    "timm/mobilenetv3_large_100.ra_in1k@96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/efficientnet_b0.ra_in1k@1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf",
)
# As shares of a network's input size: 224, 160, 128 and 96 pixels for most.
_RESOLUTIONS = (1, 5 / 7, 4 / 7, 3 / 7)
# Under these shares of the full model's time, a body is not worth a lower resolution, or int8.
_SMALL_ENOUGH, _CHEAP_ENOUGH = 0.055, 0.1
# Relative to each tensor's RMS, which folded batch norms leave far apart.
_LEARNING_RATE = 3e-3
# The first layers find edges and colours in any images, and would take a third of the time.
_LEFT_FROZEN = 0.1


class SmallNetworks(Kind):
    def frozen_bodies(self) -> Iterator[PricedBody]:
        for pretrained in self.context.small_networks:
            sizes = (smaller(pretrained.preprocessing.cut, share) for share in _RESOLUTIONS)
            yield from self._first_that_may_pay(pretrained, list(dict.fromkeys(sizes)))

    def needs_many_images(self) -> bool:
        return self.context.share.images >= MANY_IMAGES

    def trained_branches(
        self, split: TrainingSplit, best: Sequence[Candidate]
    ) -> Iterator[Candidate]:
        tunable = {
            item: profile.work
            for item in best
            if (profile := item.priced.profile) and profile.small_network
            if not uses_onnx(item.priced.body.network)
            # Where even a fitted head did not help, few images are too little to learn from.
            if item.is_fitted or self.needs_many_images()
        }
        if tunable:
            # The lightest takes the most steps in the time, and has the most to gain.
            frozen = min(tunable, key=tunable.__getitem__)
            body = replace(copy.deepcopy(frozen.priced.body), own_head=None)
            student = partial(self._student, frozen, body.network, split)
            yield from distil(self.context, split, body, student, "fine-tuned", share_of_time=1)

    def _student(
        self, frozen: Candidate, network: nn.Module, split: TrainingSplit
    ) -> tuple[Student, list[Optimizer]]:
        # The head must learn nothing from the held-out images.
        head = frozen.head(len(frozen.predictions) - len(split.held_out))
        student = Student.of_frozen(self.context, network, head, frozen.priced, split)
        groups = [{"params": [w.requires_grad_()], "lr_scale": _rms(w)} for w in _tunable(student)]
        return student, [Adam(groups, _LEARNING_RATE, betas=(0.9, 0.99), fused=True)]

    def _first_that_may_pay(
        self, pretrained: Pretrained, sizes: Sequence[tuple[int, int]], int8_pays: bool = False
    ) -> Iterator[PricedBody]:
        """The largest size that is cheap enough. Its `cheaper` has the next size, and int8."""
        context = self.context
        for place, size in enumerate(sizes, start=1):
            if not (body := self._at(pretrained, size)):
                return
            priced = [context.price(body)]
            if int8_pays or (
                context.offers_int8 and TOO_EXPENSIVE <= priced[0].cost < 2 * TOO_EXPENSIVE
            ):
                priced += context.price_if_it_runs(body.in_int8())
            if (cheapest := min(priced, key=lambda item: item.cost)).cost < TOO_EXPENSIVE:
                yield replace(
                    cheapest, cheaper=partial(self._cheaper, cheapest, pretrained, sizes[place:])
                )
                return

    def _cheaper(
        self, priced: PricedBody, pretrained: Pretrained, sizes: Sequence[tuple[int, int]]
    ) -> Iterator[PricedBody]:
        if self.context.offers_int8 and not priced.body.int8 and priced.cost >= _CHEAP_ENOUGH:
            yield from self.context.price_if_it_runs(priced.body.in_int8())
        if priced.cost >= _SMALL_ENOUGH:
            yield from self._first_that_may_pay(pretrained, sizes, priced.body.int8)

    def _at(self, pretrained: Pretrained, size: tuple[int, int]) -> Body | None:
        teacher, name = self.context.teacher, pretrained.name
        try:
            network, own_head = split_off_head(teacher, at_size(teacher, pretrained, size))
        except DfbnetError:
            if size == pretrained.preprocessing.cut:
                raise
            return None
        if own_head is None:
            network = with_pooled_layers(network, teacher.example)
        description = f"{name} at {size[0]} pixels"
        return Body(description, network, own_head, small_network=name, size=size[0])


def _tunable(branch: nn.Module) -> list[Tensor]:
    weights: list[Tensor] = [*branch.parameters()]
    for part in branch.modules():
        if isinstance(part, Interpreter):
            steps = part.program.steps
            fixed = {
                name for step in steps[: int(_LEFT_FROZEN * len(steps))] for name in step.reads
            }
            # The statistics of a batch norm that could not be folded follow its weight and bias.
            for norm in (step for step in steps if "batch_norm" in step.operator):
                fixed |= norm.model_copy(update={"args": norm.args[3:]}).reads
            weights += (item for name, item in part.named_buffers() if name not in fixed)
    return [weight for weight in weights if weight.is_floating_point() and weight.any()]


def _rms(weight: Tensor) -> float:
    return float(weight.detach().square().mean().sqrt())


def load_small_networks(names: Sequence[str] | None) -> list[Pretrained]:
    """Networks that the user names must load. A default one that does not is skipped."""
    if names:
        return [load_model(ModelRequest(name)) for name in names]
    found, missing = [], []
    for pinned in SMALL_NETWORKS:
        name = pinned.partition("@")[0].removeprefix("timm/")
        try:
            model = load_model(ModelRequest(f"hf-hub:{pinned}"), load_timm)
            found.append(replace(model, name=name))
        except DfbnetError as error:
            missing.append(name)
            reason = error
    # Fewer candidates can cost only speed: whichever exits are chosen, the proof is the same.
    if missing:
        log.warning(
            "The Hugging Face hub did not give %s, so branches are made of %s, and may save less. "
            "--branch-from takes a folder. The cause: %s",
            *(", ".join(missing), "the others" if found else "the model itself", reason),
        )
    return found
