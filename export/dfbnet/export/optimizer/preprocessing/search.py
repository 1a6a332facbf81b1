"""A search for the preprocessing with which a model gives known answers."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias, get_args

import numpy as np
import torch
from torch import Tensor

from dfbnet.engines.bundle.model_metadata import Interpolation, Preprocessing, Rounding
from dfbnet.engines.images.resizing import is_opencv
from dfbnet.engines.runtime.tasks.many_labels import ManyLabels
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.preprocessing.expected_answers import LabelSet
from dfbnet.export.optimizer.teacher import BATCH_SIZE, Teacher
from dfbnet.models.dataset import Images
from dfbnet.models.loaders.named_preprocessing import (
    NAMED_PREPROCESSING,
    USUAL_NORMALISATIONS,
    as_grey,
)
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
_CROP_SHARES = (1, 0.875, 0.95, 0.9)
_USUAL = ("bilinear", "opencv-linear", "bicubic")
# Relative differences that matter no more than the filter, as between ImageNet's mean and CLIP's.
_SAME_MARGIN, _SAME_NORMALISATION = 0.08, 0.25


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
            _changed(preprocessing, changes, options) for changes in _unlike(preprocessing)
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
        geometries, colours = list(_geometries(preprocessing)), list(_colours(preprocessing))
        # A single change that fixes all is likelier to be right than several that happen to.
        by_opencv = (_squashed(preprocessing, "opencv-linear") | item for item in colours)
        usual = [*colours, *geometries, *_named(preprocessing), *by_opencv]
        for changes in track(usual, "Trying the usual preprocessing"):
            tried = _changed(preprocessing, changes, options)
            if self._loss(tried, rows, _PERFECT) == _PERFECT:
                return tried
        found, least = preprocessing, self._loss(preprocessing, rows)
        for aspect in track([geometries, colours, geometries], "Trying the others"):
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


def _named(preprocessing: Preprocessing) -> list[dict[str, Any]]:
    return [
        item.at(preprocessing.size, preprocessing.channels == "grey")
        for item in NAMED_PREPROCESSING.values()
    ]


def _unlike(preprocessing: Preprocessing) -> Iterator[dict[str, Any]]:
    """Each named preprocessing's geometry, its colours, and both, where they clearly differ."""
    for named in _named(preprocessing):
        geometry, colours = {"squash": named["squash"]}, {"channels": named["channels"]}
        if abs(named["resize"] - preprocessing.scaled[0]) > _SAME_MARGIN * preprocessing.size:
            geometry |= {"resize": named["resize"], "resize_width": None}
        normalisation = (*named["mean"], *named["std"])
        if not np.allclose(
            normalisation, (*preprocessing.mean, *preprocessing.std), rtol=_SAME_NORMALISATION
        ):
            colours |= {"mean": named["mean"], "std": named["std"]}
        yield from (geometry, colours, geometry | colours)
        # OpenCV reads BGR, so any mean and std may come in that order.
        if preprocessing.channels == "bgr":
            yield colours | {"channels": "bgr"}


def _squashed(preprocessing: Preprocessing, interpolation: str) -> dict[str, Any]:
    geometry = {"resize": preprocessing.size, "resize_width": None, "squash": True}
    return geometry | {"interpolation": interpolation}


def _geometries(preprocessing: Preprocessing) -> Iterator[dict[str, Any]]:
    """The likeliest first."""
    own_rounding = {
        name: getattr(preprocessing, name) for name in ("resize_rounding", "crop_rounding")
    }
    sizes = [*(int(preprocessing.size / share) for share in _CROP_SHARES), preprocessing.size + 8]
    for resize, interpolation, squash in product(dict.fromkeys(sizes), _USUAL, (True, False)):
        geometry = {"resize": resize, "resize_width": None, "squash": squash}
        geometry |= {"interpolation": interpolation, **own_rounding}
        if squash or not is_opencv(interpolation):
            yield geometry
        else:
            # With no smoothing, a shift by one pixel is as bad as another filter.
            for rounding in get_args(Rounding):
                yield geometry | {"crop_rounding": "down", "resize_rounding": rounding}
    for interpolation in get_args(Interpolation):
        yield {"interpolation": interpolation}
        yield _squashed(preprocessing, interpolation)
    for of_the_resize, of_the_crop in product(get_args(Rounding), repeat=2):
        yield {"resize_rounding": of_the_resize, "crop_rounding": of_the_crop}


def _colours(preprocessing: Preprocessing) -> Iterator[dict[str, Any]]:
    for normalisation in (
        {"mean": preprocessing.mean, "std": preprocessing.std},
        *USUAL_NORMALISATIONS,
    ):
        if preprocessing.channels == "grey":
            yield as_grey(normalisation)
        else:
            yield from (normalisation | {"channels": order} for order in ("rgb", "bgr"))
