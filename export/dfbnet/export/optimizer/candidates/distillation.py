"""Training every layer of a branch to give the main stream's scores.

It is trained once, with the last fold of the images held out, and is judged on that fold alone.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.branch_answers import BranchAnswers
from dfbnet.export.optimizer.candidates.heads import FOLDS, scaled
from dfbnet.export.optimizer.candidates.kind import Body, Candidate, Context
from dfbnet.export.optimizer.targets import Targets
from dfbnet.export.optimizer.teacher import BATCH_SIZE
from dfbnet.models.networks.network import Normalise
from dfbnet.models.training.descent import descend
from dfbnet.models.training.presets.recipe import Phase

log = logging.getLogger(__name__)


class Distillation:
    def __init__(self, context: Context, targets: Targets) -> None:
        self._context = context
        split = len(targets) - len(targets) // FOLDS
        self.training, self.held_out = targets[:split], targets[split:]

    def candidates(
        self,
        body: Body,
        head: nn.Module,
        optimisers: Sequence[torch.optim.Optimizer],
        phase: Phase,
        method: str,
    ) -> Iterator[Candidate]:
        """One, unless its training diverges. Body and head are on the teacher's device."""
        try:
            self._train(body, nn.Sequential(body.network, head), optimisers, phase)
        except DfbnetError as error:
            log.warning("Not trying %s, %s: %s", body.description, method, error)
            return
        priced = self._context.price(body)
        with torch.no_grad():
            logits = map(head, priced.outputs(self.held_out.images))
            found = BranchAnswers.calibrated(logits, self.held_out)
        yield Candidate(priced, method, partial(scaled, head, found.inverse_temperature), found)

    def _train(
        self,
        body: Body,
        branch: nn.Module,
        optimisers: Sequence[torch.optim.Optimizer],
        phase: Phase,
    ) -> None:
        device, targets = self._context.teacher.device, self.training
        images = self._context.sample.select(targets.images)
        normalise = Normalise(images.preprocessing).to(device)
        trunk = self._context.teacher.network.part(0, body.fork).to(device)
        importance = targets.importance()

        def loss_on(rows: Tensor, pixels: Tensor) -> Tensor:
            logits = branch(trunk(_augmented(normalise(pixels.to(device)))))
            losses = targets.cross_entropy(
                targets.in_columns(logits), targets.logits[rows].to(device)
            )
            return (losses * importance[rows].to(device)).mean()

        for epoch in range(phase.epochs):
            steps = math.ceil(len(targets) / BATCH_SIZE)
            batches = torch.randperm(len(targets)).tensor_split(steps)
            loaded = images.batches(batches, workers=4 if device.type == "cuda" else 0)
            shown = track(batches, f"Training {body.description}, epoch {epoch + 1}/{phase.epochs}")
            descend(map(loss_on, shown, loaded), steps, list(optimisers), phase, epoch)
        for weight in branch.cpu().eval().state_dict(keep_vars=True).values():
            weight.detach_()


def _augmented(batch: Tensor) -> Tensor:
    """Flipped at random and shifted a little, which seldom changes the main stream's answer."""
    height, width = batch.shape[2:]
    margin = max(1, min(height, width) // 16)
    flipped = torch.rand(len(batch), 1, 1, 1, device=batch.device) < 0.5
    padded = functional.pad(torch.where(flipped, batch.flip(3), batch), [margin] * 4, "reflect")
    top, left = torch.randint(2 * margin + 1, (2,)).tolist()
    moved = padded[:, :, top : top + height, left : left + width]
    return moved.contiguous(memory_format=torch.channels_last)
