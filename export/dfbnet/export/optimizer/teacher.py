"""The user's model, frozen: the full model, from which the branches learn."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from dfbnet.engines.bundle.model_metadata import ModelMetadata, Preprocessing
from dfbnet.engines.bundle.task_spec import FILTER_LABELS, TaskSpec
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.task_choice import TaskOptions
from dfbnet.models.loaders.labels import choose_labels
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions, as_options
from dfbnet.models.loaders.pretrained import Activation, ModelRequest, Pretrained
from dfbnet.models.loaders.questions import UnansweredError
from dfbnet.models.loaders.tag_lists import TagList, distrusting_config
from dfbnet.models.loaders.task_files import as_classes, read_prompts
from dfbnet.models.loaders.torch_files import describe_module
from dfbnet.models.networks.network import Normalise
from dfbnet.models.synthetic import synthetic_pixels
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.interpreter import Interpreter

log = logging.getLogger(__name__)

BATCH_SIZE = 16
_RESHAPES = ("reshape", "squeeze", "unsqueeze", "flatten", "select", "alias")

# The labels, their aliases, and the task.
_Decision: TypeAlias = tuple[tuple[str, ...], tuple[str, ...], TaskSpec]


class Teacher:
    @torch.no_grad()
    def __init__(
        self,
        model: Pretrained,
        gpu: int | None = None,
        labels: Path | Sequence[str] | None = None,
        asked: TaskOptions | None = None,
    ) -> None:
        self.model = model
        # For training branches and checking answers. Networks are traced and kept on the CPU.
        on_gpu = gpu is not None and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{gpu}" if on_gpu else "cpu")
        self.example = Normalise(self.preprocessing)(synthetic_pixels(2, self.preprocessing))
        self.example = self.example.contiguous()
        traced = model.network
        if not isinstance(traced, Interpreter):
            traced = capture(traced, self.example, model.name)
        asked = asked or TaskOptions()
        self.questions, self.assumes_softmax = model.questions, False
        if asked.raw_request or model.activations == ("none",):
            names, aliases, task = self._as_a_filter(traced, asked, labels)
        else:
            names, aliases, task = self._as_a_classifier(traced, asked, labels)
        signature = model.onnx_signature
        if signature and isinstance(self.to_logits, _ToLogits) and self.to_logits.ends_in:
            signature = signature.model_copy(update={"output_kind": "probabilities"})
        self.metadata = ModelMetadata(
            name=model.name,
            labels=names,
            aliases=aliases,
            preprocessing=model.preprocessing,
            task=task,
            gate=asked.gate(task),
            thresholds=(0,),
            onnx_signature=signature,
        )
        self.task = task_of(self.metadata)
        # Once checked against `--expect`: how many of its answers differ, and of how many.
        self.expected_answers: tuple[int, int] | None = None

    def _as_a_classifier(
        self, traced: Interpreter, asked: TaskOptions, labels: Path | Sequence[str] | None
    ) -> _Decision:
        model = self.model
        to_logits, activations = _to_logits(model, traced, self.example, asked.names_a_task)
        self._end_with(to_logits, traced)
        names, aliases, of_the_labels = choose_labels(self.classes, labels, model)
        if (stored := model.manifest) and names == stored.labels:
            aliases = stored.aliases
        outputs = to_logits.inputs if to_logits else self.classes
        of_the_task = asked.questions(model, activations, outputs)
        self.questions += (*of_the_task, *of_the_labels)
        self.assumes_softmax = asked.one_label and not activations
        # The other options can be checked only once the labels and the task are known.
        asked = TaskOptions() if of_the_labels or of_the_task else asked
        possible = ("softmax",) if outputs == 1 else activations
        return names, aliases, asked.task(names, aliases, possible, stored.task if stored else None)

    def _as_a_filter(
        self, traced: Interpreter, asked: TaskOptions, labels: Path | Sequence[str] | None
    ) -> _Decision:
        self._end_with(None if traced(self.example).ndim == 2 else _AsRows(), traced)
        return FILTER_LABELS, (), asked.raw_task(self.model, self.classes, labels)

    def _end_with(self, to_logits: "_ToLogits | _AsRows | None", traced: Interpreter) -> None:
        self.to_logits = to_logits
        self.network = self.with_logits(traced)
        # For a filter, these are its raw outputs.
        self.classes: int = self.network(self.example).shape[1]

    @classmethod
    def load(cls, settings: OptimizerSettings, gpu: int | None) -> Self:
        preprocessing = PreprocessingOptions.of(settings)
        asked = TaskOptions.of(settings)
        classes = _prompts_by_label(settings.prompts)
        output = asked.raw_request or settings.output_name
        if isinstance(settings.model, str):
            given = (settings.weights, preprocessing, settings.ema, tuple(classes.values()), output)
            model = load_model(ModelRequest(settings.model, *given, settings.transform_input))
        else:
            model = describe_module(settings.model, preprocessing, output)
        model = replace(model, labels=tuple(classes) or model.labels)
        labels = settings.labels or (None if model.labels else model.tag_file)
        files = [item for item in (labels, model.tag_file) if isinstance(item, Path)]
        lists = [TagList.read(file) for file in files if file.is_file()]
        if any(item.is_wd14 for item in lists):
            model = distrusting_config(model, preprocessing)
        asked = replace(asked, tag_list=next((item for item in lists if item.categories), None))
        teacher = cls(model, gpu, labels, asked)
        if settings.expect and teacher.task.spec.is_raw:
            raise DfbnetError(
                "--expect compares classes, and a filter has none; give --preprocessing NAME"
            )
        if settings.name:
            teacher.metadata = teacher.metadata.model_copy(update={"name": settings.name})
        if unanswered := [
            item
            for item in teacher.questions
            if not (settings.expect and item.is_about_preprocessing)
        ]:
            raise UnansweredError(model.name, unanswered)
        for note in model.notes:
            log.warning("%s: %s", model.name, note)
        if model.has_known_preprocessing:
            log.info("Preprocessing: %s", as_options(model.preprocessing))
        return teacher

    @property
    def preprocessing(self) -> Preprocessing:
        return self.model.preprocessing

    def use_preprocessing(self, preprocessing: Preprocessing) -> None:
        """`preprocessing` must give images of the same shape."""
        self.model = replace(self.model, preprocessing=preprocessing)
        self.metadata = self.metadata.model_copy(update={"preprocessing": preprocessing})

    @cached_property
    def multiply_adds(self) -> float:
        return multiply_adds(self.network, self.example)

    def with_logits(self, traced: Interpreter) -> Interpreter:
        """The model, or a copy of it, with a logit for each class as its output."""
        if self.to_logits is None:
            return traced
        return capture(nn.Sequential(traced, self.to_logits), self.example, self.model.name)


def multiply_adds(network: nn.Module, inputs: Tensor) -> float:
    """For one image."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(inputs)
    return float(counter.get_total_flops() / 2 / len(inputs))


