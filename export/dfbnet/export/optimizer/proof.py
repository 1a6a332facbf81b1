"""Certifies the exported bundle on images that the search never saw, and times it as served."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.bounds import fewest_tested
from dfbnet.engines.calibration.certify import flag_shortage, prove, there_are
from dfbnet.engines.calibration.class_guard import ClassGuard
from dfbnet.engines.calibration.guarded_sample import under_guard
from dfbnet.engines.calibration.parts import Parts
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import BackendError, DfbnetError
from dfbnet.engines.evaluation.class_losses import ClassLoss, ClassLosses, collapse_warning
from dfbnet.engines.evaluation.costs import TOO_BUSY, as_served, measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.scored_images import ScoredImages, score_folder, with_gpu_decoding
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.runtime.thresholds import leaving_at
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.costs import CostSource
from dfbnet.export.optimizer.result import NoGainError, OtherBound
from dfbnet.export.optimizer.sample import Sample
from dfbnet.export.optimizer.scores import Scorer
from dfbnet.export.optimizer.search import Search
from dfbnet.export.optimizer.trade_offs import at_other_bounds, gain_from_twice_the_images
from dfbnet.export.optimizer.work_folder import CHUNK, WorkFolder
from dfbnet.export.target import ServingTarget

log = logging.getLogger(__name__)

# Measured through the real chain, so a smaller gain can be believed than a forecast one.
LEAST_MEASURED_GAIN = 1.03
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
    other_bounds: tuple[OtherBound, ...] = ()
    speedup_with_twice_the_images: float | None = None

    def certified(self, staged: Bundle, goal: Goal, provisional: bool) -> Bundle:
        """`staged` with its certificate. Raises if it is not worth serving."""
        if self.certificate is None:
            raise NoGainError(
                f"no early exit could be proved to keep {goal}. More images, of different "
                "scenes, may help"
            )
        if (speedup := self.table.results[0].speedup) < LEAST_MEASURED_GAIN:
            doubt = "" if self.table.costs.is_steady else f", though {TOO_BUSY}"
            at_risk = collapse_warning(self.class_losses)
            why = f". Faster ones may collapse {at_risk}" if at_risk else ""
            raise NoGainError(
                f"the thresholds that could be proved give only {speedup:.2f}x{doubt}{why}"
            )
        certificate = self.certificate.model_copy(update={"provisional": provisional})
        manifest = staged.manifest.calibrated(certificate.thresholds, certificate)
        return replace(staged, manifest=manifest)


def require_images(sample: Sample, goal: Goal) -> None:
    if len(sample) < (needed := 2 * fewest_tested(goal.risk, goal.bound, goal.confidence)):
        raise NoGainError(
            f"proving {goal} takes at least {needed} different images, and "
            f"{there_are(len(sample.drawn), len(sample))}"
        )


def certify(
    staged: Bundle,
    scorer: Scorer,
    search: Search,
    cost_source: CostSource,
    goal: Goal,
    work: WorkFolder,
    decode_on: DecodeOn,
) -> Trial:
    plan, target, sample = search.plan, scorer.runner.target, scorer.runner.sample
    assert plan is not None
    load = partial(Model.load, staged.folder, backend=target.backend, device=target.device)
    load = partial(load, resizing=sample.images.resizing)
    drawn, groups = np.array(sample.drawn), np.array(sample.groups)
    parts = Parts.of(groups[drawn], *np.split(np.arange(len(sample)), [search.used]))
    numbers = np.unique(drawn[parts.tests[-1].images])
    # Now, so that the model and the bundle are not in memory together.
    is_scored = np.array([np.isfinite(row).all() for row in scorer.model_scores(numbers.tolist())])
    with load(threads=usable_cores()) as model:
        record = exit_answers(model, scorer, numbers.tolist(), work)
        files = sample.select(numbers).paths
        record, decoder = with_gpu_decoding(record, model, files, decode_on)
    del model
    for path in (failed := sample.select(numbers[~is_scored]).paths):
        log.warning("Skipped %s: its scores are not finite", path)
    rows = numbers.searchsorted(drawn)
    tests = [replace(test, images=rows[test.images]).among(is_scored) for test in parts.tests]
    if not len(fresh := tests[0]):
        raise NoGainError("the model's scores are not finite for any image of the proof")
    skipped = list(dict.fromkeys([*search.skipped, *failed]))
    paths = [files[row] for row in fresh.images.tolist()]
    scored = ScoredImages(paths, record.select(fresh.images), None, skipped, fresh.groups)
    # The number of images, and of groups.
    counts = len(drawn) - len(skipped), search.used - len(search.skipped) + len(fresh)
    if shortage := flag_shortage(record, fresh, goal, *counts):
        raise NoGainError(shortage)

    with load(threads=target.threads) as model:
        costs = cost_source.of_exits(model, plan.costs)
        # The search's cross-validated answers put the thresholds in order. The guard reads them
        # too, as a rare class has few enough answers in the whole sample.
        guard = ClassGuard(plan.record.followed_by(record.select(fresh.one_of_each)))
        in_order, by_exit = candidates(plan.ordering, costs), costs
        proving = partial(prove, in_order, record, None, tests, costs, guard=guard)
        proof, unguarded = proving(goal), scored.answers
        certificate = proof.certificate(goal, model, *counts, decoder) if proof else None
        thresholds = proof.thresholds if proof else model.thresholds
        scored = under_guard(proof.chosen.guard if proof else None, model, scored)
        int8 = search.int8_alone.branches[0].priced.graph if search.int8_alone else None
        costs = cost_source.in_service(model, costs, scored.answers.replay(thresholds)[0], int8)
    table = Table.of([thresholds], scored, costs)
    if not proof:
        return Trial(table, None, model.device, ())
    speedup = table.results[0].speedup
    others = at_other_bounds(proving, unguarded, by_exit, goal, proof.thresholds, speedup)
    gain = gain_from_twice_the_images(search, unguarded, by_exit, len(sample), goal)
    worst = proof.worst_classes(staged.manifest.labels)
    return Trial(table, certificate, model.device, worst, others, speedup * gain)


def evaluate(bundle: Bundle, target: ServingTarget, sample: Sample) -> Trial:
    """For a bundle that this run did not prove: an earlier one, or the model alone."""
    batch = min(target.batch_size, bundle.max_batch)
    model = Model.load(
        bundle.folder, backend=target.backend, device=target.device, threads=target.threads
    )
    with model, model.load_full_model() as full:
        # From the back, since a search learns from the front.
        last = sample.select(range(len(sample))[-_IMAGES_TO_EVALUATE:])
        folder = score_folder(model, last.paths, None)
        scored = folder.everything if folder.trained_on.all() else folder.fresh()
        outcomes, _ = scored.answers.replay(model.thresholds)
        costs = as_served(measure_costs(model, full, batch), outcomes, model, full, batch)
    labels, guard = bundle.manifest.labels, bundle.manifest.gate.guard
    worst = ClassLosses(scored.answers).worst(model.thresholds, labels, guard)
    return Trial(
        Table.of([model.thresholds], scored, costs), model.certificate, model.device, worst
    )


def exit_answers(
    model: Model, scorer: Scorer, numbers: Sequence[int], work: WorkFolder
) -> ExitAnswers:
    """The early exits are the bundle's. The model's own scores may be from an earlier run."""
    sample, task, manifest = scorer.runner.sample, model.chain.task, model.bundle.manifest
    early, classes = manifest.exits - 1, manifest.score_count
    key = (model.segment_hashes[:early], model.backend, model.device, model.resizing)

    def score(missing: list[int]) -> Scores:
        scores = np.full((len(missing), early, classes), np.nan, np.float32)
        rows = model.run_files(sample.select(missing).paths, leaving_at(early - 1, early + 1))
        for own, row in zip(scores, rows, strict=True):
            if isinstance(row.result, BackendError):
                raise row.result
            if not isinstance(row.result, DfbnetError):
                # Where the last branch's are not finite, the full model has run as well.
                own[:] = row.scores[:early]
        return scores

    records = []
    for start in track(range(0, len(numbers), CHUNK), "Running the exits"):
        chunk = numbers[start : start + CHUNK]
        of_exits = work.cached(key, {sample.digests[n]: n for n in chunk}, score)
        of_model = np.stack([*scorer.model_scores(chunk)])
        scores = np.hstack([of_exits, of_model]).reshape(len(chunk), early + 1, classes)
        records.append(ExitAnswers.from_scores(scores.swapaxes(0, 1), task))
    return records[0].followed_by(*records[1:])
