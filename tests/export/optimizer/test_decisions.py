"""`optimize` for flags and tags: the task that it takes, its heads, and its use of the images."""

import numpy as np
import pytest
import torch
from colours import PREPROCESSING_OPTIONS, normalised, outputs_of, save_program
from torch import nn

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.task_spec import Flag, TaskSpec
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.export.optimizer.candidates.heads import with_best_head
from dfbnet.export.optimizer.candidates.kind import Body, PricedBody
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.export.optimizer.scarce_flags import MOST_COMPARED, require_flagged, search_share
from dfbnet.export.optimizer.summary import summarise_optimize
from dfbnet.export.optimizer.targets import Targets
from dfbnet.export.optimizer.task_choice import TaskOptions
from helpers import metadata_of

LABELS = ("safe", "weapon", "a=b")
GOAL = Goal("disagreement", 0.02, 0.95, 0.95)
METADATA = metadata_of(2, flags=[{"class_id": 1, "above": 0.2}])


def one_flag_in(period, images):
    return 5 * torch.eye(2)[(torch.arange(images) % period == 0).long()]


@pytest.mark.parametrize(
    ("asked", "says", "expected"),
    [
        ({}, (), {}),
        ({}, ("softmax", "sigmoid"), {}),
        ({}, ("sigmoid",), {"kind": "multi-label", "tag_thresholds": [0.5]}),
        ({"top_label": True}, ("sigmoid",), {"kind": "top-sigmoid"}),
        ({"one_label": True}, ("sigmoid",), {"kind": "top-sigmoid"}),
        ({"one_label": True}, (), {}),
        (
            {"multi_label": True, "tag_threshold": 0.3},
            (),
            {"kind": "multi-label", "tag_thresholds": [0.3]},
        ),
        (
            {"flag": ["a=b", "Weapon=0.2"]},
            (),
            {"flags": [Flag(class_id=1, above=0.2), Flag(class_id=2)]},
        ),
        ({"flag": ["a=b=0.5"]}, (), {"flags": [Flag(class_id=2, above=0.5)]}),
    ],
)
def test_the_task_is_what_is_asked_or_else_what_the_model_says(asked, says, expected):
    assert TaskOptions(**asked).task(LABELS, (), says) == TaskSpec(**expected)


@pytest.mark.parametrize(
    ("asked", "problem"),
    [
        ({"flag": ["wepon=0.2"]}, "flag 'wepon' matches no label.*weapon"),
        ({"flag": ["weapon=20"]}, "P between 0 and 1"),
        ({"flag": ["weapon=nan"]}, "P between 0 and 1"),
        ({"flag": ["weapon=0.2", "weapon=0.5"]}, "'weapon' twice"),
        ({"multi_label": True}, "add up to 1.*--flag"),
        ({"tag_threshold": 0.3}, "--multi-label"),
        ({"min_recall": 0.9}, "--min-recall is for flags and tags"),
    ],
)
def test_a_task_that_cannot_be_is_refused(asked, problem):
    with pytest.raises(DfbnetError, match=problem):
        TaskOptions(**asked).task(LABELS, (), ("softmax",))


def test_too_few_flags_are_told_long_before_the_sample_is_scored():
    asked = []
    with pytest.raises(NoGainError, match=r"about 21 of all 4,000.* takes 79\. At least 58 more"):
        require_flagged(
            task_of(METADATA), outputs_of(one_flag_in(200, 4000), asked), 4000, 4000, GOAL
        )
    assert max(asked) == 750
    asked.clear()
    require_flagged(
        task_of(METADATA), outputs_of(one_flag_in(50, 13_000), asked), 13_000, 13_000, GOAL
    )
    assert max(asked) < 13_000 / 4


@pytest.mark.parametrize(
    ("period", "taken", "weight"), [(100, 3000, 315), (40, 4920, 35), (10, 9000, 5.6)]
)
def test_the_search_leaves_the_proof_its_flags(period, taken, weight):
    asked = []
    share = search_share(METADATA, outputs_of(one_flag_in(period, 12_000), asked), 12_000, GOAL)
    assert (share.images, max(asked)) == (taken, 3000)
    # About the changed answers that the proof will bear, for each lost flag that it will.
    assert share.task.flag_weights[0] == pytest.approx(weight, rel=0.1)


