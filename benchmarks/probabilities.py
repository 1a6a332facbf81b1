"""How far the probabilities of early answers lie from the full model's, on real scores.

A bundle's early exits stand for branches with their own heads. Each draw makes a plan of them on
one part of a folder, as `optimize` does, and the rest judges it: as the search leaves it, at the
temperature that best foretells the full model's top class, and as it is exported.
"""

from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor, nn

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.calibration.uncertified import fastest_within
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.task import task_of, to_logits
from dfbnet.engines.terminal import run_program, track
from dfbnet.export.optimizer.candidates.heads import with_head
from dfbnet.export.optimizer.candidates.kind import Body, PricedBody
from dfbnet.export.optimizer.plan import Plan
from dfbnet.export.optimizer.targets import Targets
from search_guarantee import stored_rows
from support.stored_scores import DataOption, ScoresOption, real_scores

# About what 1,200 images can prove to be within 2%.
CHANGED = 0.013
ACCEPT_ABOVE = 0.8


def judged(metadata: ModelMetadata, plan: Plan, logits: Tensor, costs: Costs) -> list[float]:
    """The early-exit rate, two mean differences, and the shares that cross each way."""
    task = task_of(metadata.model_copy(update={"gate": plan.gate}))
    early = (item.head()(rows) for item, rows in zip(plan.branches, logits, strict=False))
    scores = task.scores(torch.stack([*early, logits[-1]])).numpy()
    record = ExitAnswers.from_scores(scores, task)
    thresholds, _ = fastest_within(record, costs, [CHANGED])[CHANGED]
    taken, images = record.replay(thresholds)[0], np.arange(len(record))
    answers, is_early = scores[taken, images], taken < metadata.exits - 1
    given, of_model = answers.max(axis=-1), scores[-1].max(axis=-1)
    wanted = (scores[-1, images, answers.argmax(axis=-1)], of_model)
    differences = [(given - item).sum() / max(1, is_early.sum()) for item in wanted]
    crossings = (given > ACCEPT_ABOVE).astype(int) - (of_model > ACCEPT_ABOVE)
    return [is_early.mean(), *differences, (crossings > 0).mean(), (crossings < 0).mean()]


@torch.no_grad()
def run_draw(metadata: ModelMetadata, logits: Tensor, costs: Costs, seed: int) -> list[list[float]]:
    order = np.random.default_rng(seed).permutation(logits.shape[1])
    search, unseen = np.split(order, [min(len(order) // 2, 1200)])
    task = task_of(
        metadata.model_copy(update={"gate": metadata.gate.model_copy(update={"weights": ()})})
    )
    targets = Targets.of(task, partial(stored_rows, logits[-1]), search.tolist())
    prices = np.diff(costs.outcome_ms[:-2], prepend=0) / costs.main_ms
    bodies = (
        PricedBody(Body("", nn.Identity(), fork=n), partial(stored_rows, logits[n]), price)
        for n, price in enumerate(prices.tolist())
    )
    plan = Plan.of(
        [with_head(body, nn.Identity(), targets, "") for body in bodies], targets, CHANGED
    )
    return [
        judged(metadata, item, logits[:, unseen], costs) for item in (plan, plan.unbiased(CHANGED))
    ]


def probabilities(
    bundle: Path,
    data: DataOption = None,
    scores: ScoresOption = None,
    draws: Annotated[int, typer.Option(min=1)] = 20,
) -> None:
    """Measure the bias of early probabilities."""
    metadata, pool, costs = real_scores(bundle, data, scores)
    logits = torch.from_numpy(to_logits(pool, metadata.task)).float()
    draw = partial(run_draw, metadata.with_guard(None), logits, costs)
    means = np.mean([draw(seed) for seed in track(range(draws), "Drawing")], axis=0)
    for name, row in zip(("In the search", "Exported"), means, strict=True):
        rate, of_class, of_top, skip, gain = row
        print(
            f"{name}: {rate:.1%} leave early. Their top probability is {of_class:+.3f} from the "
            f"full model's for that class, and {of_top:+.3f} from its top one. Of 800 photos, "
            f"{800 * skip:.1f} rise above {ACCEPT_ABOVE} and {800 * gain:.1f} fall below it"
        )


if __name__ == "__main__":
    run_program(lambda: typer.run(probabilities))
