"""Compares a new bundle with the version in service, on images that neither has learnt from."""

import logging
from dataclasses import dataclass

import numpy as np

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.bounds import fewest_tested
from dfbnet.engines.calibration.uncertified import expected_speedup
from dfbnet.engines.evaluation.costs import measure_costs
from dfbnet.engines.images.digests import are_among, seen_images
from dfbnet.engines.model import Model
from dfbnet.export.optimizer.proof import LEAST_MEASURED_GAIN, exit_answers
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.export.optimizer.scores import Scorer, ServedScores
from dfbnet.export.optimizer.work_folder import WorkFolder

log = logging.getLogger(__name__)

_MOST_IMAGES = 3000


@dataclass(frozen=True)
class Incumbent:
    """The version in service, and the scores that its full model has given the sample."""

    bundle: Bundle
    scores: ServedScores


def require_faster(
    new: Bundle, in_service: Bundle, scorer: Scorer, searched: int, goal: Goal, work: WorkFolder
) -> None:
    """Both may change the same share of answers, as under the error budget.

    Their stored thresholds would not do: after a drift, those in service may be fast and wrong.
    """
    if in_service.manifest.exits == 1:
        return  # It is the full model, which the proof has compared with.
    sample, target = scorer.runner.sample, scorer.runner.target
    seen = seen_images(in_service.path(in_service.manifest.checkpoint))
    fresh = range(searched, min(len(sample), searched + _MOST_IMAGES))
    rows = [row for row, group in enumerate(sample.groups) if group in fresh]
    paths = [sample.images.paths[row] for row in rows]
    is_seen = are_among(seen, paths, in_service.manifest.preprocessing)
    known = {sample.groups[row] for row, found in zip(rows, is_seen, strict=True) if found}
    numbers = [group for group in fresh if group not in known]
    if len(numbers) < fewest_tested(goal.risk, goal.bound, goal.confidence):
        raise NoGainError(
            f"only {len(numbers)} groups of near-duplicates are new to both versions, too few to "
            "compare"
        )

    def speedup(bundle: Bundle) -> float:
        model = Model.load(
            bundle.folder,
            backend=target.backend,
            device=target.device,
            threads=target.threads,
            resizing=sample.images.resizing,
        )
        with model, model.load_full_model() as full:
            costs = measure_costs(model, full, min(target.batch_size, in_service.max_batch))
            record = exit_answers(model, scorer, numbers, work)
        scored = np.flatnonzero(np.isfinite(record.confidences.sum(axis=0)))
        # The server bypasses exits that do not pay.
        return max(1, expected_speedup(record.select(scored), costs, goal.bound))

    ours, theirs = speedup(new), speedup(in_service)
    result = (
        f"the new exits give {ours:.2f}x and those in service {theirs:.2f}x, on {len(numbers):,} "
        "images that neither learnt from"
    )
    if ours < LEAST_MEASURED_GAIN * theirs:
        raise NoGainError(result)
    log.info("The new version is faster: %s", result)
