"""Takes a network through the phases and epochs of its preset."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import track
from dfbnet.models.dataset import Dataset
from dfbnet.models.networks.builder import build_network
from dfbnet.models.training.augment import augment
from dfbnet.models.training.distributed import TrainingProcesses
from dfbnet.models.training.objective import Objective
from dfbnet.models.training.optimisers import make_optimisers, take_step
from dfbnet.models.training.precision import MixedPrecision
from dfbnet.models.training.presets.preset import Phase, Preset
from dfbnet.models.training.resume import ResumeFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """How a run uses its machine. None is what suits the device."""

    decoders: int | None = None
    mixed_precision: bool | None = None


class Trainer:
    def __init__(
        self,
        preset: Preset,
        training: Dataset,
        held_out: Dataset,
        processes: TrainingProcesses,
        hardware: Hardware,
    ) -> None:
        self._preset = preset
        self._training = training
        self._held_out = held_out
        self._processes = processes
        self._device = processes.device
        on_gpu = self._device.type == "cuda"
        # On a CPU, decoder processes would only take cores from the network.
        spare_cores = min(8, usable_cores() // torch.cuda.device_count()) if on_gpu else 0
        self._decoders = spare_cores if hardware.decoders is None else hardware.decoders
        self._precision = MixedPrecision(self._device, hardware.mixed_precision)

        self._steps = math.ceil(len(training) / preset.batch_size)
        if len(training) // self._steps < 2 * processes.size:
            raise DfbnetError(
                f"batch norm needs 2 images in each of {processes.size} process(es), and a batch "
                f"has {len(training) // self._steps}; use more images, or a larger batch_size"
            )
        torch.manual_seed(preset.seed)
        self.network = build_network(
            preset.architecture, len(training.labels), preset.preprocessing
        )
        self.network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._flipped_first = torch.rand(len(training)) < 0.5
        log.info(
            f"Training on {processes.size} x {self._device.type} with {len(training)} images; "
            f"{len(held_out)} are held out"
        )

    def fit(self, progress: ResumeFile) -> None:
        """Trains from where `progress` left off, and saves to it after each epoch."""
        resuming = self._processes.from_leader(progress.path.exists)
        done = progress.restore_network(self.network) if resuming else 0
        first = 0
        for phase in self._preset.phases:
            self.network.requires_grad_(False)
            trained = self._trained_in(phase).requires_grad_(True)
            optimisers = make_optimisers(trained, self._preset, phase.learning_rate)
            if first < done < first + phase.epochs:
                progress.restore_optimisers(optimisers)
            objective = self._processes.sharing_gradients(
                Objective(self.network, phase, self._preset)
            )
            for epoch in range(max(first, done), first + phase.epochs):
                self._run_epoch(phase, objective, optimisers, epoch, epoch - first)
                if self._processes.is_leader:
                    progress.save(epoch + 1, self.network, optimisers)
                    self._report(phase, epoch)
            # DDP's hooks on the weights must be gone before the next phase sets its own.
            del objective
            first += phase.epochs

    @torch.no_grad()
    def held_out_logits(self) -> Tensor:
        """Of shape (exits, images, classes)."""
        self.network.eval()
        rows = torch.arange(len(self._held_out)).split(self._share_of_batch)
        batches = self._held_out.images.batches(rows, self._decoders, self._device.type == "cuda")
        logits = [torch.stack(self.network(batch.to(self._device))).cpu() for batch in batches]
        return torch.cat(logits, dim=1)

    @property
    def _share_of_batch(self) -> int:
        return self._preset.batch_size // self._processes.size

    def _trained_in(self, phase: Phase) -> nn.Module:
        if phase.trains == "branches":
            return nn.ModuleList(list(self.network.heads)[:-1])
        return self.network.path(-1) if phase.trains == "main stream" else self.network

    def _run_epoch(
        self,
        phase: Phase,
        objective: nn.Module,
        optimisers: Sequence[Optimizer],
        epoch: int,
        epoch_of_phase: int,
    ) -> None:
        processes = self._processes
        # Seeding each epoch afresh makes a resumed run the same as an unbroken one.
        seed = torch.manual_seed(self._preset.seed + 1 + epoch).initial_seed()
        whole_batches = torch.randperm(len(self._training)).tensor_split(self._steps)
        batches = [rows[processes.rank :: processes.size] for rows in whole_batches]
        if not processes.is_leader:
            torch.manual_seed(hash((seed, processes.rank)))
        # Alternating flips show both views of an image in any two epochs; random ones may not.
        flipped = self._flipped_first ^ bool(epoch % 2)
        # What is frozen keeps its batch-norm statistics too.
        self.network.eval()
        self._trained_in(phase).train()
        loaded = self._training.images.batches(batches, self._decoders, self._device.type == "cuda")
        title = f"Epoch {epoch + 1}/{self._preset.epochs}"
        for step, rows in enumerate(track(batches, title) if processes.is_leader else batches):
            pixels = next(loaded).to(self._device, non_blocking=True)
            pixels = augment(pixels, flipped[rows], self._preset.augmentation)
            with self._precision.autocast():
                loss = objective(pixels, self._training.classes[rows].to(self._device))
            rate_share = phase.rate_share(epoch_of_phase + step / self._steps)
            take_step(loss, optimisers, rate_share, self._precision.scaler)
        if not loss.isfinite():
            raise DfbnetError(
                f"training diverged in epoch {epoch_of_phase + 1} of its phase: the loss is not "
                "finite"
            )

    def _report(self, phase: Phase, epoch: int) -> None:
        correct = self.held_out_logits().argmax(dim=2) == self._held_out.classes
        accuracies = correct.float().mean(dim=1)[-1 if phase.trains == "main stream" else 0 :]
        shown = ", ".join(f"{accuracy:.2%}" for accuracy in accuracies.tolist())
        log.info("Epoch %d, %s: held-out accuracy %s", epoch + 1, phase.trains, shown)
