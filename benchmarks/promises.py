"""Tests the promises about flags, tags and prompts, on the stored scores of a job of `jobs.py`.

The job's test photos stand for all traffic, so the truth about any thresholds is known. Samples of
the size of its `traffic` are drawn from them and certified, as in `guarantee.py`.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.evaluation.costs import measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.model import Model
from dfbnet.engines.sources.sampling import labelled_images
from dfbnet.engines.terminal import run_program, track
from guarantee import run_trials, show_trials
from support.workloads import WORKLOADS

MIN_OVERLAP = 0.98


def promises(
    job: Annotated[str, typer.Argument(help="One that jobs.py has run.")],
    data: Annotated[Path, typer.Option(help="As for jobs.py.")],
    work: Annotated[Path, typer.Option(help="As for jobs.py.")],
    draws: Annotated[int, typer.Option(min=1)] = 1000,
) -> None:
    """Count how often each promise about a job's task is broken."""
    model, folder = Model.load(work / job / "bundle", device="cpu"), data / WORKLOADS[job].folder
    manifest = model.bundle.manifest
    paths, truth = labelled_images(folder / "test", manifest)
    with model, model.load_full_model() as full:
        if not (stored := work / job / f"test-{manifest.version}.npy").exists():
            rows = zip(
                track(paths, "Scoring"),
                model.run_files(paths, (1.0,) * manifest.exits),
                strict=True,
            )
            np.save(stored, np.stack([row.scores for _, row in rows], axis=1))
        costs = measure_costs(model, full, batch_size=1)
    scores, weights = np.load(stored), WORKLOADS[job].weights(len(paths), truth)
    record, size = (
        ExitAnswers.from_scores(scores, model.chain.task),
        len(find_images(folder / "traffic")),
    )
    goals = [Goal.for_task(manifest.task, None, None, 0.95)]
    if manifest.task.is_multi_label:
        goals.append(Goal.for_task(manifest.task, None, MIN_OVERLAP, 0.95))
    for goal in goals:
        show_trials(goal, run_trials(record, None, costs, goal, draws, size, weights), draws, size)


if __name__ == "__main__":
    run_program(lambda: typer.run(promises))
