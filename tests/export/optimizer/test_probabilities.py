"""An early exit's probabilities are the full model's on average, and its gate is none the worse."""

import numpy as np
import pytest
import torch
from colours import outputs_of
from torch import nn

from dfbnet.engines.bundle.task_spec import GateSpec
from dfbnet.engines.calibration.uncertified import fastest_within
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.export.optimizer.candidates.heads import with_best_head
from dfbnet.export.optimizer.candidates.kind import Body, PricedBody
from dfbnet.export.optimizer.plan import Plan
from dfbnet.export.optimizer.targets import Targets
from helpers import metadata_of

SEARCH, CHANGED = 1200, 0.015
METADATA_BY_TASK = {
    "one label": metadata_of(6, "top-probability"),
    "a flag": metadata_of(6, flags=[{"class_id": 2, "above": 0.3}]),
    "top sigmoid": metadata_of(6, kind="top-sigmoid"),
    "tags": metadata_of(6, kind="multi-label", tag_thresholds=[0.3, 0.4, 0.5, 0.5, 0.5, 0.6]),
}


def made_up_logits(*noises):
    """The full model's last. It is less sure than its exits, and than their agreement would say."""
    torch.manual_seed(0)
    full = 4 * torch.eye(6)[torch.randint(6, (4000,))] + 0.8 * torch.randn(4000, 6) - 2.5
    return [*(2 * (full + noise * torch.randn_like(full)) for noise in noises), full]


def plan_of(metadata, logits, own_head):
    targets = Targets.of(task_of(metadata), outputs_of(logits[-1]), range(SEARCH))
    bodies = (
        PricedBody(Body("made up", nn.Identity(), own_head), outputs_of(rows), 0.1 * place)
        for place, rows in enumerate(logits[:-1], start=1)
    )
    return Plan.of([with_best_head(body, targets) for body in bodies], targets, CHANGED)


@torch.no_grad()
def served(metadata, plan, logits):
    """The scores of the exported heads, and the record that the stored gate makes of them."""
    task = task_of(metadata.model_copy(update={"gate": GateSpec(**plan.gate.model_dump())}))
    early = (item.head()(rows) for item, rows in zip(plan.branches, logits, strict=False))
    scores = task.scores(torch.stack([*early, logits[-1]])).numpy()
    return scores, ExitAnswers.from_scores(scores, task)


def leaving_first(record):
    """The most of the surest unseen images that keep the bound."""
    surest = SEARCH + (-record.confidences[0, SEARCH:]).argsort()
    return surest[record.losses[0, surest].cumsum() <= CHANGED * len(surest)]


def bias(scores, index, images):
    tops = scores[index, images].argmax(axis=1)
    return (scores[index, images, tops] - scores[-1, images, tops]).mean()


@pytest.mark.parametrize(
    ("name", "own_head"),
    [*((name, nn.Identity()) for name in METADATA_BY_TASK), ("one label", None)],
)
def test_early_answers_are_unbiased_and_as_many(name, own_head):
    metadata, logits = METADATA_BY_TASK[name], made_up_logits(0.5)
    plan = plan_of(metadata, logits, own_head)
    (old_scores, old), (scores, new) = (
        served(metadata, p, logits) for p in (plan, plan.unbiased(CHANGED))
    )
    assert bias(old_scores, 0, leaving_first(old)) > 0.05
    assert abs(bias(scores, 0, leaving_first(new))) < 0.015
    assert len(leaving_first(new)) >= 0.99 * len(leaving_first(old)) > 500
    # A flag's threshold is on a probability, and so is met by other images now.
    if not metadata.task.flags:
        assert (new.decisions[0] == old.decisions[0]).all()
        np.testing.assert_allclose(new.confidences, old.confidences, atol=1e-3)


def test_a_later_exit_is_fitted_to_the_images_that_reach_it():
    metadata, logits = METADATA_BY_TASK["one label"], made_up_logits(1.3, 0.5)
    plan = plan_of(metadata, logits, nn.Identity()).unbiased(CHANGED)
    scores, record = served(metadata, plan, logits)
    thresholds, _ = fastest_within(record, plan.costs, [CHANGED])[CHANGED]
    taken, _ = record.replay(thresholds)
    for index in range(2):
        assert len(images := np.flatnonzero(taken == index)) > 400
        assert abs(bias(scores, index, images)) < 0.02
    # A guard's cuts are chosen from the plan's record, and then meet the exported scores.
    assert plan.branches[0].method == "its own head"
    wanted = record.missed_scores[0, :SEARCH]
    np.testing.assert_allclose(plan.record.missed_scores[0], wanted, rtol=0.05)


def test_an_exit_that_is_the_model_keeps_its_scores():
    metadata, (full,) = METADATA_BY_TASK["one label"], made_up_logits()
    plan = plan_of(metadata, [full, full], nn.Identity()).unbiased(1)
    scores, _ = served(metadata, plan, [full, full])
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-5)
