"""A user's folder of images, run once through every exit."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.evaluation.record import Classes, Record
from dfbnet.engines.model import Model
from dfbnet.engines.terminal import track

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    paths: list[Path]
    record: Record
    truth: Classes | None
    skipped: list[Path]

    @property
    def reference(self) -> Classes:
        """What answers are judged by: the labels or, without them, the main stream."""
        return self.record.main_answers if self.truth is None else self.truth


def score_images(model: Model, paths: Sequence[Path], truth: Classes | None) -> Sample:
    exits = model.bundle.manifest.exits
    # Filled image by image, so that memory does not grow with the number of classes.
    record = Record(np.zeros((exits, len(paths))), np.zeros((exits + 1, len(paths)), np.intp))
    scored = np.ones(len(paths), bool)
    rows = model.run_files(paths, thresholds=(1.0,) * exits)
    for index, row in zip(track(range(len(paths)), "Scoring images"), rows, strict=True):
        try:
            row.answer()
        except (ImageError, ScoreError) as error:
            log.warning("Skipped %s: %s", paths[index], error)
            scored[index] = False
            continue
        one = Record.from_scores(np.array(row.scores)[:, None])
        record.confidences[:, index] = one.confidences[:, 0]
        record.classes[:, index] = one.classes[:, 0]

    kept, skipped = np.flatnonzero(scored), np.flatnonzero(~scored)
    if not len(kept):
        raise DfbnetError(f"none of the {len(paths)} images could be scored")
    if len(skipped):
        log.warning("Skipped %d of %d images", len(skipped), len(paths))
    return Sample(
        [paths[index] for index in kept.tolist()],
        record.select(kept),
        None if truth is None else truth[kept],
        [paths[index] for index in skipped.tolist()],
    )
