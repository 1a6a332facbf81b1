"""The ladder of small networks, which come from the hub by default."""

import re
from functools import partial

import pytest
import timm.models._hub
import torch

from dfbnet.export.optimizer.candidates import ladder
from dfbnet.export.optimizer.candidates.ladder import LADDER, load_small_networks
from dfbnet.export.optimizer.teacher import multiply_adds
from gpu_forecast import IMAGES_PER_SECOND

RESNET_50, VIT_BASE, VIT_LARGE = 4.1e9, 17e9, 78e9


def test_each_is_asked_for_at_a_commit_and_a_failure_is_named(monkeypatch, caplog):
    revisions = []

    def download(*_, revision=None, **__):
        revisions.append(revision)
        raise OSError("429 Too Many Requests")

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download)
    assert load_small_networks(None, VIT_LARGE) == []
    assert len(revisions) == len(LADDER)
    assert all(re.fullmatch("[0-9a-f]{40}", revision) for revision in revisions)
    assert "vit_base_patch14_dinov2.lvd142m, so" in caplog.text
    assert "429 Too Many Requests" in caplog.text


@pytest.mark.parametrize(
    ("model", "largest_sizes"),
    [
        (1e6, [224]),
        (RESNET_50, [224, 224]),
        (VIT_BASE, [224, 224, 224, 112]),
        (VIT_LARGE, [224, 224, 224, 224, 154]),
    ],
)
def test_only_the_rungs_that_suit_the_model_are_downloaded(monkeypatch, model, largest_sizes):
    downloaded = []
    monkeypatch.setattr(ladder, "_download", downloaded.append)
    assert [item.sizes[0][0] for item in load_small_networks(None, model)] == largest_sizes
    assert downloaded == list(LADDER[: len(largest_sizes)])


@pytest.mark.parametrize("rung", LADDER, ids=lambda rung: rung.name)
def test_a_rung_has_the_work_that_it_states_and_a_cost_on_a_gpu(rung):
    build = partial(timm.create_model, name := rung.name.partition(".")[0])
    with torch.device("meta"):
        network = build(img_size=224) if name.startswith("vit_") else build()
        work = multiply_adds(network.eval(), torch.empty(1, 3, 224, 224))
    assert work / 1e9 == pytest.approx(rung.multiply_adds, rel=0.1)
    assert name in IMAGES_PER_SECOND
