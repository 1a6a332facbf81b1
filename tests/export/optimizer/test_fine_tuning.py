"""A tuned exit replaces its frozen self only if it is better, and no clock has a say."""

import itertools

import pytest
import torch
from colours import outputs_of
from torch import nn

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.export.optimizer import search
from dfbnet.export.optimizer.candidates import distillation
from dfbnet.export.optimizer.candidates.fine_tuning import is_better
from dfbnet.export.optimizer.candidates.heads import with_own_head
from dfbnet.export.optimizer.candidates.kind import Body, PricedBody, TrainingSplit
from dfbnet.export.optimizer.candidates.student import _Standardise
from dfbnet.export.optimizer.targets import Targets
from dfbnet.models.training.optimisers import RelativeAdam


@pytest.mark.parametrize(
    ("noise", "sharpness", "wins"),
    [(0.8, 1, 20), (0.8, 0.4, 20), (1.2, 1, 0), (1.2, 2, 0)],
)
def test_on_200_images_the_better_exit_wins_every_time_at_any_temperature(noise, sharpness, wins):
    def is_kept(seed):
        torch.manual_seed(seed)
        full = 4 * torch.eye(100)[torch.randint(100, (200,))] + torch.randn(200, 100)
        targets, error = Targets.of(ONE_LABEL, outputs_of(full), range(200)), torch.randn(200, 100)
        frozen, tuned = (
            with_own_head(PricedBody(Body("", None, nn.Identity()), outputs_of(rows), 0.1), targets)
            for rows in (full + error, sharpness * (full + noise * error))
        )
        return is_better(tuned, frozen, TrainingSplit(targets[:0], targets, targets))

    assert sum(map(is_kept, range(20))) == wins


def test_each_channel_moves_in_proportion_to_its_size():
    weight = torch.tensor([[100.0, -100], [0.01, 0.01]])
    optimiser = RelativeAdam([weight], lr=0.1)
    weight.sum().backward()
    optimiser.step()
    torch.testing.assert_close(
        weight.detach(), torch.tensor([[90, -110], [0.009, 0.009]]), rtol=1e-4, atol=0
    )


@torch.no_grad()
def test_a_trained_head_is_one_layer_again():
    layer, features = nn.Linear(5, 3), torch.randn(8, 5)
    standardise = _Standardise(torch.randn(5), 0.5 + torch.rand(5))
    torch.testing.assert_close(
        standardise.folded_into(layer)(features), layer(standardise(features))
    )


@pytest.mark.slow
@pytest.mark.parametrize("verdict", [True, False])
def test_the_verdict_decides_which_is_kept(run_job, costs, only_small, monkeypatch, verdict):
    costs.by_word["small"] = 0.05
    monkeypatch.setattr(search, "is_better", lambda *_: verdict)
    result = run_job()
    assert result.certificate
    assert [name.endswith("fine-tuned") for name in result.exits] == [verdict]
    assert sum(item.description.endswith("fine-tuned") for item in result.tried) == 1


@pytest.mark.slow
def test_a_slow_machine_makes_the_same_bundle(run_job, costs, only_small, monkeypatch, tmp_path):
    costs.by_word["small"] = 0.05
    monkeypatch.setattr(search, "is_better", lambda *_: True)
    quick = Bundle.open(run_job().bundle).manifest
    # An hour passes between any two looks at the clock.
    monkeypatch.setattr(distillation, "monotonic", itertools.count(step=3600).__next__)
    slow = Bundle.open(run_job(out=tmp_path / "slow").bundle).manifest
    assert (slow.checkpoint, slow.thresholds) == (quick.checkpoint, quick.thresholds)
