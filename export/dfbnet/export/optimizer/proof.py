"""Certifying the exported bundle on the images that shaped nothing, and timing it as served."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate, Resizing
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.bounds import fewest_tested
from dfbnet.engines.calibration.certify import flag_shortage, prove
from dfbnet.engines.calibration.class_guard import ClassGuard
from dfbnet.engines.calibration.parts import Parts
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.class_losses import ClassLoss, ClassLosses, collapse_warning
from dfbnet.engines.evaluation.costs import TOO_BUSY, as_served, measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.scored_images import ScoredImages, score_files, score_folder
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.model import Model
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.costs import CostSource
from dfbnet.export.optimizer.plan import Search, most_failures
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.export.optimizer.sample import Sample
from dfbnet.export.optimizer.work_folder import CHUNK, Arrays, WorkFolder
from dfbnet.export.target import ServingTarget

# Measured through the real chain, so a smaller gain can be believed than a forecast one.
_LEAST_MEASURED_GAIN = 1.03
# Enough to describe a bundle, where nothing is to be proved of it.
_IMAGES_TO_EVALUATE = 1000


@dataclass(frozen=True)
class Trial:
    """What a bundle did with images of the sample."""

    # Its one row is for the certified thresholds or, if there are none, for closed exits.
    table: Table
    certificate: Certificate | None
    device: str
    class_losses: tuple[ClassLoss, ...]

    def certified(self, staged: Bundle, goal: Goal) -> Bundle:
        """Raises if it is not worth serving."""
        if self.certificate is None:
            raise NoGainError(
                f"no early exit could be proved to keep {goal}. More images may change that"
            )
        if (speedup := self.table.results[0].speedup) < _LEAST_MEASURED_GAIN:
            doubt = "" if self.table.costs.is_steady else f", though {TOO_BUSY}"
            at_risk = collapse_warning(self.class_losses)
            why = f". Faster ones may collapse {at_risk}" if at_risk else ""
            raise NoGainError(
                f"the thresholds that could be proved give only {speedup:.2f}x{doubt}{why}"
            )
        changes = {"thresholds": self.certificate.thresholds, "certificate": self.certificate}
        return replace(staged, manifest=staged.manifest.model_copy(update=changes))


def require_images(count: int, goal: Goal) -> None:
    if count < (needed := 2 * fewest_tested(goal.risk, goal.bound, goal.confidence)):
        raise NoGainError(
            f"proving {goal} takes at least {needed} different images, and there are {count}"
        )


def certify(
    staged: Bundle,
    target: ServingTarget,
    resizing: Resizing,
    sample: Sample,
    search: Search,
    prices: CostSource,
    goal: Goal,
    work: WorkFolder,
) -> Trial:
    plan = search.plan
    assert plan is not None
    load = partial(
        Model.load, staged.folder, backend=target.backend, device=target.device, resizing=resizing
    )
    parts = Parts.after(np.array(sample.drawn), search.used)
    numbers = np.unique(parts.with_repeats)
    with closing((model := load(threads=usable_cores())).chain):
        record = _cached_answers(model, sample, numbers.tolist(), work)
        is_scored = np.isfinite(record.confidences[0])
        failed = sample.select(numbers[~is_scored]).paths
        _require_few_failures(model, failed, most_failures(len(numbers), goal))
    del model
    tests = [rows[is_scored[rows]] for rows in map(numbers.searchsorted, parts.tests)]
    if not len(tests[0]):
        raise NoGainError("the exits' scores are not finite for any image of the proof")
    skipped = list(dict.fromkeys([*search.skipped, *failed]))
    paths = list(sample.select(numbers[tests[0]]).paths)
    scored = ScoredImages(paths, record.select(tests[0]), None, skipped)
    if shortage := flag_shortage(scored.record, goal, len(sample)):
        raise NoGainError(shortage)

    with closing((model := load(threads=target.threads)).chain):
        costs = prices.of_exits(model, plan.costs)
        # The search's cross-validated answers put the thresholds in order. The guard reads them
        # too, as a rare class has few enough answers in the whole sample.
        guard = ClassGuard(plan.record.followed_by(scored.record))
        proof = prove(candidates(plan.record, costs), record, None, tests, costs, goal, guard)
        certificate = proof.certificate(goal, model, len(sample) - len(skipped)) if proof else None
        thresholds = proof.thresholds if proof else model.thresholds
        int8 = search.int8_alone.branches[0].priced.graph if search.int8_alone else None
        costs = prices.in_service(model, costs, scored.record.replay(thresholds)[0], int8)
    worst = proof.worst_classes(staged.manifest.labels) if proof else ()
    return Trial(Table.of([thresholds], scored, costs), certificate, model.device, worst)


def evaluate(bundle: Bundle, target: ServingTarget, sample: Sample) -> Trial:
    """For a bundle that this run did not prove: an earlier one, or the model alone."""
    batch = min(target.batch_size, bundle.max_batch)
    model = Model.load(
        bundle.folder, backend=target.backend, device=target.device, threads=target.threads
    )
    with closing(model.chain), closing((main := model.load_main_stream()).chain):
        # From the back, since a search learns from the front.
        folder = score_folder(model, sample.images.paths[-_IMAGES_TO_EVALUATE:], None)
        scored = folder.everything if folder.trained_on.all() else folder.fresh()
        outcomes, _ = scored.record.replay(model.thresholds)
        costs = as_served(measure_costs(model, main, batch), outcomes, model, main, batch)
    worst = ClassLosses(scored.record).worst(model.thresholds, bundle.manifest.labels)
    return Trial(
        Table.of([model.thresholds], scored, costs), model.certificate, model.device, worst
    )


def _require_few_failures(cascade: Model, failed: Sequence[Path], most: float) -> None:
    """The bound leaves them out, so a branch must not fail on many that the model answers."""
    if len(failed) <= most:
        return
    with closing((main := cascade.load_main_stream()).chain):
        rows = main.run_files(failed, main.resolve(None))
        count = sum(not isinstance(row.result, DfbnetError) for row in rows)
    if count > most:
        raise NoGainError(
            f"a branch's scores are not finite for {count} images that the model can score; "
            "--precision fp32 may change that"
        )


def _cached_answers(
    model: Model, sample: Sample, numbers: Sequence[int], work: WorkFolder
) -> ExitAnswers:
    def score(chunk: Sequence[int]) -> Arrays:
        record = score_files(model, sample.select(chunk).paths)
        return {"confidences": record.confidences, "decisions": record.decisions.view(np.uint8)}

    chunks = []
    for start in track(range(0, len(numbers), CHUNK), "Scoring the images for the proof"):
        digests = tuple(sample.digests[n] for n in numbers[start : start + CHUNK])
        key = (
            "answers",
            model.bundle.manifest.version,
            model.segment_hashes,
            model.backend,
            model.device,
            model.resizing,
            digests,
        )
        chunks.append(work.cached(key, partial(score, numbers[start : start + CHUNK])))
    gates, decisions = (
        np.hstack([c[name] for c in chunks]) for name in ("confidences", "decisions")
    )
    return ExitAnswers(gates, decisions.view((task := model.chain.task).dtype), task)