def test_a_flags_weight_rests_on_no_image_that_the_proof_may_get():
    asked = []
    search_share(METADATA, outputs_of(one_flag_in(50, 40_000), asked), 40_000, GOAL)
    assert max(asked) == MOST_COMPARED


def test_a_head_is_fitted_for_a_flag_whose_class_is_never_on_top():
    torch.manual_seed(0)
    features = torch.randn(3000, 12)
    # Classes 2 and 3 rise with opposite signs of one feature.
    logits = torch.stack([features[:, 0], -features[:, 0], features[:, 1], -features[:, 1]], dim=1)
    logits[:, 2:] = (logits[:, 2:] - 3).clamp(max=-0.1)
    flagged = logits.softmax(dim=1)[:, 2] > 0.12

    def ruled_out(task):
        body = PricedBody(Body("", nn.Identity()), outputs_of(features), 0.1)
        head = with_best_head(body, Targets.of(task, outputs_of(logits), range(1000))).head()
        chances = head(features).softmax(dim=1)[:, 2]
        return (chances < chances[flagged].min()).float().mean()

    assert 0.01 < flagged.float().mean() < 0.05
    assert ruled_out(task_of(metadata_of(4, flags=[{"class_id": 2, "above": 0.12}]))) > 0.9
    assert ruled_out(ONE_LABEL) < 0.75


@pytest.mark.slow
def test_a_flagged_image_carries_the_models_own_probability(
    run_job, network, photos, costs, only_small
):
    costs.by_word["small"] = 0.05
    result = run_job(labels=list("rgb"), flag="g=0.2", min_recall=0.8)
    assert (result.certificate.min_recall, result.task.flags[0].above) == (0.8, 0.2)
    summary = summarise_optimize(result)
    assert "at least 80% of each flag" in summary
    assert result.softmax_assumed
    with Classifier.load(result.bundle) as classifier:
        answers = classifier.classify(photos)
    own = network(normalised(photos)).softmax(dim=1)[:, 1].detach().numpy()
    raised = np.array([bool(answer.tags) for answer in answers])
    served = [answer.tags[0]["probability"] for answer in answers if answer.tags]
    np.testing.assert_allclose(served, own[raised], atol=1e-4)
    assert raised[own > 0.2].mean() > 0.8
    assert np.mean([answer.exit == 1 for answer in answers]) > 0.4


@pytest.mark.slow
def test_a_tagger_that_was_saved_as_logits(
    network, photos, folder, small, costs, only_small, command, tmp_path
):
    costs.by_word["small"] = 0.05
    (tmp_path / "cutoffs.txt").write_text("2,0.9\n0,0.95\n1,0.8\n")
    model = save_program(network, tmp_path / "tagger.pt2")
    job = (
        "--data",
        folder,
        "--out",
        tmp_path / "b",
        "--branch-from",
        small,
        *PREPROCESSING_OPTIONS,
    )
    task = ("--multi-label", "--tag-threshold", tmp_path / "cutoffs.txt", "--min-recall", 0.9)
    summary = command("optimize", model, *job, *task, "--precision", "fp32").out
    assert "at most 10% of an image's tags change" in summary
    with Classifier.load(tmp_path / "b") as classifier:
        answers, of_full = (classifier.classify(photos, item) for item in (None, "1,0"))
    own = network(normalised(photos)).sigmoid().detach().numpy()
    np.testing.assert_allclose([answer.probabilities for answer in of_full], own, atol=1e-4)
    tags = [{tag["class_id"] for tag in answer.tags} for answer in answers]
    wanted = [set(np.flatnonzero(row)) for row in own > [0.95, 0.8, 0.9]]
    assert np.mean([a == b for a, b in zip(tags, wanted, strict=True)]) > 0.85
    assert np.mean([answer.exit == 1 for answer in answers]) > 0.5
