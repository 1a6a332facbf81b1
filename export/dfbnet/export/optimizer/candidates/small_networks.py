"""Small pretrained networks, which fork at the pixels: frozen, and the best one fine-tuned."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer.candidates.adapting import at_size, smaller, split_off_head
from dfbnet.export.optimizer.candidates.distillation import Distillation
from dfbnet.export.optimizer.candidates.heads import with_best_head
from dfbnet.export.optimizer.candidates.kind import TOO_DEAR, Body, Candidate, Kind, PricedBody
from dfbnet.export.optimizer.targets import Targets
from dfbnet.models.sources.loading import load_model
from dfbnet.models.sources.pretrained import ModelRequest, Pretrained
from dfbnet.models.tracing.interpreter import Interpreter, uses_onnx
from dfbnet.models.training.presets.recipe import Phase

log = logging.getLogger(__name__)

# All Apache-2.0. Depthwise convolutions gain less on a GPU, so a plain network is among them.
SMALL_NETWORKS = (
    "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/resnet18.a1_in1k",
)
# Of a network's own size: 224, 160, 128 and 96 pixels for most.
_RESOLUTIONS = (1, 5 / 7, 4 / 7, 3 / 7)
# Under this share of the main stream's time, a body is not worth making cheaper.
_CHEAP_ENOUGH = 0.1
# The rate is a share of each tensor's size, as folded batch norms leave those far apart.
_TUNING = Phase(trains="branches", epochs=3, learning_rate=1e-3)


class SmallNetworks(Kind):
    def frozen_bodies(self) -> Iterator[PricedBody]:
        for source in self.context.small_networks:
            yield from self._ever_cheaper(source)

    def trained_branches(self, targets: Targets, best: Sequence[Candidate]) -> Iterator[Candidate]:
        # Where even a fitted head did not help, there is too little to learn from.
        fitted = (item.priced for item in best if item.is_fitted and item.priced.body.small_network)
        if not (
            frozen := next((item for item in fitted if not uses_onnx(item.body.network)), None)
        ):
            return
        distillation = Distillation(self.context, targets)
        head = with_best_head(frozen, distillation.training).head()
        branch = copy.deepcopy(nn.Sequential(frozen.body.network, head))
        optimisers = [
            torch.optim.Adam([weight.requires_grad_()], _TUNING.learning_rate * _rms(weight))
            for weight in _tunable(branch.to(self.context.teacher.device))
        ]
        body = replace(frozen.body, network=branch[0], own_head=None)
        yield from distillation.candidates(body, branch[1], optimisers, _TUNING, "fine-tuned")

    def _ever_cheaper(self, source: Pretrained) -> Iterator[PricedBody]:
        """From its own resolution down, each also in int8, until it is cheap enough."""
        context, own_size = self.context, source.preprocessing.cut
        for size in dict.fromkeys(smaller(own_size, share) for share in _RESOLUTIONS):
            try:
                network = at_size(context.teacher, source, size)
            except DfbnetError:
                if size == own_size:
                    raise
                return
            name, parts = source.name, split_off_head(context.teacher, network)
            body = Body(f"{name} at {size[0]} pixels", *parts, small_network=name, size=size[0])
            priced = [context.price(body)]
            if context.offers_int8 and _CHEAP_ENOUGH <= priced[0].cost < 2 * TOO_DEAR:
                priced += context.price_if_it_runs(body.in_int8())
            yield from priced
            if any(item.cost < _CHEAP_ENOUGH for item in priced):
                return


def _tunable(branch: nn.Module) -> list[Tensor]:
    """All its weights but the statistics of a batch norm that could not be folded."""
    statistics = {
        part.get_buffer(name)
        for part in branch.modules()
        if isinstance(part, Interpreter)
        for step in part.program.steps
        if "batch_norm" in step.operator
        # They follow the input, the weight and the bias.
        for name in step.model_copy(update={"args": step.args[3:]}).reads & {*part.program.weights}
    }
    weights = branch.state_dict(keep_vars=True).values()
    return [w for w in weights if w.is_floating_point() and w.any() and w not in statistics]


def _rms(weight: Tensor) -> float:
    return float(weight.detach().square().mean().sqrt())


def load_small_networks(names: Sequence[str] | None) -> list[Pretrained]:
    """Those that the user names must load. Of our own list, whichever do."""
    if names:
        return [load_model(ModelRequest(name)) for name in names]
    found = []
    for name in SMALL_NETWORKS:
        try:
            found.append(load_model(ModelRequest(name)))
        except DfbnetError as error:
            reason = error
    if missing := len(SMALL_NETWORKS) - len(found):
        log.warning(
            "%d small networks cannot be had from the Hugging Face hub, so branches are made of "
            "%s. --branch-from takes a folder. The cause: %s",
            *(missing, "the others" if found else "the model itself", reason),
        )
    return found
