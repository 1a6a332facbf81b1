"""`dfbnet evaluate` and `dfbnet calibrate`. SciPy and Matplotlib are imported only when needed."""

import json
import logging
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, echo

from dfbnet.engines import options
from dfbnet.engines.certificate import Certificate, Risk
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs, check_batch_size, measure_costs
from dfbnet.engines.evaluation.sample import Sample, score_images
from dfbnet.engines.evaluation.table import Table, default_sweep
from dfbnet.engines.files import write_atomically
from dfbnet.engines.folders import labelled_images
from dfbnet.engines.model import Model
from dfbnet.engines.thresholds import Thresholds, format_thresholds

if TYPE_CHECKING:
    from dfbnet.engines.evaluation.calibration import Goal

log = logging.getLogger(__name__)

DataOption = Annotated[Path, Option(help="Images; in one folder per class, for labels.")]
BatchOption = Annotated[int, Option(min=1, help="The batch size at which segments are timed.")]


def evaluate(
    context: Context,
    data: DataOption,
    bundle: Annotated[Path | None, Argument(help="By default, the bundled CIFAR-10 model.")] = None,
    thresholds: Annotated[
        list[str] | None, Option(help="One row; repeat it for more. By default, a sweep.")
    ] = None,
    report: Annotated[Path | None, Option(help="Write an HTML page here.", dir_okay=False)] = None,
    batch_size: BatchOption = 1,
    no_labels: options.NoLabelsOption = False,
    as_json: options.JsonOption = False,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Show error, speed-up and the share of each exit, by thresholds, on your images."""
    place = options.parse_device(device)
    model = options.load_model(context, bundle, place, backend=backend, threads=threads)
    with closing(model.chain):
        sets = list(map(model.resolve, thresholds or [])) or default_sweep(model.thresholds)
        check_batch_size(model, batch_size)
        paths, truth = labelled_images(data, model.bundle.manifest, no_labels)
        table = Table.of(sets, score_images(model, paths, truth), measure_costs(model, batch_size))

    setting = _setting(model, table.sample, batch_size)
    echo(json.dumps(table.to_dict(), indent=2) if as_json else f"{setting}\n\n{table}")
    if report:
        from dfbnet.engines.evaluation.report import render_report

        write_atomically(report, render_report(table, model.bundle.manifest, setting).encode())
        log.info("Wrote %s", report)


def calibrate(
    bundle: Annotated[Path, Argument(help="The bundle whose default thresholds are set.")],
    data: DataOption,
    max_disagreement: Annotated[
        float | None, Option(help="The share of answers that may change. Needs no labels.")
    ] = None,
    max_accuracy_loss: Annotated[
        float | None, Option(help="The accuracy that may be lost; 0.01 is one point.")
    ] = None,
    speedup: Annotated[
        float | None, Option(help="The speed-up to reach, with no certificate.")
    ] = None,
    confidence: Annotated[float, Option(help="The probability that the bound holds.")] = 0.95,
    batch_size: BatchOption = 1,
    no_labels: options.NoLabelsOption = False,
    as_json: options.JsonOption = False,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Find the fastest thresholds that provably keep a bound, and store them in the bundle."""
    from dfbnet.engines.evaluation.calibration import reach_speedup

    goal = _goal(max_disagreement, max_accuracy_loss, speedup, confidence)
    model = Model.load(
        bundle, backend=backend, device=options.parse_device(device), threads=threads
    )
    with closing(model.chain):
        if not os.access(bundle, os.W_OK):
            raise DfbnetError(f"{bundle} is read-only; calibrate a copy of it")
        check_batch_size(model, batch_size)
        sample = _sample_for(goal, model, data, no_labels)
        costs = measure_costs(model, batch_size)

    if goal:
        certificate = _certificate(goal, model, sample, costs)
        thresholds: Thresholds = certificate.thresholds
    else:
        assert speedup is not None
        certificate, thresholds = None, reach_speedup(sample.record, sample.truth, costs, speedup)
    model.bundle.set_defaults(thresholds, certificate)

    table = Table.of([thresholds], sample, costs)
    (result,) = table.results
    if sample.truth is None:
        log.info("Fusion is off: it can only add disagreement with the main stream")
    if result.speedup < 1:
        log.warning("These thresholds are slower than `dfbnet serve --main-only`")
    if as_json:
        document = table.to_dict()
        document |= document.pop("rows")[0]
        document["certificate"] = certificate and certificate.model_dump()
        echo(json.dumps(document, indent=2))
        return
    echo(f"{_setting(model, sample, batch_size)}\n\n{table}\n")
    echo(f"{bundle} now has the thresholds {format_thresholds(thresholds)}.")
    echo(f"Certified: {goal}, on traffic like this sample." if goal else "Nothing is certified.")


def _goal(
    disagreement: float | None, loss: float | None, speedup: float | None, confidence: float
) -> "Goal | None":
    from dfbnet.engines.evaluation.calibration import Goal

    if [disagreement, loss, speedup].count(None) != 2:
        raise DfbnetError("give one of --max-disagreement, --max-accuracy-loss and --speedup")
    if speedup is not None and not speedup > 0:
        raise DfbnetError(f"--speedup must be above 0, not {speedup:g}")
    fractions = {
        "max-disagreement": disagreement,
        "max-accuracy-loss": loss,
        "confidence": confidence,
    }
    for flag, value in fractions.items():
        if value is not None and not 1e-9 <= value < 1:
            raise DfbnetError(f"--{flag} must lie between 0 and 1 (0.01 is 1%), not {value:g}")
    bounds: dict[Risk, float | None] = {"disagreement": disagreement, "accuracy_loss": loss}
    return next((Goal(risk, bound, confidence) for risk, bound in bounds.items() if bound), None)


def _sample_for(goal: "Goal | None", model: Model, data: Path, no_labels: bool) -> Sample:
    no_labels |= goal is not None and goal.risk == "disagreement"
    paths, truth = labelled_images(data, model.bundle.manifest, no_labels)
    if goal:
        if goal.risk == "accuracy_loss" and truth is None:
            raise DfbnetError(
                "--max-accuracy-loss needs labels, as one folder per class; "
                "--max-disagreement needs none"
            )
        # Before the work of scoring them.
        goal.require_images(len(paths))
    return score_images(model, paths, truth, fresh_only=True)


def _certificate(goal: "Goal", model: Model, sample: Sample, costs: Costs) -> Certificate:
    from dfbnet.engines.evaluation.calibration import certify

    proof = certify(sample.record, sample.truth, costs, goal)
    if proof is None:
        raise DfbnetError(
            f"no early exit can be certified for {goal} on these {len(sample.paths)} images, so "
            "the bundle is unchanged; more images or a looser bound may do it"
        )
    manifest = model.bundle.manifest
    return Certificate(
        **vars(goal),
        **vars(proof),
        sample_size=len(sample.paths),
        segments=model.segment_hashes,
        precision=manifest.precision,
        preprocessing=manifest.preprocessing,
    )


def _setting(model: Model, sample: Sample, batch_size: int) -> str:
    manifest = model.bundle.manifest
    kind = "unlabelled" if sample.truth is None else "labelled"
    return (
        f"{manifest.name} on {len(sample.paths)} {kind} images; timed with {model.backend} on "
        f"{model.device}, in {manifest.precision}, at batch {batch_size}"
    )
