"""The model's and the candidates' outputs for the sample, in chunks, so that memory is bounded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property, partial
from itertools import compress
from time import monotonic
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.engines.terminal import track
from dfbnet.export.int8.sample import IMAGES_AFTER_A_SEARCH, Int8Sample
from dfbnet.export.optimizer.forks import choose_forks, tapped_model
from dfbnet.export.optimizer.runner import Runner
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.work_folder import CHUNK, WorkFolder
from dfbnet.export.trial_graphs import TrialGraph

# A network's outputs for these images of the sample, some rows at a time.
Outputs: TypeAlias = Callable[[Sequence[int]], Iterator[Tensor]]
# The scores that the model gave for a file in service, if it did.
ServedScores: TypeAlias = Callable[[ImageFile], Scores | None]


class Scorer:
    @torch.no_grad()
    def __init__(
        self, runner: Runner, teacher: Teacher, work: WorkFolder, served: ServedScores | None = None
    ) -> None:
        """Raises if the back end cannot run the model."""
        self.runner, self._teacher, self._work, self._served = runner, teacher, work, served
        self._forks, started = choose_forks(teacher), monotonic()
        tapped = tapped_model(teacher, self._forks)
        self.full_model = runner.prepare(tapped, "the model", None)
        with runner.opened(self.full_model, usable_cores()) as workspace:
            runner.run(workspace, (0, 1))
            self.seconds_to_build = monotonic() - started
            self.seconds_per_image = runner.seconds_per_image(workspace)
        self._widths = widths = [part.shape[1] for part in tapped.parts(teacher.example)]

        def part(index: int, numbers: Sequence[int]) -> Iterator[Tensor]:
            # A copy, so that no one holds on to the other columns.
            chunks = self.outputs(self.full_model, numbers)
            return (rows.split(widths, dim=1)[index].clone() for rows in chunks)

        self.logits: Outputs = partial(part, 0)
        self.pooled_features = {f: partial(part, n) for n, f in enumerate(self._forks, start=1)}
        has_embedding = len(widths) > 1 + len(self._forks)
        self.embedding: Outputs | None = partial(part, -1) if has_embedding else None

    def outputs(self, graph: TrialGraph, numbers: Sequence[int]) -> Iterator[Tensor]:
        runner, key, digests = self.runner, self._key(graph), self.runner.sample.digests
        with ExitStack() as stack:
            workspace = cache(lambda: stack.enter_context(runner.opened(graph, usable_cores())))

            def score(missing: list[int]) -> Scores:
                return runner.run(workspace(), missing)

            for start in track(range(0, len(numbers), CHUNK), f"Running {graph.name}"):
                images = {digests[n]: n for n in numbers[start : start + CHUNK]}
                yield torch.from_numpy(self._work.cached(key, images, score))

    def model_scores(self, numbers: Sequence[int]) -> Iterator[Scores]:
        """An image at a time. The model runs only for those that it did not score in service."""
        paths, served = self.runner.sample.images.paths, self._served or (lambda _: None)
        is_known = [served(paths[number]) is not None for number in numbers]
        unknown = [number for number, known in zip(numbers, is_known, strict=True) if not known]
        chunks = (self._teacher.task.scores(rows).numpy() for rows in self.logits(unknown))
        computed = (row for chunk in chunks for row in chunk)
        for number, known in zip(numbers, is_known, strict=True):
            yield np.asarray(served(paths[number])) if known else next(computed)

    def unscored(self) -> int:
        """How many images of the sample the model has yet to see."""
        return len({*self.runner.sample.digests} - self._work.images(self._key(self.full_model)))

    def score_pixels(self, model: Workspace, pixels: Tensor) -> list[Tensor]:
        """The logits and any embedding, for images that are not in the sample.

        `model` is `full_model`, opened. PyTorch would run a model that came as ONNX on the CPU.
        """
        rows = torch.from_numpy(self.runner.run_pixels(model, pixels.cpu().numpy()))
        logits, *others = rows.to(pixels.device).split(self._widths, dim=1)
        return [logits, *others[len(self._forks) :]]

    def _key(self, graph: TrialGraph) -> tuple[object, ...]:
        target, resizing = self.runner.target, self.runner.sample.images.resizing
        return graph.graph.file.sha256, target.backend, target.gpu, resizing

    @cached_property
    def int8_ranges(self) -> Tensor:
        """The pixels that set the ranges of every candidate in int8."""
        images = self.runner.sample.select(scorable(self.logits, IMAGES_AFTER_A_SEARCH))
        chosen = Int8Sample.of(images.paths, images.preprocessing, after_a_search=True)
        return torch.from_numpy(chosen.for_ranges)


def finite(outputs: Outputs, numbers: Sequence[int]) -> list[int]:
    """The images whose outputs are all finite."""
    is_finite = torch.cat([rows.isfinite().all(dim=1) for rows in outputs(numbers)])
    return list(compress(numbers, is_finite.tolist()))


def scorable(logits: Outputs, count: int) -> list[int]:
    """Which of the first `count` images the model can score. If most fail, it is broken."""
    if len(numbers := finite(logits, range(count))) <= count / 2:
        raise DfbnetError(
            f"the model's scores are not finite for {count - len(numbers)} of {count} images; "
            "check its weights, or try --precision fp32"
        )
    return numbers
