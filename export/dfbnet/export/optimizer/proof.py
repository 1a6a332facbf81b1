"""Certifying the exported bundle, on the images that shaped nothing."""

from functools import partial

import numpy as np

from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.calibration.certify import Goal, prove
from dfbnet.engines.calibration.parts import Parts
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.scored_images import ScoredImages
from dfbnet.engines.model import Model
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.score_cache import CHUNK, Arrays, ScoreCache
from dfbnet.models.attach.traffic import Traffic


class ProofImages:
    """What the bundle said of the images that the search left."""

    def __init__(self, model: Model, traffic: Traffic, used: int, scores: ScoreCache) -> None:
        parts = Parts.after(np.array(traffic.drawn), used)
        needed = np.unique(parts.with_repeats)
        self._record = _score(model, traffic, needed.tolist(), scores)
        self._tests = [needed.searchsorted(images) for images in parts.tests]
        self._images = len(traffic.images)
        fresh = self._record.select(self._tests[0])
        self.sample = ScoredImages([*traffic.images.paths[used:]], fresh, None, [])

    def certify(
        self, model: Model, held_out: ExitAnswers, costs: Costs, goal: Goal
    ) -> Certificate | None:
        """`held_out` has the search's cross-validated answers, which order the thresholds."""
        proof = prove(candidates(held_out, costs), self._record, None, self._tests, costs, goal)
        return proof.certificate(goal, model, self._images) if proof else None


def _score(model: Model, traffic: Traffic, images: list[int], scores: ScoreCache) -> ExitAnswers:
    exits = model.bundle.manifest.exits

    def score(part: list[int]) -> Arrays:
        rows = list(model.run_files([traffic.images.paths[n] for n in part], (1.0,) * exits))
        for row in rows:
            row.answer()
        return {
            name: value
            for name, value in vars(
                ExitAnswers.from_scores(np.stack([row.scores for row in rows], axis=1))
            ).items()
            if name != "task"
        }

    chunks = []
    for start in track(range(0, len(images), CHUNK), "Scoring the images for the proof"):
        part = images[start : start + CHUNK]
        digests = tuple(traffic.digests[n] for n in part)
        key = (model.segment_hashes, model.backend, model.device, model.resizing, digests)
        chunks.append(scores.get(key, partial(score, part)))
    return ExitAnswers(**{name: np.hstack([item[name] for item in chunks]) for name in chunks[0]})
