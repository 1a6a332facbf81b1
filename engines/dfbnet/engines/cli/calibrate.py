"""`dfbnet calibrate`. SciPy is imported only once it runs."""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from dfbnet.engines.bundle.bundle import Bundle, require_own_manifests
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.goal import Goal, check_fractions, check_min_recall
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.cli import options
from dfbnet.engines.cli.evaluate import BatchOption, DataOption, describe_run
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.claims import crossing_facts
from dfbnet.engines.evaluation.class_losses import (
    ClassLoss,
    ClassLosses,
    class_facts,
    collapse_warning,
)
from dfbnet.engines.evaluation.costs import Costs, as_served, check_batch_size, measure_costs
from dfbnet.engines.evaluation.scored_images import ScoredFolder, score_folder, with_gpu_decoding
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.thresholds import Thresholds, format_thresholds
from dfbnet.engines.sources.labelled import labelled_images
from dfbnet.engines.sources.listing import WithColumn
from dfbnet.engines.sources.sampling import MAX_IMAGES
from dfbnet.engines.terminal import printable

log = logging.getLogger(__name__)


def calibrate(
    bundle: Annotated[Path, Argument(help="The folder of the bundle whose thresholds to set.")],
    data: DataOption,
    max_disagreement: Annotated[
        float | None,
        Option(
            help="Certify that at most this share of answers differs from the full model's (0.01 "
            "is 1%). It needs no labels."
        ),
    ] = None,
    max_accuracy_loss: Annotated[
        float | None,
        Option(
            help="Instead, certify that at most this much of the full model's accuracy is lost "
            "(0.01 is one point). It needs labels."
        ),
    ] = None,
    speedup: Annotated[
        float | None,
        Option(
            help="Instead, take the most accurate thresholds that are this many times as fast as "
            "the full model. Nothing is certified."
        ),
    ] = None,
    confidence: options.ConfidenceOption = 0.95,
    min_recall: options.MinRecallOption = None,
    column: options.ColumnOption = None,
    no_labels: options.NoLabelsOption = False,
    max_images: options.MaxImagesOption = MAX_IMAGES,
    exact_resize: options.ExactResizeOption = False,
    as_json: options.JsonOption = False,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    batch_size: BatchOption = 1,
    threads: options.ThreadsOption = None,
    decode_on: options.CertifyDecoderOption = "auto",
) -> None:
    """Find the fastest thresholds that keep a bound on your images, and store them in the bundle.

    If none can be certified, the bundle is unchanged and the exit status is 1.
    """
    from dfbnet.engines.calibration.certify import require_images
    from dfbnet.engines.calibration.guarded_sample import under_guard
    from dfbnet.engines.calibration.uncertified import reach_speedup

    _check_options(max_disagreement, max_accuracy_loss, speedup, min_recall, confidence)
    decode_on = options.decode_on_with(exact_resize, decode_on)
    model = Model.load(
        bundle,
        backend=backend,
        device=options.parse_device(device),
        threads=threads,
        resizing="exact" if exact_resize else "quick",
    )
    with model:
        if not os.access(bundle, os.W_OK):
            raise DfbnetError(f"{bundle} is read-only; calibrate a copy of it")
        require_own_manifests(bundle)
        check_batch_size(model, batch_size)
        manifest, goal, certificate = model.bundle.manifest, None, None
        if speedup is None:
            goal = _goal(model.bundle, max_disagreement, max_accuracy_loss, min_recall, confidence)
        # A guard from an earlier run was chosen for other thresholds.
        model.chain.task = task_of(manifest.with_guard(None))
        paths, truth = _images_for(goal, manifest, WithColumn(data, column), no_labels, max_images)
        if goal:
            # Checked now, since scoring is slow.
            require_images(goal, len(paths), len(paths))
        folder = score_folder(model, paths, truth)
        sample = folder.fresh()
        with model.load_full_model() as full:
            costs = measure_costs(model, full, batch_size)
            if goal:
                certificate, worst = _certified(goal, model, folder, costs, decode_on)
                thresholds: Thresholds = certificate.thresholds
                sample = under_guard(certificate.gate.guard, model, sample)
                if (sample.answers.replay(thresholds)[0] >= manifest.exits - 1).all():
                    raise DfbnetError(
                        "the bundle is unchanged, as any early exit would collapse "
                        + collapse_warning(worst)
                    )
            else:
                assert speedup is not None
                thresholds = reach_speedup(sample.answers, sample.truth, costs, speedup)
            costs = as_served(costs, sample.answers.replay(thresholds)[0], model, full, batch_size)
    if speedup is not None:
        # The served costs include padding, which may have put the first choice under the target.
        thresholds = reach_speedup(sample.answers, sample.truth, costs, speedup)
        worst = ClassLosses(sample.answers).worst(thresholds, manifest.labels)
    model.bundle.set_defaults(thresholds, certificate)

    table = Table.of([thresholds], sample, costs)
    (row,) = table.results
    if sample.truth is None:
        log.info("Fusion is off: it can only add disagreement with the full model")
    if row.speedup < 1:
        log.warning("These thresholds are slower than `dfbnet serve --main-only`")
    if as_json:
        document = table.to_dict()
        document |= document.pop("rows")[0]
        document["certificate"] = certificate and certificate.model_dump()
        document["class_losses"] = [item.model_dump() for item in worst]
        echo(json.dumps(document, indent=2))
        return
    echo(f"{describe_run(model, sample, batch_size)}\n\n{table}\n")
    echo(f"{bundle} now has the thresholds {format_thresholds(thresholds)}.")
    echo(f"Certified: {goal}, on traffic like this sample." if goal else "Nothing is certified.")
    for heading, fact in (
        class_facts(worst, manifest.task) | crossing_facts(row.crossings)
    ).items():
        echo(printable(f"{heading}: {fact}."))


