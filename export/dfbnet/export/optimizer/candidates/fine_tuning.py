"""Fine-tunes a small network that the plan has chosen, and says whether that made it better.

The tuned network costs what the frozen one does, so the two are compared on their scores alone.
A divergence uses every held-out image, where a speed-up would rest on two or three mistakes.
"""

import copy
import logging
import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dfbnet.export.optimizer.candidates.distillation import distil
from dfbnet.export.optimizer.candidates.heads import ridge_head, with_trained_head
from dfbnet.export.optimizer.candidates.kind import Candidate, Context, PricedBody, TrainingSplit
from dfbnet.export.optimizer.candidates.student import Student
from dfbnet.export.optimizer.score_scale import closest_scale
from dfbnet.export.optimizer.scores import finite
from dfbnet.export.optimizer.targets import Targets
from dfbnet.models.tracing.interpreter import Interpreter, has_attention, uses_onnx
from dfbnet.models.training.optimisers import RelativeAdam

log = logging.getLogger(__name__)

# The learning rate; and the share of the layers, from the first, that is not worth tuning.
_CONVOLUTIONAL, _TRANSFORMER = (6e-3, 0.1), (3e-3, 0.5)
# A tuned exit's divergence must be lower by this / sqrt(held-out images): 3.5% for 200.
_DOUBT = 0.5


def is_worth_tuning(context: Context, frozen: Candidate) -> bool:
    body = frozen.priced.body
    # Where even a fitted head did not help, few images are too little to learn from.
    has_more_to_learn = frozen.is_fitted or context.has_many_images
    return bool(body.small_network) and has_more_to_learn and not uses_onnx(body.network)


def fine_tune(
    context: Context, frozen: Candidate, split: TrainingSplit, share_of_time: float
) -> Candidate | None:
    """None if there is no time, or the tuned network fails."""
    body = replace(copy.deepcopy(frozen.priced.body), own_head=None)

    def start() -> tuple[Student, list[Optimizer]]:
        # A head by cross-entropy fits these images already, and would leave the body no gradient.
        head = ridge_head(frozen.priced, split.compared[: -len(split.held_out)])
        student = Student.of_frozen(context, body.network, head, frozen.priced, split)
        rate, left_frozen = _TRANSFORMER if has_attention(body.network) else _CONVOLUTIONAL
        return student, [RelativeAdam(_tunable(student, left_frozen), rate)]

    if not (head := distil(context, split, body, start, "fine-tuned", share_of_time)):
        return None
    # Timing it again would only add noise.
    tuned, images = replace(body, is_tuned=True), split.compared.images
    for priced in context.price_if_it_runs(tuned, known_cost=frozen.priced.cost):
        if len(finite(priced.outputs, images)) == len(images):
            return with_trained_head(
                priced, head, split.compared, len(split.held_out), "fine-tuned"
            )
        log.warning("Not trying %s, fine-tuned: its scores are not finite", body.description)
    return None


@torch.no_grad()
def is_better(tuned: Candidate, frozen: Candidate, split: TrainingSplit) -> bool:
    """On the held-out images, with heads that have not learnt from those."""
    held_out = split.held_out
    before, after = (
        divergence(item.priced, item.head(len(split.compared) - len(held_out)), held_out)
        for item in (frozen, tuned)
    )
    is_kept = after < before * (1 - _DOUBT / math.sqrt(len(held_out)))
    log.info(
        "Fine-tuning took the divergence of %s from %.3f to %.3f, so the %s network is kept",
        *(frozen.priced.body.description, before, after, "tuned" if is_kept else "frozen"),
    )
    return is_kept


def divergence(priced: PricedBody, head: nn.Module, targets: Targets) -> float:
    """An exit's, at its best temperature."""
    return closest_scale(map(head, priced.outputs(targets.images)), targets)[1]


def _tunable(branch: nn.Module, left_frozen: float) -> list[Tensor]:
    weights: list[Tensor] = [*branch.parameters()]
    for part in (item for item in branch.modules() if isinstance(item, Interpreter)):
        steps = part.program.steps
        fixed = {name for step in steps[: int(left_frozen * len(steps))] for name in step.reads}
        # The statistics of a batch norm that could not be folded follow its weight and bias.
        for norm in (step for step in steps if "batch_norm" in step.operator):
            fixed |= norm.model_copy(update={"args": norm.args[3:]}).reads
        weights += (item for name, item in part.named_buffers() if name not in fixed)
    return [weight for weight in weights if weight.is_floating_point() and weight.any()]
