"""Certifying the exported bundle, on the images that shaped nothing."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.calibration.certify import Goal, prove
from dfbnet.engines.calibration.parts import Parts
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.evaluation.costs import Costs, measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.scored_images import ScoredImages
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import leaving_at
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.score_cache import CHUNK, Arrays, ScoreCache
from dfbnet.export.optimizer.target import ServingTarget
from dfbnet.models.attach.traffic import Traffic


@dataclass(frozen=True)
class Trial:
    """What the bundle did with the images that were kept for the proof."""

    # Its one row is for the certified thresholds or, if there are none, for closed exits.
    table: Table
    certificate: Certificate | None
    device: str


def certify_bundle(
    bundle: Path,
    held_out: ExitAnswers,
    traffic: Traffic,
    used_images: int,
    goal: Goal,
    target: ServingTarget,
    scores: ScoreCache,
) -> Trial:
    """`held_out` has the search's cross-validated answers, which put the thresholds in order."""
    load = partial(Model.load, bundle, backend=target.backend, device=target.device)
    parts = Parts.after(np.array(traffic.drawn), used_images)
    needed = np.unique(parts.with_repeats)
    with closing((model := load(threads=usable_cores())).chain):
        record = _score(model, traffic, needed.tolist(), scores)
    del model
    with closing((model := load(threads=target.threads)).chain):
        measure = partial(_measure, model, target.batch_size)
        timed = scores.get(("costs", model.segment_hashes, target), measure)
    costs = Costs(timed["outcomes"], timed["main"].item())
    tests = [needed.searchsorted(images) for images in parts.tests]
    proof = prove(candidates(held_out, costs), record, None, tests, costs, goal)
    thresholds = proof.thresholds if proof else leaving_at(held_out.exits - 1, held_out.exits)
    certificate = proof.certificate(goal, model, len(traffic.images)) if proof else None
    sample = ScoredImages([*traffic.images.paths[used_images:]], record.select(tests[0]), None, [])
    return Trial(Table.of([thresholds], sample, costs), certificate, model.device)


def _measure(model: Model, batch_size: int) -> Arrays:
    costs = measure_costs(model, batch_size)
    return {"outcomes": costs.outcome_ms, "main": np.array([costs.main_ms])}


def _score(model: Model, traffic: Traffic, images: list[int], scores: ScoreCache) -> ExitAnswers:
    exits = model.bundle.manifest.exits

    def score(part: list[int]) -> Arrays:
        rows = list(model.run_files([traffic.images.paths[n] for n in part], (1.0,) * exits))
        for row in rows:
            row.answer()
        return dict(vars(ExitAnswers.from_scores(np.stack([row.scores for row in rows], axis=1))))

    chunks = []
    for start in track(range(0, len(images), CHUNK), "Scoring the images for the proof"):
        part = images[start : start + CHUNK]
        digests = tuple(traffic.digests[n] for n in part)
        key = (model.segment_hashes, model.backend, model.device, digests)
        chunks.append(scores.get(key, partial(score, part)))
    return ExitAnswers(**{name: np.hstack([item[name] for item in chunks]) for name in chunks[0]})
