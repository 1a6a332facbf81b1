"""Heads, plans and the spending of images, on features that are made up."""

import pytest
import torch
from torch import nn

from dfbnet.engines.calibration.certify import Goal
from dfbnet.models.attach.answers import Answers, Targets
from dfbnet.models.attach.candidate import Body, BranchCandidate, TimedBody
from dfbnet.models.attach.heads import best_candidate
from dfbnet.models.attach.plan import rank_plans
from dfbnet.models.attach.search import search

GOAL = Goal("disagreement", 0.02, 0.95)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outputs_of(rows, asked=None):
    def outputs(count):
        if asked is not None:
            asked.append(count)
        return iter(rows[:count].split(50))

    return outputs


def body_of(features, own_head=None, asked=None):
    return TimedBody(Body("made up", nn.Identity(), own_head), outputs_of(features, asked), 0.1)


def noisy_copy(classes, images=2400):
    main = 4 * torch.eye(classes)[torch.randint(classes, (images,))] + torch.randn(images, classes)
    return main, main + 0.8 * torch.randn(images, classes)


def test_a_head_that_knows_many_classes_is_left_alone_and_the_proof_keeps_the_images():
    (main, said), asked = noisy_copy(500), []
    found = search([body_of(said, nn.Identity(), asked)], outputs_of(main, asked), 2400, GOAL)
    (branch,) = found.plans[0].branches
    assert branch.method == "its own head"
    assert branch.head()(said).argmax(dim=1).equal(said.argmax(dim=1))
    assert max(asked) == len(found.targets) == 600


def test_a_head_for_the_classes_in_another_order_is_replaced():
    (main, said), asked = noisy_copy(6), []
    features = said.roll(1, dims=1)
    found = search([body_of(features, nn.Identity(), asked)], outputs_of(main, asked), 2400, GOAL)
    (branch,) = found.plans[0].branches
    assert max(asked) == 1200
    agrees = branch.head()(features[1200:]).argmax(dim=1) == main[1200:].argmax(dim=1)
    assert agrees.float().mean() > 0.9


def test_a_head_is_judged_on_images_that_it_did_not_learn():
    main, noise = 3 * torch.randn(200, 4), torch.randn(200, 300)
    candidate = best_candidate(body_of(noise), Targets.of([main], [main]))
    assert (candidate.answers.classes == main.argmax(dim=1)).float().mean() < 0.35


@pytest.mark.parametrize("sharpness", [0.3, 1, 5])
def test_a_confidence_is_the_chance_that_the_main_stream_agrees(sharpness):
    main, said = noisy_copy(50)
    answers = Answers.tempered([sharpness * said], main.argmax(dim=1))
    agreement = (answers.classes == main.argmax(dim=1)).float().mean()
    assert answers.confidences.mean().item() == pytest.approx(agreement.item(), abs=0.03)


def test_targets_do_not_grow_with_classes_that_the_traffic_lacks():
    main = torch.zeros(100, 20_000).index_fill(1, torch.tensor([7]), 5)
    assert Targets.of([main], [main]).logits.shape == (100, 2)


def test_the_plan_that_saves_most_time_wins():
    wanted = torch.arange(1000) % 4

    def option(cost, share_known):
        known = torch.arange(1000) < 1000 * share_known
        classes = torch.where(known, wanted, torch.randint(4, (1000,)))
        answers = Answers(classes, torch.where(known, 0.98, 0.3) + torch.rand(1000) / 100, 1)
        return BranchCandidate(TimedBody(Body("", nn.Identity()), None, cost), "", None, answers)

    def best(*options):
        plan = rank_plans(options, wanted, changed=0.01)[0]
        return [item.timed.cost for item in plan.branches], plan.speedup

    assert best(option(0.1, 0.3), option(0.2, 0.8))[0] == [0.2]
    # The two together are faster, but by under 4%.
    assert best(option(0.1, 0.5), option(0.21, 0.65))[0] == [0.21]
    kept, speedup = best(option(0.3, 0.95), option(0.05, 0.6))
    assert kept == [0.05, 0.3]
    assert speedup == pytest.approx(1 / (0.05 + 0.4 * 0.3 + 0.04), rel=0.1)
