"""A search for the preprocessing with which a model gives known answers."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.runtime.tasks.many_labels import ManyLabels
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.preprocessing import variants
from dfbnet.export.optimizer.preprocessing.expected_answers import LabelSet
from dfbnet.export.optimizer.teacher import BATCH_SIZE, Teacher
from dfbnet.models.dataset import Images
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.networks.network import Normalise

# How many answers differ, and by how much in all.
Loss: TypeAlias = tuple[float, float]

_PERFECT: Loss = (0, 0)
# In logits: two probabilities that are within a tenth of each other.
_NEAR_TIE = 0.1
# Settings are tried on the images that tell them apart best, and only the winner on all.
_WORST_IMAGES = 16
_ROUNDS = 3
# Most settings fail on the first few images, and are not run on the others.
_AT_A_TIME = 2


@dataclass(frozen=True)
class ExpectedAnswer:
    image: Path
    answer: LabelSet


class PreprocessingSearch:
    def __init__(self, teacher: Teacher, expected: Sequence[ExpectedAnswer]) -> None:
        self._device, self._task, self._expected = teacher.device, teacher.task, expected
        self._network = teacher.network
        if teacher.device.type != "cpu":
            self._network = copy.deepcopy(teacher.network).to(teacher.device)
        self._known: dict[tuple[Preprocessing, ExpectedAnswer], float] = {}

    def differing(self, preprocessing: Preprocessing, title: str = "") -> int:
        return sum(margin < 0 for margin in self._margins(preprocessing, self._expected, title))

    def has_only_near_ties(self, preprocessing: Preprocessing) -> bool:
        """Whether every answer that differs is a near tie."""
        return min(self._margins(preprocessing, self._expected)) > -_NEAR_TIE

    def closest(self, preprocessing: Preprocessing, options: PreprocessingOptions) -> Preprocessing:
        """The best fit, starting from `preprocessing`, among those that `options` allow."""
        tried, worst = [preprocessing], dict[ExpectedAnswer, None]()
        while len(tried) <= _ROUNDS and self.differing(
            tried[-1], "Checking the best preprocessing"
        ):
            worst |= dict.fromkeys(self._worst_first(tried[-1])[:_WORST_IMAGES])
            if (better := self._improve(tried[-1], list(worst), options)) in tried:
                break
            tried.append(better)
        return min(tried, key=self.differing)

    def as_good_as(
        self, preprocessing: Preprocessing, options: PreprocessingOptions
    ) -> Preprocessing | None:
        """A common preprocessing that differs by more than its filter, and fits as well."""
        rows, fewest = self._worst_first(preprocessing), self.differing(preprocessing)
        others = dict.fromkeys(
            _changed(preprocessing, changes, options) for changes in variants.unlike(preprocessing)
        )
        others.pop(_changed(preprocessing, {}, options), None)
        for other in track(list(others), "Ruling out other preprocessing"):
            if self._loss(other, rows, (fewest, math.inf))[0] <= fewest:
                return other
        return None

    def _improve(
        self,
        preprocessing: Preprocessing,
        rows: Sequence[ExpectedAnswer],
        options: PreprocessingOptions,
    ) -> Preprocessing:
        """One aspect at a time, since all their combinations would take hours."""
        geometries = [*variants.geometries(preprocessing)]
        colours, stepped = [*variants.colours(preprocessing)], [*variants.with_steps(preprocessing)]
        # A single change that fixes all is likelier to be right than several that happen to.
        usual = [*colours, *geometries, *variants.named(preprocessing), *stepped]
        usual += variants.pairs(preprocessing)
        for changes in track(usual, "Trying the usual preprocessing"):
            tried = _changed(preprocessing, changes, options)
            if self._loss(tried, rows, _PERFECT) == _PERFECT:
                return tried
        found, least = preprocessing, self._loss(preprocessing, rows)
        # Steps come last, since with the wrong mean, a padding's colour can lower the loss.
        for aspect in track([geometries, colours, geometries + stepped], "Trying the others"):
            for changes in aspect:
                tried = _changed(found, changes, options)
                if (loss := self._loss(tried, rows, least)) < least:
                    found, least = tried, loss
                if least == _PERFECT:
                    return found
        return found

    def _loss(
        self,
        preprocessing: Preprocessing,
        rows: Sequence[ExpectedAnswer],
        to_beat: Loss = (math.inf, 0),
    ) -> Loss:
        """Stops early, with a partial loss, once that is above `to_beat`."""
        count, total = 0, 0.0
        for start in range(0, len(rows), _AT_A_TIME):
            margins = self._margins(preprocessing, rows[start : start + _AT_A_TIME])
            short = [-margin for margin in margins if margin < 0]
            if (count := count + len(short), total := total + sum(short)) > to_beat:
                break
        return count, total

    def _worst_first(self, preprocessing: Preprocessing) -> list[ExpectedAnswer]:
        margins = dict(
            zip(self._expected, self._margins(preprocessing, self._expected), strict=True)
        )
        return sorted(self._expected, key=margins.__getitem__)

    @torch.no_grad()
    def _margins(
        self, preprocessing: Preprocessing, rows: Sequence[ExpectedAnswer], title: str = ""
    ) -> list[float]:
        new = [row for row in rows if (preprocessing, row) not in self._known]
        batches = [new[start : start + BATCH_SIZE] for start in range(0, len(new), BATCH_SIZE)]
        for batch in track(batches, title) if title and new else batches:
            pixels = Images([row.image for row in batch], preprocessing)[range(len(batch))]
            logits = self._network(Normalise(preprocessing)(pixels).to(self._device)).cpu()
            for row, own in zip(batch, logits, strict=True):
                self._known[preprocessing, row] = float(
                    self._margin(own, row.answer).nan_to_num(-1e9)
                )
        return [self._known[preprocessing, row] for row in rows]

    def _margin(self, logits: Tensor, answer: LabelSet) -> Tensor:
        """How far the logits are from another decision. Below 0, the answer differs."""
        expected = torch.tensor([number for label in answer for number in label], dtype=torch.long)
        if not isinstance(self._task, ManyLabels):
            return logits[expected].max() - logits.index_fill(0, expected, -math.inf).max()
        above = logits - torch.from_numpy(self._task.cutoff_logits)
        extra = above.index_fill(0, expected, -math.inf).max()
        return torch.stack([-extra, *(above[list(label)].max() for label in answer)]).min()


def _changed(
    preprocessing: Preprocessing, changes: dict[str, Any], options: PreprocessingOptions
) -> Preprocessing:
    return options.over(**dict(preprocessing) | changes)
