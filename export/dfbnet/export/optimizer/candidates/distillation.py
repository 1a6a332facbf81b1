"""Trains every layer of a branch to follow the full model, for as many views as the budget allows.

With little time, a branch sees slight crops of the images, and learns the stored outputs for the
whole ones. With time to spare, as on a GPU, the model scores each view afresh. Crops can then be
stronger, and training can go on far longer without overfitting (Beyer et al., 2022).
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from time import monotonic

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dfbnet.engines.allocator import reusing_freed_memory
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError, first_line, is_out_of_gpu_memory
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.candidates.kind import Body, Context, TrainingSplit
from dfbnet.export.optimizer.candidates.student import Student
from dfbnet.export.optimizer.candidates.views import random_pixel_views
from dfbnet.export.optimizer.targets import Targets
from dfbnet.export.optimizer.training_budget import Schedule
from dfbnet.models.networks.network import Normalise
from dfbnet.models.tracing.interpreter import has_attention
from dfbnet.models.training.optimisers import take_step
from dfbnet.models.training.precision import MixedPrecision

log = logging.getLogger(__name__)

_BATCH = 32
_WARM_UP = 0.1
# The least share of an image's sides: for stored outputs, and for views that the model scores.
_SLIGHT_CROP, _STRONG_CROP = 0.8, 0.5
# A branch is hopeless with fewer: one that is trained from scratch, on the trunk's features.
_FEWEST_VIEWS = 20_000


def distil(
    context: Context,
    split: TrainingSplit,
    body: Body,
    make_student: Callable[[], tuple[Student, Sequence[Optimizer]]],
    method: str,
    share_of_time: float,
) -> nn.Module | None:
    """Trains `body` in place and returns its head, unless there is no time or training diverges."""
    budget, teacher, name = context.budget, context.teacher, f"{body.description}, {method}"
    own, trunk = (teacher.multiply_adds * share for share in context.work_of(body))
    images = len(split.training)
    schedule = budget.schedule(images, share_of_time, own + trunk, teacher.multiply_adds)
    # Each view runs the trunk up to the fork, and PyTorch is no faster at that than a back end.
    least = min(budget.epochs * images, _FEWEST_VIEWS) if body.fork else 0
    per_view = trunk / max(1, teacher.multiply_adds) * context.scorer.seconds_per_image
    if schedule.views < least or schedule.seconds <= least * per_view:
        log.info("Not trying %s: it would take a larger --train-minutes", name)
        return None
    started = monotonic()
    try:
        with _seeded(teacher.device):
            student, optimisers = make_student()
            trainer = _Trainer(context, split.training, student, body.fork)
            with reusing_freed_memory():
                trainer.run(optimisers, schedule, started + schedule.seconds, name)
    except DfbnetError as error:
        if is_out_of_gpu_memory(error):
            raise
        log.warning("Not trying %s: %s", name, error)
        return None
    finally:
        budget.spend(monotonic() - started)
    for weight in student.cpu().eval().state_dict(keep_vars=True).values():
        weight.detach_()
    return student.trained_head()


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        yield


class _Trainer:
    def __init__(self, context: Context, targets: Targets, student: Student, fork: int) -> None:
        teacher, scorer = context.teacher, context.scorer
        self._context, self._targets, self._student = context, targets, student
        self._device = teacher.device
        self._precision = MixedPrecision(self._device)
        # A CPU with bfloat16 instructions gains on a transformer, and loses on thin convolutions.
        if has_attention(student) and torch.cpu.get_capabilities().get("avx512_bf16"):
            self._precision.enabled = True
        # Over all images: one batch's own mean would cancel the weight of a rare flag in it.
        self._mean_weight = targets.weights().mean().item()
        self._normalise = Normalise(teacher.preprocessing).to(self._device)
        self._trunk = teacher.network.part(0, fork).to(self._device)
        self._embeddings = None
        if scorer.embedding:
            chunks = scorer.embedding(targets.images)
            self._embeddings = torch.cat([rows.bfloat16() for rows in chunks])

    def run(
        self, optimisers: Sequence[Optimizer], schedule: Schedule, deadline: float, name: str
    ) -> None:
        """The learning rate follows the views or the clock, whichever would run out first."""
        scorer, batches = self._context.scorer, self._batches()
        scoring = scorer.runner.opened(scorer.full_model, usable_cores())
        with scoring if schedule.is_scored else nullcontext() as model:
            started, views, done = monotonic(), 0, 0.0
            for percent in track(range(1, 101), f"Training {name}"):
                while done < percent / 100:
                    loss = self._loss(next(batches), model)
                    rate_share = min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
                    take_step(loss, optimisers, rate_share, self._precision.scaler)
                    views += min(_BATCH, len(self._targets))
                    elapsed = (monotonic() - started) / max(deadline - started, 1e-3)
                    done = max(views / schedule.views, elapsed)
                if not loss.isfinite():
                    raise DfbnetError("training diverged, as the loss is not finite")
        scored = ", each scored by the model" if model else ""
        log.info("Trained %s on %d views of %d images%s", name, views, len(self._targets), scored)

    def _batches(self) -> Iterator[Tensor]:
        """Rows of the targets, without end. A batch is filled from the next epoch if need be."""
        count = len(self._targets)
        size, order = min(_BATCH, count), torch.empty(0, dtype=torch.long)
        while True:
            if len(order) < size:
                order = torch.cat([order, torch.randperm(count)])
            rows, order = order[:size], order[size:]
            yield rows

    def _loss(self, rows: Tensor, model: Workspace | None) -> Tensor:
        device, scorer, wanted = self._device, self._context.scorer, self._targets[rows]
        pixels = torch.from_numpy(scorer.runner.pixels.read(wanted.images)).to(device)
        views = random_pixel_views(pixels, _STRONG_CROP if model else _SLIGHT_CROP)
        logits = wanted.logits.to(device)
        embeddings = None if self._embeddings is None else self._embeddings[rows].to(device)
        if model:
            own_logits, *own_embeddings = scorer.score_pixels(model, views)
            logits = _where_finite(wanted.in_columns(own_logits), logits)
            if embeddings is not None:
                embeddings = _where_finite(own_embeddings[0], embeddings)
        wanted = replace(wanted, logits=logits)
        importance = wanted.weights() / self._mean_weight
        return self._student.loss(self._features(views), wanted, importance, embeddings)

    def _features(self, views: Tensor) -> Tensor:
        """Only this part runs in mixed precision. The head and the loss cost little in fp32."""
        try:
            with self._precision.autocast():
                features: Tensor = self._student.body(self._trunk(self._normalise(views)))
        except RuntimeError as error:
            if not self._precision.enabled or is_out_of_gpu_memory(error):
                raise
            # A network that was traced in fp32 may have an operator that takes no mix of types.
            log.info("Training goes on in fp32, as mixed precision failed: %s", first_line(error))
            self._precision.enabled = False
            return self._features(views)
        return features.float()


def _where_finite(of_views: Tensor, stored: Tensor) -> Tensor:
    """In fp16 the model may overflow on a view. The whole image's output is used then."""
    return torch.where(of_views.isfinite().all(dim=1, keepdim=True), of_views, stored)
