"""What the model and the candidates give for the sample, in memory that ignores the class count."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property, partial
from itertools import compress, groupby
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import track
from dfbnet.export.int8.sample import IMAGES_AFTER_A_SEARCH, Int8Sample
from dfbnet.export.optimizer.forks import TappedModel, choose_forks
from dfbnet.export.optimizer.runner import Runner
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.work_folder import CHUNK, Arrays, WorkFolder
from dfbnet.export.trial_graphs import TrialGraph

# A network's outputs for these images of the sample, in rising order, some rows at a time.
Outputs: TypeAlias = Callable[[Sequence[int]], Iterator[Tensor]]


class Scorer:
    @torch.no_grad()
    def __init__(self, runner: Runner, teacher: Teacher, work: WorkFolder) -> None:
        """It raises if the back end cannot run the model."""
        self.runner, self._work = runner, work
        tapped = TappedModel(teacher, forks := choose_forks(teacher))
        self.main_stream = runner.prepare(tapped, "the model", None)
        with runner.opened(self.main_stream) as workspace:
            runner.run(workspace, (0, 1))
        widths = [part.shape[1] for part in tapped.parts(teacher.example)]

        def part(index: int, numbers: Sequence[int]) -> Iterator[Tensor]:
            # A copy, so that no one holds on to the other columns.
            chunks = self.outputs(self.main_stream, numbers)
            return (rows.split(widths, dim=1)[index].clone() for rows in chunks)

        self.logits: Outputs = partial(part, 0)
        self.pooled_features = {fork: partial(part, n) for n, fork in enumerate(forks, start=1)}

    def outputs(self, graph: TrialGraph, numbers: Sequence[int]) -> Iterator[Tensor]:
        runner, target = self.runner, self.runner.target
        with ExitStack() as stack:
            workspace = cache(lambda: stack.enter_context(runner.opened(graph, usable_cores())))

            def score(chunk: range) -> Arrays:
                return {"outputs": runner.run(workspace(), chunk)}

            # Whole chunks, so that leaving out an image does not void the scores of the others.
            chunks = [(n * CHUNK, list(own)) for n, own in groupby(numbers, lambda n: n // CHUNK)]
            for start, wanted in track(chunks, f"Running {graph.name}"):
                stop = min(start + CHUNK, numbers[-1] + 1)
                images = runner.sample.digests[start:stop]
                key = (graph.graph.file.sha256, target.backend, target.gpu, images)
                rows = self._work.cached(key, partial(score, range(start, stop)))["outputs"]
                yield torch.from_numpy(rows[np.subtract(wanted, start)])

    @cached_property
    def int8_ranges(self) -> Tensor:
        """The pixels that set the ranges of every candidate in int8."""
        images = self.runner.sample.select(scorable(self.logits, IMAGES_AFTER_A_SEARCH))
        chosen = Int8Sample.of(images.paths, images.preprocessing, after_a_search=True)
        return torch.from_numpy(chosen.for_ranges)


def finite(outputs: Outputs, numbers: Sequence[int]) -> list[int]:
    """Those of the images whose outputs are all finite."""
    is_finite = torch.cat([rows.isfinite().all(dim=1) for rows in outputs(numbers)])
    return list(compress(numbers, is_finite.tolist()))


def scorable(logits: Outputs, count: int) -> list[int]:
    """Those of the first images that the model can score. If most fail, the fault is its own."""
    if len(numbers := finite(logits, range(count))) <= count / 2:
        raise DfbnetError(
            f"the model's scores are not finite for {count - len(numbers)} of {count} images; "
            "check its weights, or try --precision fp32"
        )
    return numbers
