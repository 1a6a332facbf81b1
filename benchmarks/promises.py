"""Tests the promises about flags, tags and prompts, on the stored scores of a job of `jobs.py`.

The job's test photos stand for all traffic, so the truth about any thresholds is known. Samples of
the size of its `traffic` are drawn from them and certified, as in `guarantee.py`. A job with a flag
is also replayed through steering, as in `steering.py`, while flagged photos drift.
"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.audit.controller import Controller
from dfbnet.engines.audit.steering import laxest_thresholds
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.evaluation.costs import Costs, measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Floats, Scores
from dfbnet.engines.sources.sampling import labelled_images
from dfbnet.engines.terminal import run_program, track
from guarantee import run_trials, show_trials
from steering import Run, replay
from workloads import WORKLOADS

MIN_OVERLAP = 0.98
# Images in each phase: as the sample, drifted, and as the sample again.
PHASE = 50_000


def with_disguised_flags(scores: Scores, flagged: Floats, weights: Floats) -> Scores:
    """Each image again. To every early exit, a flagged one looks like some image with no flag."""
    others = weights * (flagged == 0)
    looks_like = np.random.default_rng(0).choice(len(others), len(others), p=others / others.sum())
    disguised = scores.copy()
    disguised[:-1, flagged > 0] = scores[:-1, looks_like[flagged > 0]]
    return np.concatenate([scores, disguised], axis=1)


def replay_drift(model: Model, scores: Scores, weights: Floats, costs: Costs, seeds: int) -> None:
    task, certificate = model.chain.task, model.certificate
    assert certificate and certificate.min_recall
    flagged = task.flagged(task.decide(scores[-1])).sum(axis=1)
    scores = with_disguised_flags(scores, flagged, weights)
    record = ExitAnswers.from_scores(scores, task)
    chances = np.array([task.flag_chance(own, index) for index, own in enumerate(scores)])
    shares = (costs.outcome_ms[:-1] / costs.main_ms).tolist()

    def run(drifted: float, seed: int) -> tuple[Run, float]:
        random, count = np.random.default_rng(seed), len(weights)
        phases = (
            random.choice(count, PHASE, p=weights) + count * (random.random(PHASE) < share)
            for share in (0, drifted, 0)
        )
        controller = Controller(
            *(certificate.bound, shares, certificate.thresholds),
            seed=seed,
            laxest=laxest_thresholds(model),
            flags=len(task.flag_labels),
            min_recall=certificate.min_recall or 1,
        )
        return replay(controller, shares, record, phases, chances), controller.flag_slack

    for drifted in (0.2, 1):
        runs, (slack, *_) = zip(
            *(run(drifted, s) for s in track(range(seeds), "Replaying")), strict=True
        )
        excess = np.array([item.worst_flag_excess for item in runs])
        recall, cost = np.mean([(item.recall, item.cost) for item in runs], axis=0)
        recalls = ", ".join(f"{item:.1%}" for item in recall)
        speedups = ", ".join(f"{1 / item:.2f}x" for item in cost)
        print(
            f"With {drifted:.0%} of flagged photos disguised, in {seeds} runs: the slack of "
            f"{slack:.0f} held in {(excess <= slack).sum()}, and the worst took {max(excess):.0f}; "
            f"the bound held in {sum(item.kept_promise for item in runs)}\n"
            f"  before, during and after: recall {recalls}; speed-up {speedups}"
        )


def promises(
    job: Annotated[str, typer.Argument(help="One that jobs.py has run.")],
    data: Annotated[Path, typer.Option(help="As for jobs.py.")],
    work: Annotated[Path, typer.Option(help="As for jobs.py.")],
    draws: Annotated[int, typer.Option(min=1)] = 1000,
    seeds: Annotated[int, typer.Option(min=1, help="Replays of each drift.")] = 100,
) -> None:
    """Count how often each promise about a job's task is broken."""
    model, folder = Model.load(work / job / "bundle", device="cpu"), data / WORKLOADS[job].folder
    manifest = model.bundle.manifest
    paths, truth = labelled_images(folder / "test", manifest)
    with closing(model.chain), closing((main := model.load_main_stream()).chain):
        if not (stored := work / job / f"test-{manifest.version}.npy").exists():
            rows = zip(
                track(paths, "Scoring"),
                model.run_files(paths, (1.0,) * manifest.exits),
                strict=True,
            )
            np.save(stored, np.stack([row.scores for _, row in rows], axis=1))
        costs = measure_costs(model, main, batch_size=1)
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
    if manifest.task.flags:
        replay_drift(model, scores, weights, costs, seeds)


if __name__ == "__main__":
    run_program(lambda: typer.run(promises))
