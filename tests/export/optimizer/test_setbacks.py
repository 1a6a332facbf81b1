"""A proof that fails, a run that finds nothing, and images whose scores are not finite."""

import copy
import shutil

import pytest
import torch
from colours import OPTIONS, PREPROCESSING, STATED, GivenCosts, convolutional, save_program
from torch import nn

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle, roll_back
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.export.optimizer import pipeline
from dfbnet.export.optimizer.candidates.small_networks import SmallNetworks
from dfbnet.export.optimizer.sample import read_sample
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.summary import summarise_optimize
from helpers import save_images

# The search takes the first half of the sample.
IN_THE_SEARCH, IN_THE_PROOF = (3, 100), (160, 200, 299)


@pytest.fixture(scope="module")
def order(folder):
    """The images' numbers, in the order of the sample."""
    sample = read_sample(folder, Preprocessing(**PREPROCESSING), "quick")
    return [int(path.stem) for path in sample.images.paths]


@pytest.fixture
def marked(photos, order, tmp_path):
    """The images, with the corner pixel white at these places in the sample."""

    def save(places):
        changed = photos.copy()
        changed[[order[place] for place in places], 0, 0] = 255
        (folder := tmp_path / "marked").mkdir()
        return save_images(changed, folder)

    return save


class Upset(nn.Module):
    """A network that a white corner gives another answer, or NaN."""

    def __init__(self, network, by_nan):
        super().__init__()
        self.network, self.by_nan = network, by_nan

    def forward(self, images):
        # Only white is above 1.99, in the colours' preprocessing and in ImageNet's.
        is_white = images[:, :, :1, :1].amin(dim=1, keepdim=True) > 1.99
        upset = images * torch.nan if self.by_nan else images.roll(1, dims=1)
        return self.network(torch.where(is_white, upset, images))


@pytest.fixture(scope="module")
def certified(network, folder, small, shared_exports, tmp_path_factory):
    job = {"branch_from": [small], "max_disagreement": 0.1, "precision": "fp32", **STATED}
    out = tmp_path_factory.mktemp("certified")
    settings = OptimizerSettings(network, folder, out, train_minutes=0, **job)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "KINDS", (SmallNetworks,))
        return pipeline.optimize(settings, GivenCosts({"small": 0.05}))


@pytest.fixture
def earlier(certified, tmp_path):
    return Bundle.open(shutil.copytree(certified.bundle, tmp_path / "b"))


@pytest.fixture
def few(folder, order, tmp_path):
    """Too few images to prove anything, and none that the earlier bundle learnt from."""
    (few := tmp_path / "few").mkdir()
    for number in order[-30:]:
        shutil.copy(folder / f"{number}.png", few)
    return few


@pytest.mark.parametrize(
    ("asked", "provisional"),
    [({"max_disagreement": 0.001}, False), ({"confidence": 0.99}, False), ({}, True)],
)
def test_a_bundle_that_does_not_prove_the_goal_is_not_kept(
    asked, provisional, earlier, few, run_job
):
    certificate = earlier.manifest.certificate.model_copy(update={"provisional": provisional})
    earlier.set_defaults(certificate.thresholds, certificate)
    result = run_job(data=few, **asked)
    manifest = Bundle.open(result.bundle).manifest
    assert (result.kept_earlier_bundle, manifest.certificate, manifest.exits) == (False, None, 1)
    assert roll_back(result.bundle).certificate == certificate


def test_a_run_that_finds_nothing_keeps_the_certified_bundle(earlier, few, run_job, tmp_path):
    result = run_job(data=few, report=tmp_path / "r")
    assert Bundle.open(result.bundle) == earlier
    assert (result.kept_earlier_bundle, result.certificate) == (True, earlier.manifest.certificate)
    assert (result.thresholds, result.exit_ratios) == (earlier.manifest.thresholds, (1, 0, 0))
    for text in (summarise_optimize(result), (tmp_path / "r").read_text()):
        assert "takes at least 58 different images" in text
        assert "the certified bundle that was already at --out" in text
        assert "at most 10% of answers change" in text
    assert "on 30 images of the sample" in text


@pytest.mark.slow
@pytest.mark.parametrize("other", ["weights", "labels"])
def test_the_certified_bundle_of_another_model_is_replaced(other, earlier, network, few, run_job):
    retrained = copy.deepcopy(network)
    retrained[0].bias.data[0] += 1e-3
    change = {"model": retrained} if other == "weights" else {"labels": ["r", "g", "b"]}
    result = run_job(data=few, **change)
    assert (result.kept_earlier_bundle, result.certificate) == (False, None)
    assert Bundle.open(result.bundle).manifest.thresholds == (0,)


