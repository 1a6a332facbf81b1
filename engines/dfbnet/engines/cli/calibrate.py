"""`dfbnet calibrate`. SciPy is imported only once it runs."""

import json
import logging
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from dfbnet.engines.bundle.certificate import Certificate, Risk
from dfbnet.engines.cli import options
from dfbnet.engines.cli.evaluate import BatchOption, DataOption, describe_run
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs, as_served, check_batch_size, measure_costs
from dfbnet.engines.evaluation.scored_images import ScoredFolder, score_folder
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.images.folders import labelled_images
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import Thresholds, format_thresholds

if TYPE_CHECKING:
    from dfbnet.engines.calibration.certify import Goal

log = logging.getLogger(__name__)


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
    exact_resize: options.ExactResizeOption = False,
) -> None:
    """Find the fastest thresholds that provably keep a bound, and store them in the bundle."""
    from dfbnet.engines.calibration.uncertified import reach_speedup

    goal = _goal(max_disagreement, max_accuracy_loss, speedup, confidence)
    model = Model.load(
        bundle,
        backend=backend,
        device=options.parse_device(device),
        threads=threads,
        resizing="exact" if exact_resize else "quick",
    )
    with closing(model.chain):
        if not os.access(bundle, os.W_OK):
            raise DfbnetError(f"{bundle} is read-only; calibrate a copy of it")
        check_batch_size(model, batch_size)
        folder = _folder_for(goal, model, data, no_labels)
        sample = folder.fresh()
        with closing((main := model.load_main_stream()).chain):
            costs = measure_costs(model, main, batch_size)
            if goal:
                certificate = _certificate(goal, model, folder, costs)
                thresholds: Thresholds = certificate.thresholds
            else:
                assert speedup is not None
                certificate = None
                thresholds = reach_speedup(sample.record, sample.truth, costs, speedup)
            costs = as_served(costs, sample.record.replay(thresholds)[0], model, main, batch_size)
    if speedup is not None:
        # Again, since a queue's padding may have taken those thresholds under the goal.
        thresholds = reach_speedup(sample.record, sample.truth, costs, speedup)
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
    echo(f"{describe_run(model, sample, batch_size)}\n\n{table}\n")
    echo(f"{bundle} now has the thresholds {format_thresholds(thresholds)}.")
    echo(f"Certified: {goal}, on traffic like this sample." if goal else "Nothing is certified.")


def _goal(
    disagreement: float | None, loss: float | None, speedup: float | None, confidence: float
) -> "Goal | None":
    from dfbnet.engines.calibration.certify import Goal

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


def _folder_for(goal: "Goal | None", model: Model, data: Path, no_labels: bool) -> ScoredFolder:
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
    return score_folder(model, paths, truth)


def _certificate(goal: "Goal", model: Model, folder: ScoredFolder, costs: Costs) -> Certificate:
    from dfbnet.engines.calibration.certify import certify
    from dfbnet.engines.calibration.parts import Parts

    parts = Parts.at_random(folder.originals, folder.trained_on)
    images = len(parts.ordering) + len(parts.distinct)
    proof = certify(folder.everything.record, folder.everything.truth, costs, goal, parts)
    if proof is None:
        raise DfbnetError(
            f"no early exit can be certified for {goal} on these {images} images, so "
            "the bundle is unchanged; more images or a looser bound may do it"
        )
    return proof.certificate(goal, model, images)