def _check_options(
    disagreement: float | None,
    loss: float | None,
    speedup: float | None,
    recall: float | None,
    confidence: float,
) -> None:
    given = 3 - [disagreement, loss, speedup].count(None)
    if given > 1 or (not given and recall is None):
        raise DfbnetError("give one of --max-disagreement, --max-accuracy-loss and --speedup")
    if speedup is not None and not speedup > 0:
        raise DfbnetError(f"--speedup must be above 0, not {speedup:g}")
    if speedup is not None and recall is not None:
        raise DfbnetError("--speedup certifies nothing, so it takes no --min-recall")
    bounds = {"max-disagreement": disagreement, "max-accuracy-loss": loss}
    check_fractions(bounds | {"min-recall": recall, "confidence": confidence})


def _goal(
    bundle: Bundle,
    disagreement: float | None,
    loss: float | None,
    recall: float | None,
    confidence: float,
) -> Goal:
    check_min_recall(task := bundle.manifest.task, recall)
    if loss and (task.is_multi_label or task.is_raw):
        raise DfbnetError(
            "class folders cannot give the accuracy of a model with many labels, or of a filter; "
            "use --max-disagreement or --min-recall"
        )
    if loss and task.accept_above:
        raise DfbnetError(
            "a bound on accuracy says nothing of a confidence cut; use --max-disagreement"
        )
    goal = Goal.for_task(task, disagreement, recall, confidence, bundle.last_certificate)
    return replace(goal, risk="accuracy_loss", bound=loss) if loss else goal


def _images_for(
    goal: Goal | None, manifest: Manifest, data: WithColumn, no_labels: bool, most: int
) -> tuple[list[ImageFile], Classes | None]:
    needs_labels = goal is not None and goal.risk == "accuracy_loss"
    no_labels |= not (needs_labels or goal is None)
    paths, truth = labelled_images(data, manifest, no_labels, most)
    if needs_labels and truth is None:
        raise DfbnetError(
            "--max-accuracy-loss needs labels, as one folder per class or a table's label column; "
            "--max-disagreement needs none"
        )
    return paths, truth


def _certified(
    goal: Goal, model: Model, folder: ScoredFolder, costs: Costs, decode_on: DecodeOn
) -> tuple[Certificate, tuple[ClassLoss, ...]]:
    from dfbnet.engines.calibration.certify import certify
    from dfbnet.engines.calibration.parts import Parts

    scored = folder.everything
    parts = Parts.at_random(scored.groups, folder.trained_on)
    answers, decoder = with_gpu_decoding(scored.answers, model, scored.paths, decode_on)
    proof = certify(answers, scored.truth, costs, goal, parts)
    if proof is None:
        raise DfbnetError(
            f"no early exit can be certified for {goal} on these {parts.images} images, in "
            f"{parts.groups} groups of near-duplicates, so the bundle is unchanged; more groups or "
            "a looser bound may help" + (", or --decode-on cpu" if decoder else "")
        )
    worst = proof.worst_classes(model.bundle.manifest.labels)
    return proof.certificate(goal, model, parts.images, parts.groups, decoder), worst
