"""Training every layer of a branch to follow the main stream, for as long as the budget allows.

With little time, a branch sees slight crops of the images, and learns the stored outputs for the
whole ones. With time to spare, as on a GPU, the model scores each view afresh. Views can then be
bolder, and training can go on far longer without learning the sample by heart (Beyer et al., 2022).
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from time import monotonic

import torch
from torch import Tensor
from torch.optim import Optimizer

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.candidates.heads import with_head
from dfbnet.export.optimizer.candidates.kind import Body, Candidate, Context, Lesson
from dfbnet.export.optimizer.candidates.student import Student
from dfbnet.export.optimizer.candidates.views import random_views
from dfbnet.export.optimizer.scores import Embed
from dfbnet.export.optimizer.targets import Targets
from dfbnet.models.networks.network import Normalise
from dfbnet.models.training.descent import take_step
from dfbnet.models.training.process_settings import reusing_freed_memory

log = logging.getLogger(__name__)

_BATCH = 32
_MOST_WORKERS = 4
# A container has 64 MiB by default, and the workers' batches pass through it.
_SHARED_BYTES = 60 * 2**20
_WARM_UP = 0.1
# Of an image's sides: for stored outputs, and for views that the model scores.
_SLIGHT_CROP, _BOLD_CROP = 0.8, 0.5
# Times `--epochs`, where the model scores the views.
_PATIENCE = 25
# A branch that starts from nothing is hopeless with fewer.
_FEWEST_VIEWS = 20_000


def distil(
    context: Context,
    lesson: Lesson,
    body: Body,
    make_student: Callable[[], tuple[Student, Sequence[Optimizer]]],
    method: str,
    share_of_time: float,
    trunk_work: float = 0,
) -> Iterator[Candidate]:
    """One, unless there is no time for it or it diverges. It changes the weights of `body`."""
    budget, name = context.budget, f"{body.description}, {method}"
    seconds, views = share_of_time * budget.seconds, budget.epochs * len(lesson.training)
    # Each view runs the trunk up to the fork, and PyTorch is no faster at that than a back end.
    if seconds <= min(views, _FEWEST_VIEWS) * trunk_work * context.scorer.seconds_per_image:
        log.info("Not trying %s: it would take a larger --train-minutes", name)
        return
    started = monotonic()
    student, optimisers = make_student()
    try:
        trainer = _Trainer(context, lesson.training, student, body.fork)
        with reusing_freed_memory():
            trainer.run(optimisers, started + seconds, name)
    except DfbnetError as error:
        log.warning("Not trying %s: %s", name, error)
        return
    finally:
        budget.seconds = max(0, budget.seconds - (monotonic() - started))
    for weight in student.cpu().eval().state_dict(keep_vars=True).values():
        weight.detach_()
    yield with_head(context.price(body), student.head, lesson.held_out, method)


def _workers(image_shape: Sequence[int]) -> int:
    """Each keeps two batches ready, beside the one in use."""
    batches = _SHARED_BYTES // (_BATCH * math.prod(image_shape))
    return max(0, min(_MOST_WORKERS, usable_cores() - 1, (batches - 1) // 2))


class _Trainer:
    def __init__(self, context: Context, targets: Targets, student: Student, fork: int) -> None:
        teacher, scorer = context.teacher, context.scorer
        self._context, self._targets, self._student = context, targets, student
        self._device = teacher.device
        # Of all images: one batch's own mean would cancel the weight of a rare flag in it.
        self._mean_weight = targets.weights().mean().item()
        self._normalise = Normalise(teacher.preprocessing).to(self._device)
        self._trunk = teacher.network.part(0, fork).to(self._device)
        self._embeddings = None
        if scorer.embedding:
            chunks = scorer.embedding(targets.images)
            self._embeddings = torch.cat([rows.bfloat16() for rows in chunks])

    def run(self, optimisers: Sequence[Optimizer], deadline: float, name: str) -> None:
        """The schedule follows the clock or the passes, whichever would run out first."""
        most, batches = self._context.budget.epochs * len(self._targets), self._batches()
        score_views = self._model_if_there_is_time(most, deadline)
        most *= _PATIENCE if score_views else 1
        started, views, done = monotonic(), 0, 0.0
        for percent in track(range(1, 101), f"Training {name}"):
            while done < percent / 100:
                loss = self._loss(*next(batches), score_views)
                take_step(loss, optimisers, min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)))
                views += min(_BATCH, len(self._targets))
                done = max(views / most, (monotonic() - started) / max(deadline - started, 1e-3))
            if not loss.isfinite():
                raise DfbnetError("training diverged, as the loss is not finite")
        scored = ", each scored by the model" if score_views else ""
        log.info("Trained %s on %d views of %d images%s", name, views, len(self._targets), scored)

    def _batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows of the targets, and their pixels, without end."""
        images = self._context.sample.select(self._targets.images)
        workers = _workers(images.preprocessing.shape) if self._device.type == "cuda" else 0
        # Starting the workers takes time, so a small sample goes round several times.
        passes = math.ceil(1000 * _BATCH / len(images))
        for _ in count():
            order = torch.cat([torch.randperm(len(images)) for _ in range(passes)])
            rows = order.split(min(_BATCH, len(images)))[:-1]
            yield from zip(rows, images.batches(rows, workers), strict=True)

    def _loss(self, rows: Tensor, pixels: Tensor, score_views: Embed | None) -> Tensor:
        device, wanted = self._device, self._targets[rows]
        images = self._normalise(pixels.to(device))
        views = random_views(images, _BOLD_CROP if score_views else _SLIGHT_CROP)
        if score_views:
            logits, embeddings = score_views(views)
            logits = wanted.in_columns(logits)
        else:
            logits = wanted.logits.to(device)
            embeddings = None if self._embeddings is None else self._embeddings[rows].to(device)
        wanted = replace(wanted, logits=logits)
        importance = wanted.weights() / self._mean_weight
        return self._student.loss(self._trunk(views), wanted, importance, embeddings)

    def _model_if_there_is_time(self, views: int, deadline: float) -> Embed | None:
        """If it could score as many views as would be seen without it, in half the time."""
        scorer, spare = self._context.scorer, (deadline - monotonic()) / 2
        if views * scorer.seconds_per_image > spare:
            return None
        model = scorer.in_pytorch()
        images = self._context.teacher.example[:1].repeat(_BATCH, 1, 1, 1).to(self._device)
        # The first call is slow, and reading a result waits for the device.
        for _ in range(2):
            started = monotonic()
            model(images)[0].sum().item()
        return model if views * (monotonic() - started) / _BATCH <= spare else None
