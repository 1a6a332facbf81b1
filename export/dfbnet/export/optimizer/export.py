"""Writes a plan as a checkpoint, and as a staged bundle that waits for its proof."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.uncertified import fastest_within
from dfbnet.engines.errors import BundleError
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at
from dfbnet.export.exporter import export_bundle
from dfbnet.export.int8.sample import IMAGES_AFTER_A_SEARCH
from dfbnet.export.optimizer.candidates.kind import Candidate
from dfbnet.export.optimizer.plan import WORTHWHILE
from dfbnet.export.optimizer.sample import Sample
from dfbnet.export.optimizer.search import Search
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.work_folder import WorkFolder
from dfbnet.export.staging import publish
from dfbnet.export.target import MAX_BATCH, ServingTarget
from dfbnet.models.checkpoint import Checkpoint, ExitOrigin
from dfbnet.models.tracing.capture import capture

# `attach` proves nothing. Its default thresholds change this share of the held-out answers.
_CHANGED_BY_DEFAULT = 0.01


def save_attached(
    teacher: Teacher, sample: Sample, search: Search, min_recall: float | None, out: Path
) -> bool:
    """Writes the checkpoint of `attach`. Returns whether its exits pay, and so are open."""
    thresholds = None
    if (plan := search.plan) and plan.speedup >= WORTHWHILE:
        fastest = fastest_within(plan.ordering, plan.costs, [_CHANGED_BY_DEFAULT], min_recall)
        thresholds, _ = fastest[_CHANGED_BY_DEFAULT]
    _checkpoint(teacher, sample, search, thresholds).save(out)
    return thresholds is not None


def stage(
    teacher: Teacher,
    sample: Sample | None,
    search: Search,
    target: ServingTarget,
    work: WorkFolder,
    staging: Path,
) -> Bundle:
    """A bundle in `staging`, with its exits closed. Without a plan, it is the model alone."""
    has_int8 = search.plan is not None and search.plan.has_int8
    _checkpoint(teacher, sample, search).save(checkpoint := work.scratch / "checkpoint.safetensors")
    # Never the whole folder: the images of the proof must not set any range.
    searched = sample.images.paths[: search.used] if sample else ()
    usable = [path for path in searched if path not in search.skipped]
    earlier_batch = teacher.model.manifest.max_batch if teacher.model.manifest else 1
    return export_bundle(
        checkpoint,
        staging,
        target.bundle_precision(has_int8),
        data=usable[:IMAGES_AFTER_A_SEARCH] if has_int8 else None,
        max_batch=max(MAX_BATCH, target.batch_size, earlier_batch),
        backend=target.backend,
        device=target.device,
    ).bundle


def publish_model_alone(
    teacher: Teacher,
    target: ServingTarget,
    work: WorkFolder,
    staging: Path,
    out: Path,
    failed: Search | None = None,
) -> Bundle:
    search = Search(inherited=failed.inherited if failed else ())
    return publish(stage(teacher, None, search, target, work, staging), out)


def certified_bundle_of(
    teacher: Teacher, folder: Path, goal: Goal, target: ServingTarget
) -> Bundle | None:
    """The bundle in `folder`, if it is intact, has this model, and proves `goal` on `target`."""
    try:
        manifest = (bundle := Bundle.open(folder)).manifest
        fields = {"labels", "preprocessing", "task"}
        is_alike = manifest.model_dump(include=fields) == teacher.metadata.model_dump(
            include=fields
        )
        certificate = manifest.certificate_for(on_cpu=target.gpu is None)
        if not (is_alike and certificate and _proves(certificate, goal)):
            return None
        stored = Checkpoint.load(bundle.path(manifest.checkpoint))
    except BundleError:
        return None
    return bundle if has_the_model(stored, teacher) else None


def has_the_model(checkpoint: Checkpoint, teacher: Teacher) -> bool:
    return checkpoint.main_stream_id() == _checkpoint(teacher, None, Search()).main_stream_id()


def renamed(bundle: Bundle, name: str) -> Bundle:
    if name != bundle.manifest.name:
        bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"name": name}))
        bundle.write_manifest()
    return bundle


def _proves(certificate: Certificate, goal: Goal) -> bool:
    return (
        not certificate.provisional
        and certificate.risk == goal.risk
        and certificate.bound <= goal.bound
        and certificate.confidence >= goal.confidence
        and (certificate.min_recall or 0) >= (goal.min_recall or 0)
    )


@torch.no_grad()
def _checkpoint(
    teacher: Teacher, sample: Sample | None, search: Search, thresholds: Thresholds | None = None
) -> Checkpoint:
    """The last stage is the rest of the model, with its own classifier."""
    full, branches = teacher.network, search.plan.branches if search.plan else ()
    end = len(full.program.steps)
    cuts = [0, *(item.priced.body.fork for item in branches), end]
    stages = [full.part(start, stop) for start, stop in pairwise(cuts)]
    heads, features = [], teacher.example
    for part, item in zip(stages, branches, strict=False):
        features = part(features)
        branch = nn.Sequential(item.priced.body.network, item.head())
        heads.append(capture(branch, features, item.description))
        heads[-1].share_weights_with(full)
    closed = leaving_at(len(branches), len(branches) + 1)
    gate = search.plan.gate if search.plan else teacher.metadata.gate
    metadata = teacher.metadata.model_copy(
        update={"gate": gate, "thresholds": thresholds or closed}
    )
    int8_exits = tuple(n for n, item in enumerate(branches, start=1) if item.priced.body.int8)
    seen = dict.fromkeys(
        [*sample.digests_of(range(search.used)), *search.inherited] if sample else ()
    )
    checkpoint = Checkpoint.of_captured(
        metadata,
        stages,
        [*heads, full.part(end)],
        tuple(seen),
        int8_exits=int8_exits,
        exit_origins=tuple(map(_origin, branches)),
        warm_start_failed=search.is_warm_start and not branches,
    )
    return replace(checkpoint, tuned_on=search.tuned_on)


def _origin(branch: Candidate) -> ExitOrigin:
    body, profile = branch.priced.body, branch.priced.profile
    assert profile is not None
    return ExitOrigin(
        small_network=body.small_network,
        size=body.size,
        is_tuned=body.is_tuned,
        work=profile.work,
        disagreement=branch.disagreement,
    )
