"""Counts how often the statistical steps of `optimize` break its bound: heads, gate, plan, proof.

Each early exit's scores stand for a branch's features. Each draw samples the images with
replacement, and runs the real search and proof. Nothing is trained, quantised or exported.

With --test, the two folders are pooled and split again at random, and the exits keep their heads.
That shows how unusual the share of changed answers on the real test folder is.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor, nn

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.calibration.certify import prove
from dfbnet.engines.calibration.class_guard import ClassGuard
from dfbnet.engines.calibration.evidence import Evidence
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.task import Classes, Floats
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.candidates.heads import with_own_head
from dfbnet.export.optimizer.candidates.kind import Body, PricedBody
from dfbnet.export.optimizer.comparison import compare_bodies
from dfbnet.export.optimizer.plan import Plan
from dfbnet.export.optimizer.scarce_flags import search_share
from dfbnet.export.optimizer.targets import Targets
from support.stored_scores import (
    BundleArgument,
    DataOption,
    DrawsOption,
    ScoresOption,
    StoredScores,
)

GOAL = Goal("disagreement", 0.02, 0.95)


def stored_rows(rows: Tensor, numbers: Sequence[int]) -> Iterator[Tensor]:
    yield rows[list(numbers)]


@torch.no_grad()
def run_draw(
    metadata: ModelMetadata, logits: Tensor, costs: list[float], size: int, seed: int
) -> tuple[float, float] | None:
    """The true disagreement and speed-up of what was certified, if anything was."""
    drawn = np.random.default_rng(seed).integers(logits.shape[1], size=size)
    *early, full = logits
    # With no head of their own, the branches must learn, which is where images could leak.
    bodies = {
        PricedBody(Body("", nn.Identity()), partial(stored_rows, rows[drawn]), cost): rows
        for rows, cost in zip(early, costs, strict=True)
    }
    of_full = partial(stored_rows, full[drawn])
    share = search_share(metadata, of_full, size, GOAL)
    found = compare_bodies(list(bodies), share, of_full, size, GOAL)
    plan = found.plans[0].unbiased(found.budget)
    trial = proved(metadata, plan, bodies, full, drawn[found.used :])
    return (float(trial.losses.mean()), plan.costs.speedup(trial.outcomes)) if trial else None


@torch.no_grad()
def split_again(
    metadata: ModelMetadata, logits: Tensor, costs: list[float], size: int, seed: int
) -> tuple[float, float] | None:
    """The disagreement on all the images, and on those that were not among the `size` drawn."""
    drawn, test = np.split(np.random.default_rng(seed).permutation(logits.shape[1]), [size])
    *early, full = logits
    body, searched = Body("", nn.Identity(), own_head=nn.Identity()), drawn[: size // 4]
    bodies = {
        PricedBody(body, partial(stored_rows, rows[searched]), cost): rows
        for rows, cost in zip(early, costs, strict=True)
    }
    targets = Targets.of(
        task_of(metadata), partial(stored_rows, full[searched]), range(len(searched))
    )
    branches = [item for priced in bodies if (item := with_own_head(priced, targets))]
    trial = proved(
        metadata, Plan.of(branches, targets, GOAL.bound), bodies, full, drawn[size // 4 :]
    )
    return (float(trial.losses.mean()), float(trial.losses[test].mean())) if trial else None


def proved(
    metadata: ModelMetadata,
    plan: Plan,
    bodies: dict[PricedBody, Tensor],
    full: Tensor,
    unused: Classes,
) -> ThresholdTrial | None:
    """Proves thresholds on the `unused` images, and tries them on all the images."""
    exits = [*(branch.head()(bodies[branch.priced]) for branch in plan.branches), full]
    task = task_of(metadata.model_copy(update={"gate": plan.gate}))
    everything = ExitAnswers.from_scores(task.scores(torch.stack(exits)).numpy(), task)
    guard = ClassGuard(everything.select(unused))
    in_order, tests = candidates(plan.record, plan.costs), [Evidence.independent(unused)]
    proof = prove(in_order, everything, None, tests, plan.costs, GOAL, guard)
    return ThresholdTrial.run(proof.thresholds, everything, None) if proof else None


def show_splits(on_all: Floats, on_test: Floats, draws: int, seen: float) -> None:
    print(
        f"{GOAL}: of {draws} splits, {len(on_all)} certified and {(on_all > GOAL.bound).sum()} "
        f"broke it on the pool. The test images were over it in {(on_test > GOAL.bound).sum()}, "
        f"and at {seen:.2%} or more in {(on_test >= seen).sum()}; their median was "
        f"{np.median(on_test):.2%}, and their maximum {on_test.max():.2%}"
    )


def search(
    data: DataOption,
    bundle: BundleArgument = None,
    scores: ScoresOption = None,
    draws: DrawsOption = 1000,
    size: Annotated[int, typer.Option(help="Images in each draw.")] = 2400,
    test: Annotated[Path | None, typer.Option(help="Other images, to pool with --data.")] = None,
    seen: Annotated[float, typer.Option(help="The share that changed on --test.")] = GOAL.bound,
) -> None:
    """Count how often `optimize` breaks its bound."""
    stored = StoredScores.load(bundle, *filter(None, (data, test)), cache=scores)
    # The fits are too small to share between threads.
    torch.set_num_threads(1)
    logging.getLogger("dfbnet.export").setLevel(logging.WARNING)
    logits = torch.from_numpy(stored.scores).clamp(min=1e-30).log()
    run = split_again if test else run_draw
    draw = partial(run, stored.model.bundle.manifest, logits, stored.branch_costs, size)
    results = np.array(list(filter(None, map(draw, track(range(draws), "Drawing"))))).T
    if test:
        show_splits(results[0], results[1], draws, seen)
        return
    changed, speedups = results
    print(
        f"{GOAL}: broken in {(changed > GOAL.bound).sum()} of {draws} draws of {size} images; "
        f"{len(speedups)} certified, at a median {np.median(speedups):.2f}x"
    )
