"""The user's model, frozen: the main stream, from which the branches learn."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from dfbnet.engines.bundle.card import ModelCard
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.runtime.task import task_of
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.models.networks.network import Normalise
from dfbnet.models.sources.labels import choose_labels
from dfbnet.models.sources.loading import load_model
from dfbnet.models.sources.pretrained import ModelRequest, Pretrained, multi_label_error
from dfbnet.models.sources.recipes import RecipeFlags, as_flags
from dfbnet.models.sources.torch_files import describe_module
from dfbnet.models.synthetic import synthetic_pixels
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.interpreter import Interpreter

log = logging.getLogger(__name__)

BATCH_SIZE = 16
_RESHAPES = ("reshape", "squeeze", "unsqueeze", "flatten", "select", "alias")


class Teacher:
    @torch.no_grad()
    def __init__(
        self, model: Pretrained, gpu: int | None = None, labels: Path | Sequence[str] | None = None
    ) -> None:
        self.model = model
        self.preprocessing = model.preprocessing
        self.use_gpu(gpu)
        self.example = Normalise(self.preprocessing)(synthetic_pixels(2, self.preprocessing))
        self.example = self.example.contiguous()
        traced = capture(model.network, self.example, model.name)
        self._to_logits = _to_logits(model.name, traced, traced(self.example))
        self.network = self.with_logits(traced)
        self.classes: int = self.network(self.example).shape[1]
        names, aliases = choose_labels(self.classes, labels, model.labels)
        self.card = ModelCard(
            name=model.name,
            labels=names,
            aliases=aliases,
            preprocessing=model.preprocessing,
            thresholds=(0,),
        )
        self.task = task_of(self.card)

    @classmethod
    def load(cls, settings: OptimizerSettings, gpu: int | None) -> Self:
        recipe = RecipeFlags(**{name: getattr(settings, name) for name in vars(RecipeFlags())})
        if isinstance(settings.model, str):
            model = load_model(ModelRequest(settings.model, settings.weights, recipe, settings.ema))
        else:
            model = describe_module(settings.model, recipe)
        log.info("Preprocessing: %s", as_flags(model.preprocessing))
        return cls(model, gpu, settings.labels)

    @cached_property
    def multiply_adds(self) -> float:
        return multiply_adds(self.network, self.example)

    def use_gpu(self, gpu: int | None) -> None:
        """For training branches and checking answers. Networks are traced and kept on the CPU."""
        on_gpu = gpu is not None and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{gpu}" if on_gpu else "cpu")

    def with_logits(self, traced: Interpreter) -> Interpreter:
        """The model, or a copy of it, with a logit for each class as its output."""
        if self._to_logits is None:
            return traced
        return capture(nn.Sequential(traced, self._to_logits), self.example, self.model.name)


def multiply_adds(network: nn.Module, source: Tensor) -> float:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(source)
    return float(counter.get_total_flops() / 2)


class _ToLogits(nn.Module):
    def __init__(self, from_probabilities: bool) -> None:
        super().__init__()
        self._from_probabilities = from_probabilities

    def forward(self, output: Tensor) -> Tensor:
        scores = output.reshape(output.shape[0], -1).float()
        if self._from_probabilities:
            both = torch.cat([1 - scores, scores], dim=1) if scores.shape[1] == 1 else scores
            return both.clamp(min=1e-30).log()
        # The softmax of (0, z) is the sigmoid of z.
        return functional.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def _to_logits(name: str, traced: Interpreter, output: Tensor) -> nn.Module | None:
    """None if it gives them already."""
    row = output.shape[1:]
    if sum(side > 1 for side in row) > 1 or not output.is_floating_point():
        raise DfbnetError(
            f"{name} is not a classifier: for one image it gives {output.dtype} of the shape "
            f"{tuple(row)}, and dfbnet needs a score for each class"
        )
    operators = [step.operator.removeprefix("aten.").split(".")[0] for step in traced.program.steps]
    last = next((item for item in reversed(operators) if item not in _RESHAPES), None)
    if last == "sigmoid" and row.numel() > 1:
        raise multi_label_error(name, "it ends in a sigmoid")
    scores = output.reshape(len(output), -1)
    sums_to_one = torch.allclose(scores.sum(dim=1), torch.ones(()), atol=5e-3)
    are_probabilities = last == "sigmoid" or (sums_to_one and bool((scores >= 0).all()))
    if len(row) == 1 and row[0] > 1 and not are_probabilities:
        return None
    return _ToLogits(are_probabilities)
