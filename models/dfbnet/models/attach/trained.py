"""Branches that learn all their layers: a borrowed network fine-tuned, or a new one on the trunk.

Each is trained once, with the last fold of the images held out, and is judged on that fold alone.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfbnet.models.attach.answers import Answers, Targets, in_columns
from dfbnet.models.attach.candidate import Body, BranchCandidate, TimedBody
from dfbnet.models.attach.forks import Fork
from dfbnet.models.attach.heads import FOLDS, best_candidate, scaled
from dfbnet.models.attach.residual_branch import new_branch
from dfbnet.models.attach.teacher import BATCH_SIZE, Teacher
from dfbnet.models.dataset import Images
from dfbnet.models.training.descent import descend
from dfbnet.models.training.optimisers import muon_and_adam
from dfbnet.models.training.presets.recipe import Phase

_NEW_RATE = 0.03
_TUNING_EPOCHS = 3
# As a share of each tensor's size: folded batch norms leave those far apart.
_TUNING_RATE = 1e-3


class BranchTrainer:
    def __init__(
        self, teacher: Teacher, images: Images, targets: Targets, time: Callable[[Body], TimedBody]
    ) -> None:
        self._teacher = teacher
        self._images = images
        self._targets = targets
        self._time = time
        self.held_out = len(targets) // FOLDS
        self._learnt = len(targets) - self.held_out

    def fine_tune(self, frozen: TimedBody) -> BranchCandidate:
        targets, rows = self._targets, slice(self._learnt)
        learnt = replace(targets, classes=targets.classes[rows], logits=targets.logits[rows])
        head = best_candidate(frozen, learnt).head()
        branch = copy.deepcopy(nn.Sequential(frozen.body.network, head)).to(self._teacher.device)
        optimisers: list[torch.optim.Optimizer] = [
            torch.optim.Adam([weight.requires_grad_()], _TUNING_RATE * _typical_size(weight))
            for weight in branch.state_dict(keep_vars=True).values()
            if weight.is_floating_point() and weight.any()
        ]
        phase = Phase(trains="branches", epochs=_TUNING_EPOCHS, learning_rate=_TUNING_RATE)
        self._train(nn.Identity(), branch, optimisers, phase, "Fine-tuning")
        body = replace(frozen.body, network=branch[0], own_head=None)
        return self._candidate(body, branch[1], "fine-tuned")

    def grow(self, fork: Fork, epochs: int) -> BranchCandidate:
        trunk = self._teacher.network.part(0, fork.steps)
        branch = new_branch(self._teacher, fork).to(self._teacher.device).train()
        phase = Phase(trains="branches", epochs=epochs, learning_rate=_NEW_RATE)
        self._train(trunk, branch, muon_and_adam(branch, _NEW_RATE), phase, "Training a new branch")
        body = Body(f"a new branch, {fork.work:.0%} of the way", branch[:-1], fork=fork.steps)
        return self._candidate(body, branch[-1], "trained")

    def _train(
        self,
        trunk: nn.Module,
        branch: nn.Module,
        optimisers: list[torch.optim.Optimizer],
        phase: Phase,
        title: str,
    ) -> None:
        device = self._teacher.device
        column_of = self._targets.column_of.to(device)
        trunk.to(device)

        def loss_on(batch: Tensor, rows: Tensor) -> Tensor:
            said = in_columns(branch(trunk(_moved(batch))), column_of)
            return -(self._targets.logits[rows].exp().to(device) * said).sum(dim=1).mean()

        for epoch in range(phase.epochs):
            batches = torch.randperm(self._learnt).tensor_split(
                math.ceil(self._learnt / BATCH_SIZE)
            )
            progress = f"{title}, epoch {epoch + 1}/{phase.epochs}"
            inputs = self._teacher.inputs(self._images, batches, progress)
            descend(map(loss_on, inputs, batches), len(batches), optimisers, phase, epoch)
        for weight in branch.cpu().eval().state_dict(keep_vars=True).values():
            weight.detach_()

    @torch.no_grad()
    def _candidate(self, body: Body, head: nn.Module, method: str) -> BranchCandidate:
        timed = self._time(body)

        def held_out_logits() -> Iterator[Tensor]:
            passed = 0
            for rows in timed.outputs(len(self._targets)):
                if len(kept := rows[max(0, self._learnt - passed) :]):
                    yield head(kept)
                passed += len(rows)

        answers = Answers.tempered(held_out_logits(), self._targets.classes[self._learnt :])
        return BranchCandidate(timed, method, partial(scaled, head, answers.scale), answers)


def _typical_size(weight: Tensor) -> float:
    return float(weight.detach().square().mean().sqrt())


def _moved(batch: Tensor) -> Tensor:
    """Flipped at random and shifted a little, which seldom changes the main stream's answer."""
    height, width = batch.shape[2:]
    margin = max(1, min(height, width) // 16)
    flipped = torch.rand(len(batch), 1, 1, 1, device=batch.device) < 0.5
    padded = functional.pad(torch.where(flipped, batch.flip(3), batch), [margin] * 4, "reflect")
    top, left = torch.randint(2 * margin + 1, (2,)).tolist()
    moved = padded[:, :, top : top + height, left : left + width]
    return moved.contiguous(memory_format=torch.channels_last)
