"""`optimize`, from end to end: search, export, prove, and only then replace the bundle."""

import logging
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate, Resizing
from dfbnet.engines.bundle.files import write_atomically
from dfbnet.engines.calibration.bounds import fewest_tested
from dfbnet.engines.calibration.certify import Goal
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.evaluation.costs import TOO_BUSY, as_served, measure_costs
from dfbnet.engines.evaluation.report import render_report
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import leaving_at
from dfbnet.export.exporter import export_bundle
from dfbnet.export.int8.sample import FEW
from dfbnet.export.optimizer.bench import BackendBench
from dfbnet.export.optimizer.job import WORTHWHILE, Job, WorkFolders
from dfbnet.export.optimizer.proof import ProofImages
from dfbnet.export.optimizer.result import BranchSummary, Optimized
from dfbnet.export.optimizer.summary import comparisons
from dfbnet.export.staging import publish
from dfbnet.export.target import MAX_BATCH, ServingTarget
from dfbnet.models.attach.copies import MODEL_IN_INT8
from dfbnet.models.attach.pipeline import Attached
from dfbnet.models.attach.plan import Plan

log = logging.getLogger(__name__)

# Measured through the real chain, so a smaller gain can be believed than a forecast one.
_LEAST_MEASURED = 1.03


@dataclass(frozen=True)
class Wishes:
    branch_from: Sequence[str]
    epochs: int
    goal: Goal
    resizing: Resizing


@dataclass(frozen=True)
class Trial:
    """What the bundle did with the images that were kept for the proof."""

    # Its one row is for the certified thresholds or, if there are none, for closed exits.
    table: Table
    certificate: Certificate | None
    device: str


def run_optimize(
    job: Job,
    wishes: Wishes,
    target: ServingTarget,
    folders: WorkFolders,
    staging: Path,
    report: Path | None,
) -> Optimized:
    """`staging` is a folder inside the bundle that is to be replaced."""
    attached, trial, bench = Attached(None, [], 0), None, None
    goal, images = wishes.goal, len(job.traffic.images)
    if images < (needed := 2 * fewest_tested(goal.risk, goal.bound, goal.confidence)):
        obstacle = (
            f"proving {goal} takes at least {needed} different images, and there are {images}"
        )
    else:
        attached, bench = job.search(wishes.branch_from, target, goal, wishes.epochs, folders)
        obstacle = _why_not_worth_exporting(attached)

    plan, used = attached.plan, attached.used_images
    if plan and bench and not obstacle:
        log.info("Keeping: %s", "; then ".join(item.description for item in plan.branches))
        staged = _export(job, plan, used, target, folders.scratch, staging)
        trial = _try_out(staging, job, attached, wishes, bench, folders)
        obstacle = _why_not_worth_serving(trial, goal)
    if obstacle:
        plan, staged = None, _export(job, None, 0, target, folders.scratch, staging)
    elif trial and trial.certificate:
        changes = {"thresholds": trial.certificate.thresholds, "certificate": trial.certificate}
        staged = Bundle(staging, staged.manifest.model_copy(update=changes))
    bundle = publish(staged, staging.parent)

    manifest, row = bundle.manifest, trial.table.results[0] if trial and plan else None
    int8_ms, int8_alone = trial.table.costs.int8_ms if trial else None, attached.int8_alone
    result = Optimized(
        bundle=bundle.folder,
        thresholds=manifest.thresholds,
        speedup=row.speedup if row else 1.0,
        speedup_over_int8=int8_ms / row.ms if row and int8_ms else None,
        spared=sum(row.exit_ratios[: plan.exits_before_the_model]) if row and plan else 0,
        int8_disagreement=int8_alone.disagreement if int8_alone else None,
        int8_obstacle=bench.int8_obstacle if bench else target.int8_obstacle,
        int8_alone=bool(int8_alone and plan is int8_alone.plan and not any(manifest.thresholds)),
        timing_is_steady=trial.table.costs.is_steady if trial else True,
        certificate=manifest.certificate,
        obstacle=obstacle,
        exits=tuple(item.description for item in plan.branches) if plan else (),
        exit_ratios=tuple(row.exit_ratios) if row else (1.0, 0.0),
        tried=BranchSummary.of_all(attached.tried),
        backend=target.backend,
        device=trial.device if trial else str(target.device),
        precision=manifest.precision,
        batch_size=target.batch_size,
        expected_answers=job.checked,
    )
    if report and trial:
        setting = f"{manifest.name} on the {images - used} images of the proof; {result.setting}"
        facts = comparisons(result) if result.certificate else {}
        page = render_report(trial.table, manifest, setting, bundle.folder, facts)
        write_atomically(report, page.encode())
        log.info("Wrote %s", report)
    elif report:
        log.warning("%s is not written, as no exits were exported to report on", report)
    return result


def _try_out(
    bundle: Path,
    job: Job,
    attached: Attached,
    wishes: Wishes,
    bench: BackendBench,
    folders: WorkFolders,
) -> Trial:
    """Scores the proof's images, proves the thresholds, and times them as they will be served."""
    target, plan = bench.target, attached.plan
    assert plan
    load = partial(
        Model.load, bundle, backend=target.backend, device=target.device, resizing=wishes.resizing
    )
    with closing((model := load(threads=usable_cores())).chain):
        images = ProofImages(model, job.traffic, attached.used_images, folders.scores)
    del model
    with (
        closing((model := load(threads=target.threads)).chain),
        closing((main := model.load_main_stream()).chain),
        bench.reopened(MODEL_IN_INT8) if attached.int8_alone else nullcontext() as int8,
    ):
        costs = measure_costs(model, main, target.batch_size)
        certificate = images.certify(model, plan.record, costs, wishes.goal)
        exits = plan.record.exits
        thresholds = certificate.thresholds if certificate else leaving_at(exits - 1, exits)
        outcomes, _ = images.sample.record.replay(thresholds)
        costs = as_served(costs, outcomes, model, main, target.batch_size, int8)
    return Trial(Table.of([thresholds], images.sample, costs), certificate, model.device)


def _why_not_worth_exporting(attached: Attached) -> str:
    if attached.plan is None:
        return "no branch is enough cheaper than the model itself"
    if attached.plan.speedup < WORTHWHILE:
        return (
            f"the best branches would give only {attached.plan.speedup:.2f}x, as they are too dear "
            "or too seldom sure. More images, a looser bound or --branch-from may change that"
        )
    return ""


def _why_not_worth_serving(trial: Trial, goal: Goal) -> str:
    if trial.certificate is None:
        return f"no early exit could be proved to keep {goal}. More images may change that"
    if (speedup := trial.table.results[0].speedup) < _LEAST_MEASURED:
        doubt = "" if trial.table.costs.is_steady else f", though {TOO_BUSY}"
        return f"the thresholds that could be proved give only {speedup:.2f}x{doubt}"
    return ""


def _export(
    job: Job, plan: Plan | None, used: int, target: ServingTarget, scratch: Path, out: Path
) -> Bundle:
    has_int8 = plan is not None and any(item.timed.body.int8 for item in plan.branches)
    job.checkpoint(plan, used).save(source := scratch / "checkpoint.safetensors")
    return export_bundle(
        source,
        out,
        target.bundle_precision(has_int8),
        # Never the whole folder: the images of the proof must not set any range.
        data=job.traffic.first(FEW[1]).paths if has_int8 else None,
        max_batch=max(MAX_BATCH, target.batch_size),
        backend=target.backend,
        device=target.device,
    ).bundle
