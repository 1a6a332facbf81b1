"""What `optimize` says besides its result: an early estimate, other bounds, and more images."""

import logging
import re

import numpy as np
import pytest
import torch
from colours import outputs_of
from torch import nn

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.export.optimizer.candidates.kind import Body, PricedBody
from dfbnet.export.optimizer.comparison import compare_bodies
from dfbnet.export.optimizer.scarce_flags import SearchShare
from dfbnet.export.optimizer.search import Search
from dfbnet.export.optimizer.summary import summarise_optimize
from dfbnet.export.optimizer.trade_offs import gain_from_twice_the_images
from helpers import save_images

GOAL = Goal("disagreement", 0.02, 0.95)


@pytest.fixture
def job(run_job, costs, only_small):
    costs.by_word["small"] = 0.05
    return lambda **options: run_job(**{"train_minutes": 0} | options)


@pytest.mark.slow
def test_the_summary_and_the_report_give_what_other_bounds_certify(job, photos, tmp_path, caplog):
    caplog.set_level(logging.INFO, "dfbnet")
    # With no tint, the model is in doubt, and the exit often differs from it.
    grey = np.random.default_rng(1).integers(0, 200, photos.shape, np.uint8)
    data = save_images([*photos[:100], *grey[:200]], tmp_path)
    result = job(data=data, report=tmp_path / "report.html", max_disagreement=0.08)
    speedups = {item.bound: item.speedup for item in result.other_bounds}
    assert [*speedups] == [0.04, 0.12, 0.2, 0.4]
    assert speedups[0.04] < result.speedup <= speedups[0.12] <= speedups[0.2] <= speedups[0.4]
    assert result.speedup < speedups[0.4]
    assert result.speedup_with_twice_the_images >= result.speedup
    for text in (summarise_optimize(result), (tmp_path / "report.html").read_text()):
        assert f"{speedups[0.12]:.2f}x at 12%" in text
        assert f"likely to give {result.speedup_with_twice_the_images:.1f}x" in text
    assert re.search(r"First estimate: about \d.*Choosing the exits", caplog.text, re.DOTALL)


@pytest.mark.parametrize(("noise_features", "gains"), [(0, (1, 1.1)), (600, (1.15, 2))])
def test_more_images_are_said_to_help_a_head_that_is_still_learning(noise_features, gains):
    torch.manual_seed(0)
    full = 4 * torch.eye(8)[torch.randint(8, (2400,))] + torch.randn(2400, 8)
    features = torch.cat([full + torch.randn(2400, 8), torch.randn(2400, noise_features)], dim=1)
    body = PricedBody(Body("", nn.Identity()), outputs_of(features), 0.05)
    found = compare_bodies([body], SearchShare(ONE_LABEL, 1200), outputs_of(full), 2400, GOAL)
    plan = found.plans[0]
    with_learning, by_the_proof_alone = (
        gain_from_twice_the_images(search, plan.record, plan.costs, 2400, GOAL)
        for search in (Search(plan, used=1200, compared=found), Search(plan, used=1200))
    )
    assert by_the_proof_alone > 1
    assert gains[0] <= with_learning / by_the_proof_alone < gains[1]


@pytest.mark.slow
def test_the_bundle_takes_the_name_that_it_is_given_even_if_it_is_kept(job, costs):
    assert Bundle.open(job(name="garments").bundle).manifest.name == "garments"
    costs.by_word["small"] = 9
    kept = job(name="clothes")
    manifest = Bundle.open(kept.bundle).manifest
    assert (kept.kept_earlier_bundle, manifest.name) == (True, "clothes")
    assert manifest.certificate
    with pytest.raises(DfbnetError, match="--name"):
        job(name="")
