"""A user's folder of images, run once through every exit."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.evaluation.exit_answers import Classes, ExitAnswers
from dfbnet.engines.images.digests import digest, seen_images
from dfbnet.engines.model import Model
from dfbnet.engines.terminal import track

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredImages:
    paths: list[Path]
    record: ExitAnswers
    truth: Classes | None
    skipped: list[Path]
    # How many readable images were not used, by reason.
    left_out: dict[str, int] = field(default_factory=dict)

    @property
    def reference(self) -> Classes:
        """What answers are judged by: the labels or, without them, the main stream."""
        return self.record.main_answers if self.truth is None else self.truth


def score_images(
    model: Model, paths: Sequence[Path], truth: Classes | None, fresh_only: bool = False
) -> ScoredImages:
    """`fresh_only` leaves out what would void a certificate: training images and duplicates."""
    exits = model.bundle.manifest.exits
    seen = seen_images(model.bundle.path(model.bundle.manifest.checkpoint))
    trained_on, repeated = np.zeros((2, len(paths)), bool)
    met: set[int] = set()
    # Filled image by image, so that memory does not grow with the number of classes.
    record = ExitAnswers(np.zeros((exits, len(paths))), np.zeros((exits + 1, len(paths)), np.intp))
    scored = np.ones(len(paths), bool)
    rows = model.run_files(paths, thresholds=(1.0,) * exits)
    for index, row in zip(track(range(len(paths)), "Scoring images"), rows, strict=True):
        try:
            row.answer()
        except (ImageError, ScoreError) as error:
            log.warning("Skipped %s: %s", paths[index], error)
            scored[index] = False
            continue
        pixels = digest(row.pixels.tobytes())
        trained_on[index] = bool(seen) and (
            pixels in seen or digest(paths[index].read_bytes()) in seen
        )
        repeated[index] = pixels in met and not trained_on[index]
        met.add(pixels)
        one = ExitAnswers.from_scores(np.array(row.scores)[:, None])
        record.confidences[:, index] = one.confidences[:, 0]
        record.classes[:, index] = one.classes[:, 0]

    kept, skipped = np.flatnonzero(scored), np.flatnonzero(~scored)
    if not len(kept):
        raise DfbnetError(f"none of the {len(paths)} images could be scored")
    if len(skipped):
        log.warning("Skipped %d of %d images", len(skipped), len(paths))
    left_out = {}
    if fresh_only:
        left_out = {"trained_on": int(trained_on.sum()), "duplicates": int(repeated.sum())}
        kept = np.flatnonzero(scored & ~trained_on & ~repeated)
        if any(left_out.values()):
            log.info(
                "Skipped %d images that the branches were trained on, and %d duplicates",
                *left_out.values(),
            )
        if not len(kept):
            raise DfbnetError("the branches were trained on all these images; use others")
    elif trained_on.any():
        log.warning(
            "The branches were trained on %d of these images, which flatters them", trained_on.sum()
        )
    return ScoredImages(
        [paths[index] for index in kept.tolist()],
        record.select(kept),
        None if truth is None else truth[kept],
        [paths[index] for index in skipped.tolist()],
        left_out,
    )
