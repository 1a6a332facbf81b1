"""Counts how often the statistics of `optimize` break its bound: heads, gate, plan and proof.

A bundle's scores on a folder stand for all traffic, and each early exit for a branch's features.
Each draw takes a sample from them, with replacement, and runs the real search and proof on that.
Nothing is trained, quantised or exported.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor, nn

from dfbnet.engines.bundle.card import ModelCard
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.certify import prove
from dfbnet.engines.calibration.class_guard import ClassGuard
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.costs import measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import task_of
from dfbnet.engines.sources.sampling import shuffled_images
from dfbnet.engines.terminal import run_program, track
from dfbnet.export import default_bundle
from dfbnet.export.optimizer.candidates.kind import Body, PricedBody
from dfbnet.export.optimizer.plan import compare_bodies
from dfbnet.export.optimizer.scarce_flags import search_share

GOAL = Goal("disagreement", 0.02, 0.95)


def stored_rows(rows: Tensor, numbers: Sequence[int]) -> Iterator[Tensor]:
    yield rows[list(numbers)]


@torch.no_grad()
def run_draw(
    card: ModelCard, logits: Tensor, costs: list[float], size: int, seed: int
) -> tuple[float, float] | None:
    """The true disagreement and speed-up of what was certified, if anything was."""
    drawn = np.random.default_rng(seed).integers(logits.shape[1], size=size)
    *early, main = logits
    # With no head of their own, the branches must learn, which is where images could leak.
    bodies = {
        PricedBody(Body("", nn.Identity()), partial(stored_rows, rows[drawn]), cost): rows
        for rows, cost in zip(early, costs, strict=True)
    }
    of_main = partial(stored_rows, main[drawn])
    share = search_share(card, of_main, size, GOAL)
    found = compare_bodies(list(bodies), share, of_main, size, GOAL)
    plan = found.plans[0]
    exits = [*(branch.head()(bodies[branch.priced]) for branch in plan.branches), main]
    task = task_of(card.model_copy(update={"gate": plan.gate}))
    everything = ExitAnswers.from_scores(task.scores(torch.stack(exits)).numpy(), task)
    unused = drawn[found.used :]
    guard = ClassGuard(plan.record.followed_by(everything.select(unused)))
    in_order = candidates(plan.record, plan.costs)
    proof = prove(in_order, everything, None, [unused], plan.costs, GOAL, guard)
    if proof is None:
        return None
    trial = ThresholdTrial.run(proof.thresholds, everything, None)
    return float(trial.losses.mean()), plan.costs.speedup(trial.outcomes)


def search_guarantee(
    data: Annotated[Path, typer.Option(help="Images.")],
    bundle: Annotated[Path | None, typer.Argument(help="By default, the bundled model.")] = None,
    draws: Annotated[int, typer.Option(min=1)] = 1000,
    size: Annotated[int, typer.Option(help="Images in each draw.")] = 2400,
) -> None:
    """Test the guarantee of `optimize` on real scores."""
    model = Model.load(bundle or default_bundle())
    with closing(model.chain):
        rows = model.run_files(shuffled_images(data), (1.0,) * len(model.thresholds))
        scores = torch.from_numpy(np.stack([row.scores for row in rows if row.scores], axis=1))
        with closing((main := model.load_main_stream()).chain):
            timed = measure_costs(model, main, batch_size=1)
    costs = np.diff(timed.outcome_ms[:-2], prepend=0) / timed.main_ms
    # The fits are too small to share between threads.
    torch.set_num_threads(1)
    logging.getLogger("dfbnet.export").setLevel(logging.WARNING)
    draw = partial(
        run_draw, model.bundle.manifest, scores.clamp(min=1e-30).log(), costs.tolist(), size
    )
    changed, speedups = np.array(list(filter(None, map(draw, track(range(draws), "Drawing"))))).T
    print(
        f"{GOAL}: broken in {(changed > GOAL.bound).sum()} of {draws} draws of {size} images; "
        f"{len(speedups)} certified, at a median {np.median(speedups):.2f}x"
    )


if __name__ == "__main__":
    run_program(lambda: typer.run(search_guarantee))
