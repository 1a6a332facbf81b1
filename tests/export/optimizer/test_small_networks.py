"""The small networks that come from the hub by default."""

import re

import timm.models._hub

from dfbnet.export.optimizer.candidates.small_networks import SMALL_NETWORKS, load_small_networks


def test_each_is_asked_for_at_a_commit_and_a_failure_is_named(monkeypatch, caplog):
    revisions = []

    def download(*_, revision=None, **__):
        revisions.append(revision)
        raise OSError("429 Too Many Requests")

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download)
    assert load_small_networks(None) == []
    assert len(revisions) == len(SMALL_NETWORKS)
    assert all(re.fullmatch("[0-9a-f]{40}", revision) for revision in revisions)
    assert "resnet18.a1_in1k, so" in caplog.text
    assert "429 Too Many Requests" in caplog.text
