"""`optimize`, from end to end: search, export, prove, and only then replace the bundle."""

import logging
from collections.abc import Sequence
from pathlib import Path

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import write_atomically
from dfbnet.engines.calibration.bounds import fewest_tested
from dfbnet.engines.calibration.certify import Goal
from dfbnet.engines.evaluation.report import render_report
from dfbnet.export.exporter import export_bundle
from dfbnet.export.int8.sample import FEW
from dfbnet.export.optimizer.job import WORTHWHILE, Job, WorkFolders
from dfbnet.export.optimizer.proof import Trial, certify_bundle
from dfbnet.export.optimizer.result import BranchSummary, Optimized
from dfbnet.export.optimizer.target import MAX_BATCH, ServingTarget
from dfbnet.export.staging import publish
from dfbnet.models.attach.pipeline import Attached
from dfbnet.models.attach.plan import Plan

log = logging.getLogger(__name__)

# Measured through the real chain, so a smaller gain can be believed than a forecast one.
_LEAST_MEASURED = 1.03


def run_optimize(
    job: Job,
    branch_from: Sequence[str],
    epochs: int,
    goal: Goal,
    target: ServingTarget,
    folders: WorkFolders,
    staging: Path,
    report: Path | None,
) -> Optimized:
    """`staging` is a folder inside the bundle that is to be replaced."""
    attached, trial, images = Attached(None, [], 0), None, len(job.traffic.images)
    if images < (needed := 2 * fewest_tested(goal.risk, goal.bound, goal.confidence)):
        obstacle = (
            f"proving {goal} takes at least {needed} different images, and there are {images}"
        )
    else:
        attached = job.search(branch_from, target, goal, epochs, folders)
        obstacle = _why_not_worth_exporting(attached)

    plan, used = attached.plan, attached.used_images
    if plan and not obstacle:
        log.info("Keeping: %s", "; then ".join(item.description for item in plan.branches))
        staged = _export(job, plan, used, target, folders.scratch, staging)
        trial = certify_bundle(
            staging, plan.record, job.traffic, used, goal, target, folders.scores
        )
        obstacle = _why_not_worth_serving(trial, goal)
    if obstacle:
        plan, staged = None, _export(job, None, 0, target, folders.scratch, staging)
    elif trial and trial.certificate:
        changes = {"thresholds": trial.certificate.thresholds, "certificate": trial.certificate}
        staged = Bundle(staging, staged.manifest.model_copy(update=changes))
    bundle = publish(staged, staging.parent)

    manifest, row = bundle.manifest, trial.table.results[0] if trial and plan else None
    result = Optimized(
        bundle=bundle.folder,
        thresholds=manifest.thresholds,
        speedup=row.speedup if row else 1.0,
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
        write_atomically(
            report, render_report(trial.table, manifest, setting, bundle.folder).encode()
        )
        log.info("Wrote %s", report)
    elif report:
        log.warning("%s is not written, as no exits were exported to report on", report)
    return result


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
        return f"the thresholds that could be proved give only {speedup:.2f}x"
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
