"""The frozen main stream, the images that it has scored, and the clock that all is timed by."""

from collections.abc import Iterator, Sequence
from time import perf_counter

import numpy as np
import torch
from torch import Tensor, nn

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import track
from dfbnet.models.dataset import Images
from dfbnet.models.networks.network import Normalise
from dfbnet.models.sources.pretrained import Pretrained
from dfbnet.models.synthetic import synthetic_pixels
from dfbnet.models.tracing.capture import capture

BATCH_SIZE = 16
_TIMING_ROUNDS = 9


class Teacher:
    @torch.no_grad()
    def __init__(self, model: Pretrained) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.preprocessing = model.preprocessing
        self._normalise = Normalise(model.preprocessing)
        # Normalised, and on the CPU, which is where networks are traced.
        self.example = self._normalise(synthetic_pixels(2, model.preprocessing.size)).contiguous()
        self.network = capture(model.network, self.example, model.name)
        shape = self.network(self.example).shape
        if len(shape) != 2 or shape[1] < 2:
            raise DfbnetError(
                f"{model.name} is not a classifier of two or more classes: its output for one "
                f"image has the shape {tuple(shape[1:])}"
            )
        self.classes = shape[1]
        self.place(self.network)
        self.place(self._normalise)

    def place(self, module: nn.Module) -> None:
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def inputs(self, images: Images, batches: Sequence[Tensor], title: str) -> Iterator[Tensor]:
        """Normalised batches, on the device."""
        loaded = images.batches(batches, workers=4 if self.device.type == "cuda" else 0)
        for _ in track(batches, title):
            yield self._normalise(next(loaded).to(self.device))

    def every_input(self, images: Images, title: str) -> Iterator[Tensor]:
        return self.inputs(images, torch.arange(len(images)).split(BATCH_SIZE), title)

    @torch.no_grad()
    def logits(self, images: Images) -> Tensor:
        batches = self.every_input(images, "Running the main stream")
        logits = torch.cat([self.network(batch).cpu() for batch in batches])
        if not logits.isfinite().all():
            raise DfbnetError("the model's scores are not finite; check its weights")
        return logits

    @torch.no_grad()
    def shares_of_time(self, modules: Sequence[nn.Module], fork: int = 0) -> list[float]:
        """The time of each of a row of modules that starts at `fork`, over the main stream's."""
        # One image would leave a GPU idle between launches, which serving does not.
        rows = 32 if self.device.type == "cuda" else 1
        image = self.example[:1].expand(rows, -1, -1, -1).to(self.device)
        image = image.contiguous(memory_format=torch.channels_last)
        features = self.network.part(0, fork)(image)
        rounds = [
            [*self._seconds([self.network], image), *self._seconds(modules, features)]
            for _ in range(_TIMING_ROUNDS)
        ]
        main, *others = np.median(rounds, axis=0)
        return [float(seconds / main) for seconds in others]

    def _seconds(self, modules: Sequence[nn.Module], features: Tensor) -> list[float]:
        clock = [self._now()]
        for module in modules:
            features = module(features)
            clock.append(self._now())
        return list(np.diff(clock))

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return perf_counter()
