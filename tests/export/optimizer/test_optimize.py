"""`optimize` from Python: the candidates that win, at given costs, a table's and a back end's."""

import shutil
from unittest.mock import Mock

import pytest
import torch
from colours import STATED, assert_full_model_is, convolutional, save_program
from torch import nn

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.evaluation.timing import QUICK
from dfbnet.engines.model import Model
from dfbnet.export import optimize
from dfbnet.export.optimizer import costs as cost_sources
from dfbnet.export.optimizer import pipeline, proof
from dfbnet.export.optimizer.candidates import ladder
from dfbnet.export.optimizer.candidates.kind import TOO_EXPENSIVE
from dfbnet.export.optimizer.result import BodyProfile
from dfbnet.export.optimizer.runner import Runner
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.summary import summarise_optimize
from helpers import build_plans
from stored_images import tar_of
from support.table_costs import TableCosts


@pytest.mark.slow
def test_a_killed_run_scores_no_image_again_but_times_again(
    run_job, costs, only_small, monkeypatch
):
    def killed(*_, **__):
        raise KeyboardInterrupt

    costs.by_word["small"] = 0.05
    with monkeypatch.context() as patch:
        patch.setattr(proof, "prove", killed)
        with pytest.raises(KeyboardInterrupt):
            run_job()
    # Only the two images may run which show that the back end works.
    monkeypatch.setattr(Runner, "run", lambda *given: len(given[-1]) == 2 or killed())
    monkeypatch.setattr(Model, "run_files", killed)
    costs.by_word["small"] = 0.07
    result = run_job()
    assert result.certificate
    assert result.tried[0].cost == pytest.approx(0.07, abs=0.005)


@pytest.mark.slow
def test_without_the_hub_the_model_gives_its_own_branches(
    run_job, network, photos, costs, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(ladder.timm, "create_model", Mock(side_effect=OSError("no network")))
    costs.by_word |= {"the model in int8": 0.05, "own features": 0.5, "a new branch": 0.6}
    before = {name: value.clone() for name, value in network.state_dict().items()}
    result = run_job(branch_from=(), epochs=6)
    assert "branches are made of the model itself" in caplog.text
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)

    assert result.exits[0].startswith("the model in int8")
    assert result.precision == "int8-branches"
    assert_full_model_is(network, result.bundle, photos)
    for kind in ("own features", "a new branch"):
        assert max(item.agreement for item in result.tried if kind in item.description) > 0.9
    build_plans(Bundle.open(result.bundle), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("small_cost", "alone"), [(0.05, False), (0.7, True)])
def test_the_model_in_int8_is_a_baseline_and_a_plan(
    run_job, costs, small_and_copies, small_cost, alone
):
    costs.by_word |= {"small": small_cost, "the model in int8": 0.5}
    result = run_job()
    assert (result.int8_alone, result.spared) == (alone, not alone)
    assert (result.speedup, result.speedup_over_int8) == pytest.approx((5, 2.5))
    sentence = "no cascade beats it" if alone else "2.50x against your model in int8 alone"
    assert sentence in summarise_optimize(result)
    if alone:
        assert (result.thresholds, result.exit_ratios[0]) == ((0, 0), 1)


@pytest.mark.slow
def test_a_table_of_costs_takes_the_back_ends_place(
    network, folder, small, small_and_copies, tmp_path, monkeypatch
):
    monkeypatch.delattr(pipeline, "BackendCosts")
    table = TableCosts({"colours": 100, "small": 400}, "colours", int8_gain=2, size=64)
    job = {"branch_from": [small], "max_disagreement": 0.1, **STATED}
    result = pipeline.optimize(OptimizerSettings(network, folder, tmp_path / "b", **job), table)
    # Four times the rate, at a quarter of the table's pixels.
    assert (result.speedup, result.speedup_over_int8) == pytest.approx((16, 8))
    assert (result.is_forecast, result.setting) == (True, "a forecast from a table of costs")
    (profile,) = result.exit_profiles
    assert (profile.small_network, profile.size, profile.int8) == ("small", 32, False)
    assert profile.work == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.slow
def test_a_small_network_with_a_batch_norm_of_its_own_is_fine_tuned(
    run_job, costs, only_small, tmp_path
):
    network = convolutional(depth=1, classes=7, seed=1)
    # After the activation, it cannot be folded into the convolution.
    network.insert(2, nn.BatchNorm2d(12).eval())
    costs.by_word["small"] = 0.05
    result = run_job(branch_from=save_program(network, tmp_path / "small.pt2"))
    (tuned,) = (item for item in result.tried if item.description.endswith("fine-tuned"))
    assert tuned.agreement > 0.9


def test_a_network_that_the_table_lacks_is_named():
    with pytest.raises(DfbnetError, match="has no resnet18; it has resnet50"):
        TableCosts({"resnet50": 1}, "resnet50").of_body(
            BodyProfile(small_network="resnet18.a1_in1k", size=224, work=0.4)
        )


@pytest.mark.slow
def test_the_back_end_times_a_small_network_as_cheaper_than_a_heavy_model(
    run_job, network, only_small, monkeypatch
):
    monkeypatch.setattr(cost_sources, "_EFFORT", QUICK)
    # A thousand times the small network's work, and the same answers.
    wide = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1))
    heavy = WithIdleWork(network, wide)
    result = run_job(model=heavy, precision="fp32", train_minutes=0)
    assert 0 < result.tried[0].cost < TOO_EXPENSIVE / 2
    assert (result.exit_ratios[0], result.speedup > 2) == (1, True)


class WithIdleWork(nn.Module):
    def __init__(self, network, work):
        super().__init__()
        self.network, self.work = network, work

    def forward(self, images):
        return self.network(images + 1e-6 * self.work(images).mean(dim=1, keepdim=True))


def test_what_cannot_be_optimised_is_refused_with_the_reason(network, folder, tmp_path):
    with pytest.raises(DfbnetError, match="not a classifier"):
        optimize(nn.Conv2d(3, 3, 1), folder, tmp_path / "b", **STATED)
    with pytest.raises(DfbnetError, match="must lie between 0 and 1"):
        optimize(network, folder, tmp_path / "b", max_disagreement=2)
    for number in range(30):
        shutil.copy(folder / "0.png", tmp_path / f"{number}.png")
    with pytest.raises(DfbnetError, match="holds 1 different readable images"):
        optimize(network, tmp_path, tmp_path / "b", **STATED)


@pytest.mark.slow
def test_the_sample_may_be_a_part_of_a_shard(run_job, folder, costs, only_small, tmp_path):
    files = {path.name: path.read_bytes() for path in folder.glob("*.png")}
    (shard := tmp_path / "photos.tar.gz").write_bytes(tar_of(files, "w:gz"))
    costs.by_word["small"] = 0.05
    most, report = len(files) - 50, tmp_path / "report.html"
    result = run_job(data=str(shard), max_images=most, train_minutes=0, report=report)
    assert result.certificate.sample_size == most
    assert "dfbnet-sample" not in report.read_text()