@pytest.mark.slow
def test_a_proof_that_fails_leaves_the_model_alone_and_the_report_says_so(
    network, marked, run_job, costs, only_small, tmp_path
):
    """The branch is right in the search, and sure but wrong on the proof's images."""
    costs.by_word["small"] = 0.05
    model, data = Upset(network, by_nan=False), marked(range(150, 300))
    result = run_job(
        model=model, data=data, max_disagreement=0.02, train_minutes=0, report=tmp_path / "r"
    )
    assert result.tried[0].agreement == 1
    assert result.obstacle.startswith("no early exit could be proved to keep at most 2% dis")
    manifest = Bundle.open(result.bundle).manifest
    assert (result.certificate, manifest.certificate, manifest.exits) == (None, None, 1)
    assert (result.speedup, result.exits, result.exit_ratios) == (1, (), (1, 0))
    report = (tmp_path / "r").read_text()
    assert "The bundle serves your model as it is" in report
    assert "No saving, and no answer changes" in report
    assert ("exit 1" in report, "exit 2" in report) == (True, False)


@pytest.mark.slow
def test_a_cascade_that_is_no_faster_is_not_what_the_report_describes(
    earlier, run_job, costs, only_small, tmp_path
):
    costs.by_word["small"], costs.first_exit = 0.05, 0.99
    result = run_job(max_disagreement=0.2, report=tmp_path / "r")
    assert result.obstacle == "the thresholds that could be proved give only 1.01x"
    assert Bundle.open(result.bundle) == earlier
    report = (tmp_path / "r").read_text()
    assert "at most 10% of answers change" in report
    # Those that the kept branch did not learn from.
    assert "on 150 images of the sample" in report
    assert f"<b>{result.speedup:.2f}\N{MULTIPLICATION SIGN}</b>" in report


@pytest.mark.slow
@pytest.mark.parametrize("fails", ["model", "branch"])
def test_images_whose_scores_are_not_finite_are_skipped_and_counted(
    fails, network, marked, order, run_job, costs, only_small, tmp_path, caplog
):
    upset = {"model": Upset(network, by_nan=True)}
    if fails == "branch":
        branch = Upset(convolutional(depth=1, classes=7, seed=1), by_nan=True)
        upset = {"branch_from": save_program(branch, tmp_path / "small.pt2")}
    costs.by_word["small"] = 0.05
    result = run_job(data=marked((*IN_THE_SEARCH, *IN_THE_PROOF)), **upset)
    certificate = result.certificate
    # In the proof, an image that a branch cannot score passes on, as it does in service.
    skipped = (*IN_THE_SEARCH, *(IN_THE_PROOF if fails == "model" else ()))
    assert (result.skipped_images, certificate.sample_size) == (len(skipped), 300 - len(skipped))
    assert certificate.tested == (147 if fails == "model" else 150)
    assert (result.tried[0].agreement, certificate.observed) == (1, 0)
    assert f"Skipped         {len(skipped)} of the images" in summarise_optimize(result)
    for place in skipped:
        assert f"/{order[place]}.png: " in caplog.text
    # The branch that fails has no finite gradient either.
    assert ("fine-tuned: training diverged" in caplog.text) == (fails == "branch")


@pytest.mark.slow
def test_a_branch_that_fails_on_many_images_of_the_proof_passes_them_on(
    marked, run_job, costs, only_small, tmp_path
):
    branch = Upset(convolutional(depth=1, classes=7, seed=1), by_nan=True)
    costs.by_word["small"] = 0.05
    saved = save_program(branch, tmp_path / "small.pt2")
    result = run_job(data=marked(range(270, 300)), branch_from=saved, train_minutes=0)
    assert (result.certificate.tested, result.certificate.observed) == (150, 0)
    assert result.exit_ratios == (0.8, 0.2, 0)


@pytest.mark.slow
def test_such_an_image_sets_no_range_of_int8(network, marked, run_job, costs, only_small):
    costs.by_word |= {"in int8": 0.05, "small": 0.2}
    result = run_job(model=Upset(network, by_nan=True), data=marked(IN_THE_SEARCH))
    assert (result.precision, result.skipped_images, result.spared) == ("int8-branches", 2, 1)


@pytest.mark.slow
def test_attach_skips_them_too(network, small, marked, command, costs, only_small, tmp_path):
    costs.by_word["small"] = 0.05
    model = save_program(Upset(network, by_nan=True), tmp_path / "model.pt2")
    options = ("--data", marked(IN_THE_SEARCH), "--branch-from", small, "--out", tmp_path / "c")
    summary = command("attach", model, *options, *OPTIONS).out
    assert "Kept, on 148 held-out images" in summary
    assert "Skipped 2 of the images, whose scores are not finite" in summary


@pytest.mark.slow
def test_a_model_that_fails_on_most_images_is_at_fault(network, marked, run_job, costs, only_small):
    costs.by_word["small"] = 0.05
    with pytest.raises(DfbnetError, match="not finite for 100 of 150 images; check its weights"):
        run_job(model=Upset(network, by_nan=True), data=marked(range(100)))
