"""The user's model, frozen: the main stream, from which the branches learn."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import track
from dfbnet.models.dataset import Images
from dfbnet.models.networks.network import Normalise
from dfbnet.models.sources.pretrained import Pretrained, multi_label_error
from dfbnet.models.synthetic import synthetic_pixels
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.interpreter import Interpreter

BATCH_SIZE = 16
_KEEP_VALUES = ("reshape", "squeeze", "unsqueeze", "flatten", "select", "alias")


class Teacher:
    @torch.no_grad()
    def __init__(self, model: Pretrained, gpu: int | None = None) -> None:
        self.model = model
        self.preprocessing = model.preprocessing
        self.use_gpu(gpu)
        self.example = Normalise(self.preprocessing)(synthetic_pixels(2, self.preprocessing))
        self.example = self.example.contiguous()
        traced = capture(model.network, self.example, model.name)
        self._to_logits = _to_logits(model.name, traced, traced(self.example))
        self.network = self.with_logits(traced)
        self.classes: int = self.network(self.example).shape[1]

    def use_gpu(self, gpu: int | None) -> None:
        """For training branches and checking answers. Networks are traced and kept on the CPU."""
        on_gpu = gpu is not None and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{gpu}" if on_gpu else "cpu")

    def with_logits(self, traced: Interpreter) -> Interpreter:
        """The model, or a copy of it, with a logit for each class as its output."""
        if self._to_logits is None:
            return traced
        return capture(nn.Sequential(traced, self._to_logits), self.example, self.model.name)

    def inputs(self, images: Images, batches: Sequence[Tensor], title: str) -> Iterator[Tensor]:
        """Normalised batches, on the device."""
        normalise = Normalise(images.preprocessing).to(self.device)
        loaded = images.batches(batches, workers=4 if self.device.type == "cuda" else 0)
        for _ in track(batches, title):
            yield normalise(next(loaded).to(self.device))

    def every_input(self, images: Images, title: str) -> Iterator[Tensor]:
        return self.inputs(images, torch.arange(len(images)).split(BATCH_SIZE), title)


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
    last = next((item for item in reversed(operators) if item not in _KEEP_VALUES), None)
    if last == "sigmoid" and row.numel() > 1:
        raise multi_label_error(name, "it ends in a sigmoid")
    scores = output.reshape(len(output), -1)
    sums_to_one = torch.allclose(scores.sum(dim=1), torch.ones(()), atol=5e-3)
    are_probabilities = last == "sigmoid" or (sums_to_one and bool((scores >= 0).all()))
    if len(row) == 1 and row[0] > 1 and not are_probabilities:
        return None
    return _ToLogits(are_probabilities)
