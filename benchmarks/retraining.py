"""Compares a warm start with a whole search, after `grocery`'s model has got a new head.

The earlier model has the same trunk. Its head is fitted on a part of the traffic, model-labelled,
and lacks the commonest class. Neither timed run finds any scores cached.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import gpu_forecast
from dfbnet.engines import Classifier
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.terminal import run_program
from jobs import FORECAST_TABLES, Job, measure, run_optimize, show
from make_jobs import save_fitted_resnet
from support.workloads import WORKLOADS

_FITTING = 800


def make_earlier_model(job: Job, out: Path) -> None:
    images = find_images(job.folder / "traffic")[-_FITTING:]
    with Classifier.load(job.work / "bundle", device="cpu") as classifier:
        labels = [answer.label for answer in classifier.classify(images)]
    ((gained, _),) = Counter(labels).most_common(1)
    labelled = zip(images, labels, strict=True)
    save_fitted_resnet({path: label for path, label in labelled if label != gained}, out)


def retraining(
    data: Annotated[Path, typer.Option(help="The folder of jobs, which has grocery/.")],
    work: Annotated[Path, typer.Option(help="A new folder, for bundles and results.")],
    costs: Annotated[str, typer.Option(help=gpu_forecast.COSTS_HELP)] = "timm",
) -> None:
    """Print the time and the forecast speed-up of a whole search, and then of a warm start."""
    workload = WORKLOADS["grocery"]
    whole, warm = (Job.of("grocery", workload, data, work / n, costs) for n in ("whole", "warm"))
    first_rows = measure(whole)

    make_earlier_model(whole, warm.work)
    options = tuple(option.format(warm.work) for option in workload.model_options)
    earlier = replace(workload, model_options=options)
    run_optimize(replace(warm, workload=earlier, scores=whole.scores))
    second_rows = measure(warm)

    for headings, *rows in zip(FORECAST_TABLES, first_rows, second_rows, strict=True):
        show(headings, rows)
    print("The second run started warm:", warm.optimized()[0].warm_start)


if __name__ == "__main__":
    run_program(lambda: typer.run(retraining))
