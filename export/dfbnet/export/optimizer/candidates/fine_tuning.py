"""Fine-tunes a small network that the plan has chosen, and says whether that made it better.

The tuned network costs what the frozen one does, so the two are compared on their predictions
alone. A log-loss uses every held-out image, where a speed-up would rest on two or three mistakes.
"""

import copy
import logging
from dataclasses import replace

from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from dfbnet.export.optimizer.candidates.distillation import distil
from dfbnet.export.optimizer.candidates.heads import with_head, with_trained_head
from dfbnet.export.optimizer.candidates.kind import Candidate, Context, TrainingSplit
from dfbnet.export.optimizer.candidates.student import Student
from dfbnet.models.tracing.interpreter import Interpreter, has_attention, uses_onnx

log = logging.getLogger(__name__)

# Relative to each tensor's RMS, which folded batch norms leave far apart; and the share of the
# layers that stay frozen, since they gain least for their time.
_CONVOLUTIONAL, _TRANSFORMER = (6e-3, 0.1), (3e-3, 0.5)
# A tuned exit's log-loss must be lower by this / sqrt(held-out images): 3.5% for 200.
_DOUBT = 0.5


def is_worth_tuning(context: Context, frozen: Candidate) -> bool:
    body = frozen.priced.body
    # Where even a fitted head did not help, few images are too little to learn from.
    has_more_to_learn = frozen.is_fitted or context.has_many_images
    return bool(body.small_network) and has_more_to_learn and not uses_onnx(body.network)


def fine_tune(
    context: Context, frozen: Candidate, split: TrainingSplit, share_of_time: float
) -> Candidate | None:
    """None if there is no time, or training diverges."""
    body = replace(copy.deepcopy(frozen.priced.body), own_head=None)

    def start() -> tuple[Student, list[Optimizer]]:
        head = frozen.head(len(split.compared) - len(split.held_out))
        student = Student.of_frozen(context, body.network, head, frozen.priced, split)
        rate, left_frozen = _TRANSFORMER if has_attention(body.network) else _CONVOLUTIONAL
        weights = _tunable(student, left_frozen)
        groups = [{"params": [w.requires_grad_()], "lr_scale": _rms(w)} for w in weights]
        return student, [Adam(groups, rate, betas=(0.9, 0.99), fused=True)]

    if not (head := distil(context, split, body, start, "fine-tuned", share_of_time)):
        return None
    # Timing it again would only add noise.
    priced = context.price(replace(body, is_tuned=True), known_cost=frozen.priced.cost)
    return with_trained_head(priced, head, split.compared, len(split.held_out), "fine-tuned")


def is_better(tuned: Candidate, frozen: Candidate, split: TrainingSplit) -> bool:
    head = frozen.head(len(split.compared) - len(split.held_out))
    before = with_head(frozen.priced, head, split.held_out, frozen.method)
    margin: float = _DOUBT / len(split.held_out) ** 0.5
    is_kept = tuned.predictions.log_loss < (1 - margin) * before.predictions.log_loss
    log.info(
        "Fine-tuning took the log-loss of %s from %.3f to %.3f, so the %s network is kept",
        frozen.priced.body.description,
        *(
            before.predictions.log_loss,
            tuned.predictions.log_loss,
            "tuned" if is_kept else "frozen",
        ),
    )
    return is_kept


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


def _rms(weight: Tensor) -> float:
    return float(weight.detach().square().mean().sqrt())
