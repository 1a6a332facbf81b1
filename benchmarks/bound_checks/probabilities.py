"""How far the probabilities of early answers are from the full model's.

A bundle's early exits stand for branches with their own heads. Each draw fits a plan on one part
of the images, as `optimize` does, and tests the exported plan on the rest.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bound_checks.search import stored_rows
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.calibration.uncertified import fastest_within
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.task import to_logits
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.terminal import track
from dfbnet.export.optimizer.candidates.heads import with_head
from dfbnet.export.optimizer.candidates.kind import Body, PricedBody
from dfbnet.export.optimizer.plan import Plan
from dfbnet.export.optimizer.targets import Targets
from support.stored_scores import (
    BundleArgument,
    DataOption,
    DrawsOption,
    ScoresOption,
    StoredScores,
)

# About what 1,200 images can prove to be within 2%.
CHANGED = 0.013
ACCEPT_ABOVE = 0.8


def evaluate(metadata: ModelMetadata, plan: Plan, logits: Tensor, costs: Costs) -> list[float]:
    """The early-exit rate, two mean differences, and the shares that cross the cut up and down."""
    task = task_of(metadata.model_copy(update={"gate": plan.gate}))
    early = (item.head()(rows) for item, rows in zip(plan.branches, logits, strict=False))
    scores = task.scores(torch.stack([*early, logits[-1]])).numpy()
    answers = ExitAnswers.from_scores(scores, task)
    thresholds, _ = fastest_within(answers, costs, [CHANGED])[CHANGED]
    taken, images = answers.replay(thresholds)[0], np.arange(len(answers))
    answered, is_early = scores[taken, images], taken < metadata.exits - 1
    given, of_model = answered.max(axis=-1), scores[-1].max(axis=-1)
    wanted = (scores[-1, images, answered.argmax(axis=-1)], of_model)
    differences = [(given - item).sum() / max(1, is_early.sum()) for item in wanted]
    crossings = (given > ACCEPT_ABOVE).astype(int) - (of_model > ACCEPT_ABOVE)
    return [is_early.mean(), *differences, (crossings > 0).mean(), (crossings < 0).mean()]


@torch.no_grad()
def run_draw(stored: StoredScores, seed: int) -> list[float]:
    metadata = stored.model.bundle.manifest.with_guard(None)
    logits = torch.from_numpy(to_logits(stored.scores, metadata.task)).float()
    order = np.random.default_rng(seed).permutation(logits.shape[1])
    search, unseen = np.split(order, [min(len(order) // 2, 1200)])
    task = task_of(
        metadata.model_copy(update={"gate": metadata.gate.model_copy(update={"weights": ()})})
    )
    targets = Targets.of(task, partial(stored_rows, logits[-1]), search.tolist())
    bodies = (
        PricedBody(Body("", nn.Identity(), fork=n), partial(stored_rows, logits[n]), price)
        for n, price in enumerate(stored.branch_costs)
    )
    plan = Plan.of(
        [with_head(body, nn.Identity(), targets, "") for body in bodies], targets, CHANGED
    )
    return evaluate(metadata, plan.unbiased(CHANGED), logits[:, unseen], stored.costs)


def probabilities(
    data: DataOption,
    bundle: BundleArgument = None,
    scores: ScoresOption = None,
    draws: DrawsOption = 20,
) -> None:
    """Measure the bias of early probabilities."""
    stored = StoredScores.load(bundle, data, cache=scores)
    results = [run_draw(stored, seed) for seed in track(range(draws), "Drawing")]
    rate, of_class, of_top, rise, fall = np.mean(results, axis=0)
    print(
        f"{rate:.1%} leave early. Their top probability is {of_class:+.3f} from the "
        f"full model's for that class, and {of_top:+.3f} from its top one. Of 800 images, "
        f"{800 * rise:.1f} rise above {ACCEPT_ABOVE} and {800 * fall:.1f} fall below it"
    )
