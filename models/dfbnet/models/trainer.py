"""The training loop."""

import ctypes
import logging
import math
import platform
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import track
from dfbnet.models.augment import augment
from dfbnet.models.dataset import Dataset
from dfbnet.models.optimisers import make_optimisers
from dfbnet.models.recipe import Phase, Preset
from dfbnet.models.residual import build_network
from dfbnet.models.resume import ResumeFile

log = logging.getLogger(__name__)

DISTILLATION_TEMPERATURE = 2.0


class Trainer:
    def __init__(self, preset: Preset, training: Dataset, held_out: Dataset) -> None:
        self._preset = preset
        self._training = training
        self._held_out = held_out
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        _tune_process()
        torch.manual_seed(preset.seed)
        self.network = build_network(
            preset.architecture, len(training.labels), preset.preprocessing
        )
        self.network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._flipped_first = torch.rand(len(training)) < 0.5
        log.info(
            f"Training on {self._device} with {len(training)} images; {len(held_out)} are held out"
        )

    def fit(self, progress: ResumeFile) -> None:
        """Trains from where `progress` left off, and saves to it after each epoch."""
        done = progress.restore_network(self.network) if progress.path.exists() else 0
        first = 0
        for phase in self._preset.phases:
            self.network.requires_grad_(False)
            trained = self._trained_in(phase).requires_grad_(True)
            optimisers = make_optimisers(trained, self._preset, phase.learning_rate)
            if first < done < first + phase.epochs:
                progress.restore_optimisers(optimisers)
            for epoch in range(max(first, done), first + phase.epochs):
                self._run_epoch(phase, optimisers, epoch, epoch - first)
                progress.save(epoch + 1, self.network, optimisers)
                self._report(phase, epoch)
            first += phase.epochs

    @torch.no_grad()
    def held_out_logits(self) -> Tensor:
        """Of shape (exits, images, classes)."""
        self.network.eval()
        batches = self._held_out.pixels.split(self._preset.batch_size)
        logits = [torch.stack(self.network(batch.to(self._device))).cpu() for batch in batches]
        return torch.cat(logits, dim=1)

    def _trained_in(self, phase: Phase) -> nn.Module:
        if phase.trains == "branches":
            return nn.ModuleList(list(self.network.heads)[:-1])
        return self.network.path(-1) if phase.trains == "main stream" else self.network

    def _run_epoch(
        self, phase: Phase, optimisers: Sequence[Optimizer], epoch: int, epoch_of_phase: int
    ) -> None:
        # Seeding each epoch afresh makes a resumed run the same as an unbroken one.
        torch.manual_seed(self._preset.seed + 1 + epoch)
        steps = math.ceil(len(self._training) / self._preset.batch_size)
        batches = torch.randperm(len(self._training)).tensor_split(steps)
        # Alternating flips show both views of an image in any two epochs; random ones may not.
        flipped = self._flipped_first ^ bool(epoch % 2)
        # What is frozen keeps its batch-norm statistics too.
        self.network.eval()
        self._trained_in(phase).train()
        for step, rows in enumerate(track(batches, f"Epoch {epoch + 1}/{self._preset.epochs}")):
            remaining = 1 - (epoch_of_phase + step / steps) / phase.epochs
            pixels = self._training.pixels[rows].to(self._device)
            pixels = augment(pixels, flipped[rows], self._preset.augmentation)
            logits = (
                [self.network.path(-1)(pixels)]
                if phase.trains == "main stream"
                else self.network(pixels)
            )
            loss = joint_loss(logits, self._training.classes[rows].to(self._device), self._preset)
            loss.backward()
            for optimiser in optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = optimiser.defaults["lr"] * remaining
                optimiser.step()
                optimiser.zero_grad()
        if not loss.isfinite():
            raise DfbnetError(f"training diverged in epoch {epoch + 1}: the loss is not finite")

    def _report(self, phase: Phase, epoch: int) -> None:
        correct = self.held_out_logits().argmax(dim=2) == self._held_out.classes
        accuracies = correct.float().mean(dim=1)[-1 if phase.trains == "main stream" else 0 :]
        shown = ", ".join(f"{accuracy:.2%}" for accuracy in accuracies.tolist())
        log.info("Epoch %d, %s: held-out accuracy %s", epoch + 1, phase.trains, shown)


def joint_loss(logits: Sequence[Tensor], classes: Tensor, preset: Preset) -> Tensor:
    """The sum over exits. Branches also learn from the main stream, but not the reverse."""
    *branches, main = logits
    softening = DISTILLATION_TEMPERATURE
    taught = (main.detach() / softening).softmax(dim=1)
    loss = functional.cross_entropy(main, classes, label_smoothing=preset.label_smoothing)
    for branch in branches:
        hard = functional.cross_entropy(branch, classes, label_smoothing=preset.label_smoothing)
        soft = functional.cross_entropy(branch / softening, taught) * softening**2
        loss = loss + torch.lerp(hard, soft, preset.distillation)
    return loss


def _tune_process() -> None:
    torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns each freed activation to the kernel, and faults it in again.
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
