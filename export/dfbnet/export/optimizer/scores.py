"""What the model and the candidates give for the sample, in memory that ignores the class count."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import compress, groupby
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.runtime.task import Confidences, Decisions, Task
from dfbnet.engines.terminal import track
from dfbnet.export.int8.sample import IMAGES_AFTER_A_SEARCH, Int8Sample
from dfbnet.export.optimizer.forks import TappedModel, choose_forks
from dfbnet.export.optimizer.runner import Runner
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.work_folder import CHUNK, Arrays, WorkFolder
from dfbnet.export.trial_graphs import TrialGraph

# A network's outputs for these images of the sample, in rising order, some rows at a time.
Outputs: TypeAlias = Callable[[Sequence[int]], Iterator[Tensor]]

# A head learns the classes that the sample has, up to this many. All others share one column.
_MOST_COLUMNS = 1000
_INVERSE_TEMPERATURES = torch.logspace(-3, 3, 49, base=2)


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


@dataclass(frozen=True)
class Targets:
    """The main stream's answers, as the branches learn them."""

    task: Task
    # Their numbers in the sample.
    images: Sequence[int]
    decisions: Decisions
    # For each class, its column of `log_probabilities`.
    column_of: Tensor
    log_probabilities: Tensor

    @classmethod
    def of(cls, task: Task, logits: Outputs, images: Sequence[int]) -> Self:
        """A first pass finds the columns, and a second fills them."""
        decided, classes = [], 0
        for rows in logits(images):
            decided.append(task.decide(task.scores(rows).numpy()))
            classes = rows.shape[1]
        counts = torch.from_numpy(decisions := np.concatenate(decided)).bincount(minlength=classes)
        columns = min(_MOST_COLUMNS, int(counts.count_nonzero()))
        column_of = torch.full((classes,), columns)
        column_of[counts.argsort(descending=True, stable=True)[:columns]] = torch.arange(columns)
        unfilled = cls(task, images, decisions, column_of, torch.empty(0))
        filled = torch.cat([unfilled.in_columns(rows) for rows in logits(images)])
        return replace(unfilled, log_probabilities=filled)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, part: slice) -> Self:
        own = (self.images[part], self.decisions[part], self.column_of)
        return type(self)(self.task, *own, self.log_probabilities[part])

    def in_columns(self, logits: Tensor) -> Tensor:
        """Log-probabilities, with the classes that share a column added up."""
        scores, column_of = self.task.scores(logits), self.column_of.to(logits.device)
        summed = scores.new_zeros(len(scores), int(self.column_of.max()) + 1)
        return summed.index_add(1, column_of, scores).clamp(min=1e-30).log()


@dataclass(frozen=True)
class BranchAnswers:
    """A branch's, for the last so many of the targets."""

    decisions: Decisions
    confidences: Confidences
    # Where the decision is not the main stream's.
    changed: np.ndarray
    inverse_temperature: float = 1

    @classmethod
    def calibrated(cls, logits: Iterable[Tensor], targets: Targets) -> Self:
        """At the temperature that makes the main stream's answers likeliest.

        A confidence is then the chance that the main stream agrees, and is never raised further.
        """
        task, scales = targets.task, _INVERSE_TEMPERATURES
        decided, gates, likelihood = list[Decisions](), [], torch.zeros(len(scales))
        for rows in logits:
            wanted = torch.from_numpy(targets.decisions[sum(map(len, decided)) :][: len(rows)])
            # Where the logits are not finite, the branch is sure of nothing.
            rows = rows.where(rows.isfinite().all(dim=1, keepdim=True), 0)
            decided.append(task.decide(task.scores(rows).numpy()))
            gaps = rows - rows.amax(dim=1, keepdim=True)
            gates.append(np.stack([task.gate(task.scores(gaps * s).numpy()) for s in scales], 1))
            # In logarithms, since the probability of the wanted class may underflow.
            totals = torch.stack([(gaps * s).logsumexp(dim=1) for s in scales], dim=1)
            likelihood += (gaps.gather(1, wanted[:, None]) * scales - totals).sum(dim=0)
        # A branch that made no mistake here would otherwise be sharpened without end.
        best = int((likelihood - scales.log().square()).argmax())
        changed = task.differ(decisions := np.concatenate(decided), targets.decisions)
        return cls(decisions, np.concatenate(gates)[:, best].copy(), changed, float(scales[best]))

    def __len__(self) -> int:
        return len(self.decisions)

    @property
    def gate_loss(self) -> float:
        """The share of answers changed, averaged over every threshold. Lower is better.

        It is steadier than the speed-up at one bound, which rests on a handful of mistakes.
        """
        surest_first = self.changed[(-self.confidences).argsort(kind="stable")]
        return float(surest_first.cumsum().mean()) / len(self)
