"""`optimize` after retraining, when `--out` holds the exits of the model before."""

import copy
import logging
import shutil

import pytest
import torch
from colours import assert_full_model_is, convolutional, save_program
from torch import nn

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.export.optimizer import pipeline, search
from dfbnet.export.optimizer.summary import summarise_optimize
from dfbnet.models.checkpoint import Checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def earlier(run_job, costs, only_small, monkeypatch, caplog):
    """A bundle with one tuned exit."""
    costs.by_word["small"] = 0.05
    monkeypatch.setattr(search, "is_better", lambda *_: True)
    checkpoint = checkpoint_of(run_job(labels=list("rgb"), epochs=2))
    caplog.set_level(logging.INFO, "dfbnet")
    return checkpoint


@pytest.fixture
def retrained(network):
    """Its classes are in another order, and it has gained one, for images that are very red."""
    model, head = copy.deepcopy(network), nn.Linear(12, 4)
    with torch.no_grad():
        head.weight.copy_(model[-1].weight[[1, 2, 0, 0]] * torch.tensor([[1], [1], [1], [3]]))
        head.bias.copy_(torch.tensor([0, 0, 0, -12]))
    model[-1] = head
    return {"model": model, "labels": [*"gbr", "very r"]}


def checkpoint_of(result):
    bundle = Bundle.open(result.bundle)
    return Checkpoint.load(bundle.path(bundle.manifest.checkpoint))


def test_the_tuned_body_gets_a_new_head_and_the_proof_has_no_image_that_it_saw(
    run_job, earlier, retrained, folder, photos, tmp_path, monkeypatch
):
    # Under new names, the images come in another order. Some that the exit learnt from are gone.
    (renamed := tmp_path / "renamed").mkdir()
    for number in range(290):
        shutil.copy(folder / f"{number}.png", renamed / f"{number * 7 % 300}.png")
    proved, certify = [], pipeline.proof.certify

    def noting(staged, scorer, search, *others):
        sample = scorer.runner.sample
        images = zip(sample.digests, sample.groups, strict=True)
        proved.extend(digest for digest, group in images if group >= search.used)
        return certify(staged, scorer, search, *others)

    monkeypatch.setattr(pipeline.proof, "certify", noting)
    monkeypatch.delattr(pipeline, "choose_plan")
    result = run_job(**retrained, data=renamed)
    assert (result.warm_start, result.certificate.tested) == (True, len(proved))
    assert result.exit_ratios[0] > 0.6
    assert "Warm start" in summarise_optimize(result)
    assert_full_model_is(retrained["model"], result.bundle, photos)

    new = checkpoint_of(result)
    assert not {*proved} & {*earlier.seen}
    assert {*earlier.seen} <= {*new.seen}
    assert new.tuned_on == earlier.tuned_on != ()
    old_filters, new_filters = (
        [weight for weight in item.network.heads[0].buffers() if weight.shape == (12, 3, 2, 2)]
        for item in (earlier, new)
    )
    torch.testing.assert_close(new_filters, old_filters[:1], atol=0, rtol=0)


def test_a_model_alone_is_told_what_brings_exits_back_and_they_start_from_the_version_before(
    run_job, retrained, caplog
):
    run_job(**retrained, data=None)
    assert "`dfbnet optimize` with --data makes them" in caplog.text
    assert "calibrate" not in caplog.text
    assert run_job(**retrained).warm_start
    # The model is now the bundle's own, so this is a whole search.
    assert not run_job(**retrained, train_minutes=0).warm_start


def test_a_warm_start_that_proves_nothing_is_not_tried_again(run_job, retrained, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pipeline.proof, "prove", lambda *_, **__: None)
        assert "Run this again for a whole search" in run_job(**retrained).obstacle
    result = run_job(**retrained, train_minutes=0)
    assert (result.warm_start, bool(result.certificate)) == (False, True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("labels", "most of their classes are gone"),
        ("small network", "cannot be built for this model"),
        ("answers", "they do not suit this model"),
    ],
)
def test_exits_that_do_not_fit_give_way_to_a_whole_search(
    run_job, retrained, tmp_path, caplog, change, reason
):
    if change == "labels":
        retrained["labels"] = list("wxyz")
    elif change == "small network":
        other = convolutional(depth=1, classes=7, seed=2)
        retrained["branch_from"] = save_program(other, tmp_path / "small-too.pt2")
    else:
        retrained["model"].insert(0, Corner())
    assert not run_job(**retrained, train_minutes=0).warm_start
    assert reason in caplog.text
    assert "Comparing" in caplog.text


class Corner(nn.Module):
    """Leaves only the noise of one pixel, which no pooled feature shows."""

    def forward(self, images):
        return 3 * (images[:, :, :1, :1] - images[:, :, 1:2, 1:2]).expand_as(images)
