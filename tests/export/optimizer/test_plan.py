"""Heads, plans and the spending of images, on features that are made up."""

from dataclasses import replace

import pytest
import torch
from colours import outputs_of
from torch import nn

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL, LearnedOneLabel
from dfbnet.export.optimizer.branch_answers import BranchAnswers
from dfbnet.export.optimizer.candidates.heads import with_best_head, with_own_head
from dfbnet.export.optimizer.candidates.kind import Body, Candidate, PricedBody
from dfbnet.export.optimizer.comparison import compare_bodies
from dfbnet.export.optimizer.plan import Plan, rank_plans
from dfbnet.export.optimizer.scarce_flags import SearchShare, search_share
from dfbnet.export.optimizer.targets import Targets
from helpers import metadata_of

GOAL = Goal("disagreement", 0.02, 0.95)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def body_of(features, own_head=None, asked=None):
    return PricedBody(Body("made up", nn.Identity(), own_head), outputs_of(features, asked), 0.1)


def targets_of(logits):
    return Targets.of(ONE_LABEL, outputs_of(logits), range(len(logits)))


def compare(bodies, full, asked=None):
    return compare_bodies(
        bodies, SearchShare(ONE_LABEL, len(full) // 2), outputs_of(full, asked), len(full), GOAL
    )


def noisy_copy(classes, images=2400):
    full = 4 * torch.eye(classes)[torch.randint(classes, (images,))] + torch.randn(images, classes)
    return full, full + 0.8 * torch.randn(images, classes)


@pytest.mark.slow
def test_a_head_that_knows_many_classes_is_left_alone_and_the_proof_keeps_the_images():
    (full, noisy), asked = noisy_copy(500), []
    found = compare([body_of(noisy, nn.Identity(), asked)], full, asked)
    (branch,) = found.plans[0].branches
    assert branch.method == "its own head"
    assert branch.head()(noisy).argmax(dim=1).equal(noisy.argmax(dim=1))
    assert max(asked) == len(found.targets) == 600


def test_a_head_for_the_classes_in_another_order_is_replaced():
    (full, noisy), asked = noisy_copy(6), []
    features = noisy.roll(1, dims=1)
    (branch,) = compare([body_of(features, nn.Identity(), asked)], full, asked).plans[0].branches
    assert max(asked) == 1200
    agrees = branch.head()(features[1200:]).argmax(dim=1) == full[1200:].argmax(dim=1)
    assert agrees.float().mean() > 0.9


def test_a_body_that_is_often_not_finite_gives_way_and_one_that_is_seldom_so_costs_images():
    full, seldom = noisy_copy(6, images=600)
    often = seldom.clone()
    seldom[7, 0], often[:30, 0] = torch.inf, torch.nan
    bodies = [body_of(seldom), body_of(often)]
    found = compare(bodies, full)
    assert [plan.branches[0].priced for plan in found.singles] == bodies[:1]
    assert set(range(300)) - set(found.targets.images) == {7}


def test_a_branch_is_sure_of_nothing_where_its_logits_are_not_finite():
    full, noisy = noisy_copy(4)
    noisy[5, 2] = torch.nan
    predictions = BranchAnswers.calibrated(lambda: [noisy], targets_of(full))
    assert predictions.confidences[5] < 0.3


def test_a_head_is_judged_on_images_that_it_did_not_learn():
    full, noise = 3 * torch.randn(200, 4), torch.randn(200, 300)
    candidate = with_best_head(body_of(noise), targets_of(full))
    assert (candidate.predictions.decisions == full.argmax(dim=1).numpy()).mean() < 0.35


@pytest.mark.parametrize("sharpness", [0.3, 1, 5])
def test_a_confidence_is_the_chance_that_the_full_model_agrees(sharpness):
    full, noisy = noisy_copy(50)
    predictions = BranchAnswers.calibrated(lambda: [sharpness * noisy], targets_of(full))
    agreement = (predictions.decisions == full.argmax(dim=1).numpy()).mean()
    assert predictions.confidences.mean() == pytest.approx(agreement, abs=0.03)


def test_the_gate_learns_what_the_top_probability_cannot_show():
    """Two leads of the same probability: one over a close second, one over many far ones."""
    has_second = torch.arange(2000) % 2 == 0
    early = torch.where(has_second[:, None], torch.tensor([0.6, 0.39] + [0.001] * 10), 0.4 / 11)
    early[:, 0] = 0.6
    full = torch.eye(12)[(has_second & (torch.rand(2000) < 0.5)).long()]
    gates = BranchAnswers.calibrated(lambda: [early.log()], targets_of(5 * full)).confidences
    assert (gates[0], gates[1]) == pytest.approx((0.5, 1), abs=0.05)


def test_a_later_exit_is_surer_for_knowing_the_one_before():
    full, first = noisy_copy(20)
    targets, second = targets_of(full), full + 1.5 * torch.randn_like(full)
    bodies = (
        body_of(first + torch.randn_like(full), nn.Identity()),
        body_of(second, nn.Identity()),
    )
    branches = [with_own_head(body, targets) for body in bodies]
    plan = Plan.of(branches, targets, 0.01)
    assert plan.answers[1].gate_loss < 0.85 * branches[1].predictions.gate_loss
    # The exported heads and the stored gate give the very gates that the plan was made with.
    logits = [item.head()(torch.cat([*item.priced.outputs(targets.images)])) for item in branches]
    scores = torch.stack([*logits, full]).softmax(dim=2).numpy()
    served = ExitAnswers.from_scores(scores, LearnedOneLabel(plan.gate))
    assert served.confidences[:2] == pytest.approx(plan.record.confidences[:2], abs=1e-4)


def test_a_better_version_of_an_exit_can_keep_its_gate_and_its_order():
    full, noisy = noisy_copy(20)
    targets, rough = targets_of(full), noisy + torch.randn_like(full)
    frozen = Plan.of([with_own_head(body_of(rough, nn.Identity()), targets)], targets, 0.01)
    tuned = with_own_head(body_of(noisy, nn.Identity()), held_out := targets[-200:])
    plan = Plan.of([tuned], held_out, 0.01, gates_of=frozen)
    assert plan.gate.weights == frozen.gate.weights != Plan.of([tuned], held_out, 0.01).gate.weights
    assert plan.ordering is frozen.record
    scores = torch.stack([tuned.head()(noisy), full])[:, -200:].softmax(dim=2).numpy()
    served = ExitAnswers.from_scores(scores, LearnedOneLabel(plan.gate))
    assert served.confidences[0] == pytest.approx(plan.record.confidences[0], abs=1e-4)


def test_a_body_that_has_learnt_its_images_by_heart_is_judged_on_the_others():
    full, _ = noisy_copy(4, images=600)
    features = torch.cat([full[:500], torch.randn(100, 4)])
    candidate = with_best_head(body_of(features), targets_of(full), judged=100)
    assert len(candidate.predictions) == 100
    assert candidate.disagreement > 0.6


def test_only_a_body_with_promise_gets_variants_and_more_images():
    (full, good), built, asked = noisy_copy(6), [], []

    def offering(body, variant):
        return replace(body, cheaper=lambda: built.append(variant) or [variant])

    cheaper = replace(body_of(good), cost=0.03)
    hopeless = offering(body_of(torch.randn(2400, 6), asked=asked), body_of(good))
    found = compare([offering(body_of(good), cheaper), hopeless], full)
    assert built == [found.plans[0].branches[0].priced] == [cheaper]
    assert (max(asked), found.used) == (600, 1200)


@pytest.mark.parametrize(
    ("images", "bound", "for_proof"),
    [(2400, 0.02, 1200), (14_000, 0.02, 3000), (14_000, 0.005, 7000), (100_000, 0.02, 10_000)],
)
def test_of_many_images_most_are_learnt_from(images, bound, for_proof):
    goal = Goal("disagreement", bound, 0.95)
    metadata = metadata_of(2, gate="top-probability")
    assert images - search_share(metadata, None, images, goal).images == for_proof


def test_targets_do_not_grow_with_classes_that_the_traffic_lacks():
    full = torch.zeros(100, 20_000).index_fill(1, torch.tensor([7]), 5)
    assert targets_of(full).logits.shape == (100, 2)


def test_the_plan_that_saves_most_time_wins():
    wanted = torch.arange(1000) % 4

    def option(cost, share_known):
        known = torch.arange(1000) < 1000 * share_known
        classes = torch.where(known, wanted, torch.randint(4, (1000,)))
        confidences = torch.where(known, 0.98, 0.3) + torch.rand(1000) / 100
        predictions = BranchAnswers(
            classes.numpy(), confidences.numpy(), (classes != wanted).numpy()
        )
        return Candidate(PricedBody(Body("", nn.Identity()), None, cost), "", None, predictions)

    def best(*options):
        plan = rank_plans(options, targets_of(torch.eye(4)[wanted]), budget=0.01)[0]
        return [item.priced.cost for item in plan.branches], plan.speedup

    assert best(option(0.1, 0.3), option(0.2, 0.8))[0] == [0.2]
    # The two together are faster, but by under 4%.
    assert best(option(0.1, 0.5), option(0.21, 0.65))[0] == [0.21]
    kept, speedup = best(option(0.3, 0.95), option(0.05, 0.6))
    assert kept == [0.05, 0.3]
    assert speedup == pytest.approx(1 / (0.05 + 0.4 * 0.3 + 0.04), rel=0.1)