def _prompts_by_label(given: Path | Sequence[str] | None) -> dict[str, tuple[str, ...]]:
    if given is None:
        return {}
    labels, prompts = read_prompts(given) if isinstance(given, Path) else (given, given)
    classes = as_classes(labels, prompts)
    log.info("Prompts: %d for %d classes; the first is %r", len(prompts), len(classes), prompts[0])
    return classes


class _AsRows(nn.Module):
    def forward(self, output: Tensor) -> Tensor:
        return output.reshape(output.shape[0], -1)


class _ToLogits(nn.Module):
    def __init__(self, inputs: int, ends_in: Activation | None, is_rounded: bool) -> None:
        super().__init__()
        self.inputs, self.ends_in, self._is_rounded = inputs, ends_in, is_rounded

    def forward(self, output: Tensor) -> Tensor:
        scores = output.reshape(output.shape[0], -1).float()
        if self.ends_in == "sigmoid" and scores.shape[1] > 1:
            return scores.clamp(min=1e-30).log() - (1 - scores).clamp(min=1e-30).log()
        if self.ends_in == "softmax" and self._is_rounded:
            scores = _adding_up_to_one(scores)
        if self.ends_in:
            both = torch.cat([1 - scores, scores], dim=1) if scores.shape[1] == 1 else scores
            return both.clamp(min=1e-30).log()
        # The softmax of (0, z) is the sigmoid of z.
        return functional.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def _adding_up_to_one(rounded: Tensor) -> Tensor:
    """Spreads the rounding error evenly. Scaling would inflate the largest probability."""
    missing = 1 - rounded.sum(dim=1, keepdim=True)
    takers = ((rounded > 0) | (missing > 0)).float()
    return rounded + missing * takers / takers.sum(dim=1, keepdim=True)


def _to_logits(
    model: Pretrained, traced: Interpreter, example: Tensor, is_a_classifier: bool
) -> tuple[_ToLogits | None, tuple[Activation, ...]]:
    """The module that turns the model's output into logits, if any, and their activations.

    `is_a_classifier` is the user's statement. Without it, an output from 0 to 1 may be a rating.
    """
    if model.manifest:
        return None, model.activations
    row = (output := traced(example)).shape[1:]
    if sum(side > 1 for side in row) > 1 or not output.is_floating_point():
        raise DfbnetError(
            f"{model.name} is not a classifier: for one image it gives {output.dtype} of the shape "
            f"{tuple(row)}, and dfbnet needs a score for each class"
        )
    operators = [step.operator.removeprefix("aten.").split(".")[0] for step in traced.program.steps]
    last = next((item for item in reversed(operators) if item not in _RESHAPES), None)
    scores = output.reshape(len(output), -1)
    sums_to_one = torch.allclose(scores.sum(dim=1), torch.ones(()), atol=5e-3)
    ends_in: Activation | None = "softmax" if sums_to_one and (scores >= 0).all() else None
    ends_in = "sigmoid" if last == "sigmoid" else model.ends_in or ends_in
    # A clamp or a mean may hide the sigmoids. Logits would leave 0 to 1 for some input.
    may_hide_sigmoids = is_a_classifier and not (ends_in or model.activations)
    if may_hide_sigmoids and all(_are_fractions(traced(example * n)) for n in (1, -1, 8, -8)):
        log.info("The outputs of %s lie from 0 to 1, and are taken as its sigmoids", model.name)
        ends_in = "sigmoid"
    activations = (ends_in,) if ends_in else model.activations
    if last == "log_softmax":
        activations = ("softmax",)
    elif row.numel() == 1 and len(activations) > 1:
        # transformers takes one output with no `problem_type` for a regression as it trains.
        activations = ()
    is_ready = len(row) == 1 and row[0] > 1 and not ends_in
    return None if is_ready else _ToLogits(row.numel(), ends_in, model.is_rounded), activations


def _are_fractions(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())
