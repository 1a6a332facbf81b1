"""`optimize` and the learner, for a confidence cut and for a filter."""

import shutil

import numpy as np
import pytest
import torch
from colours import PREPROCESSING, PREPROCESSING_OPTIONS, normalised, outputs_of, save_program
from torch import nn

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.task_spec import FILTER_LABELS, RawOutput
from dfbnet.engines.learning.messages import LearnerConfig
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.export import optimize
from dfbnet.export.exporter import export_bundle
from dfbnet.export.learner.request import RoundRequest, SearchOptions
from dfbnet.export.learner.round import learn_once
from dfbnet.export.optimizer import pipeline
from dfbnet.export.optimizer.candidates.heads import with_best_head
from dfbnet.export.optimizer.candidates.kind import Body, PricedBody
from dfbnet.export.optimizer.candidates.new_branches import NewBranches
from dfbnet.export.optimizer.candidates.trunk_features import TrunkFeatures
from dfbnet.export.optimizer.filter_choice import filter_task
from dfbnet.export.optimizer.summary import summarise_optimize
from dfbnet.export.optimizer.targets import Targets
from dfbnet.export.optimizer.task_choice import TaskOptions
from dfbnet.models.loaders.raw_outputs import RawChoice
from helpers import metadata_of, save_images

RULES = {"keep_if": ["red>150", "blue<0.01"], "also_return": "embedding", "min_recall": 0.8}


class Scorer(nn.Module):
    """Raw scores of very different sizes."""

    def __init__(self, network):
        super().__init__()
        self.trunk, self.head = network[:-1], network[-1]

    def forward(self, images):
        scores = self.head(embedding := self.trunk(images))
        return {"red": 50 * scores[:, 0], "blue": scores[:, 2:] / 300, "embedding": embedding}


def best_head(task, features, outputs):
    body = PricedBody(Body("", nn.Identity()), outputs_of(features), 0.1)
    return with_best_head(body, Targets.of(task, outputs_of(outputs), range(len(outputs))))


def assert_is_a_good_filter(bundle, network, photos):
    with Classifier.load(bundle) as classifier:
        answers = classifier.classify(photos)
    own = {
        name: item.detach().numpy() for name, item in Scorer(network)(normalised(photos)).items()
    }
    wanted, kept = (
        (own["red"] > 150) & (own["blue"][:, 0] < 0.01),
        np.array([a.kept for a in answers]),
    )
    assert not (kept & ~wanted).any()
    assert kept[wanted].mean() > 0.8
    assert np.mean([answer.outputs is None for answer in answers]) > 0.4
    for name, values in own.items():
        served = np.array([answer.outputs[name] for answer in answers if answer.kept])
        np.testing.assert_allclose(served.ravel(), values[kept].ravel(), rtol=1e-3, atol=1e-4)


def test_a_filters_exit_is_the_same_in_any_units():
    torch.manual_seed(0)
    features = torch.randn(1000, 12)
    outputs = features[:, :3] + 0.3 * torch.randn(1000, 3)

    def gates(unit, zero):
        choice = RawChoice((RawOutput(name="p", size=3),))
        rules = [f"p[0]>{zero + unit}", f"p[0]<{zero + 2 * unit}", f"p[2]<{zero + unit}"]
        fields = {"labels": FILTER_LABELS, "task": filter_task(choice, rules, (), None, ())}
        task = task_of(metadata_of(2, kind="top-sigmoid").model_copy(update=fields))
        return best_head(task, features, zero + unit * outputs).predictions.confidences

    kept = ((outputs[:, 0] > 1) & (outputs[:, 0] < 2) & (outputs[:, 2] < 1)).numpy()
    usual = gates(1, 0)
    assert (usual > np.quantile(usual[kept], 0.97)).mean() > 0.6
    for unit, zero in [(1e-4, 0), (300, 5000)]:
        np.testing.assert_allclose(gates(unit, zero), usual, atol=0.02)


def test_an_exit_that_is_merely_unsure_is_not_trusted_to_be_under_the_cut():
    torch.manual_seed(0)
    features, hidden = torch.randn(2, 3000, 8)
    # Half of the images show their class to the exit. The full model is sure of nearly all.
    is_plain = (torch.arange(3000) % 2)[:, None]
    classes = nn.functional.one_hot(hidden.argmax(dim=1)).float()
    logits, features = 7 * classes + hidden, is_plain * classes + 0.02 * features
    task = task_of(metadata_of(8, accept_above=[0.8]))
    answers = best_head(task, features, logits).predictions
    assert answers.confidences[::2].mean() < 0.2
    assert answers.confidences[1::2].mean() > 0.9


def test_cuts_are_sorted_and_come_with_a_bundle_and_need_a_top_class():
    task = TaskOptions(accept_above=[0.9, 0.5, 0.9]).task([*"ab"], (), ("softmax",))
    assert task.accept_above == (0.5, 0.9)
    assert TaskOptions().task([*"ab"], (), ("softmax",), stored=task) == task
    with pytest.raises(DfbnetError, match="--top-label if you act on its top class"):
        TaskOptions(accept_above=[0.8]).task([*"ab"], (), ("sigmoid",))
    with pytest.raises(DfbnetError, match="--accept-above must lie between 0 and 1"):
        optimize("unused", None, "unused", accept_above=80)


@pytest.mark.slow
def test_a_cut_is_certified_or_else_the_summary_names_it(
    run_job, network, photos, costs, only_small
):
    costs.by_word["small"] = 0.05
    assert "cross 0.8" in (summary := summarise_optimize(run_job(train_minutes=0)))
    assert "--accept-above" in summary
    own = network(normalised(photos)).softmax(dim=1).detach().numpy()
    result = run_job(accept_above=(cut := round(float(np.quantile(own.max(axis=1), 0.3)), 4)))
    assert "10% of decisions change" in (summary := summarise_optimize(result))
    assert "--accept-above" not in summary
    with Classifier.load(result.bundle, fixed_thresholds=True) as classifier:
        answers = classifier.classify(photos)
    wanted = np.where(own.max(axis=1) > cut, own.argmax(axis=1), -1)
    assert np.mean([a.class_id if a.accepted else -1 for a in answers] == wanted) >= 0.9
    assert np.mean([answer.exit == 1 for answer in answers]) > 0.3


@pytest.mark.slow
def test_a_filter_is_certified(run_job, network, photos, costs, small_and_copies, tmp_path):
    costs.by_word = {"small": 0.05, "the model at": 0.5}
    report = tmp_path / "report.html"
    result = run_job(model=Scorer(network), one_label=False, report=report, **RULES)
    summary = summarise_optimize(result)
    assert "Keeps if        blue<0.01 and red>150.0" in summary
    assert "at least 80% of the images that your model keeps are kept" in summary
    assert "Lose most" not in summary + report.read_text()
    assert any("fine-tuned" in item.description for item in result.tried)
    assert_is_a_good_filter(result.bundle, network, photos)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8-branches"])
def test_a_filter_step_by_step_in_each_precision(
    precision, network, photos, folder, small, costs, only_small, command, tmp_path
):
    costs.by_word["small"] = 0.05
    model, checkpoint = save_program(Scorer(network), tmp_path / "m.pt2"), tmp_path / "c"
    rules = ("--keep-if", "red>150", "--keep-if", "blue<0.01", "--min-recall", 0.8)
    search = ("--branch-from", small, "--train-minutes", 0, *PREPROCESSING_OPTIONS)
    command("attach", model, "--data", folder, "--out", checkpoint, *rules, *search)
    data = folder if "int8" in precision else None
    bundle = export_bundle(checkpoint, tmp_path / "b", precision, data=data, device="cpu").bundle
    bounds = ("--max-disagreement", 0.1, "--min-recall", 0.8)
    (others := tmp_path / "others").mkdir()
    save_images(photos[:, ::-1].copy(), others)
    printed = command("calibrate", bundle.folder, "--data", others, *bounds).out
    assert "Certified: at most 10% disagreement and 80% recall" in printed
    with Classifier.load(bundle.folder) as classifier:
        assert {item.kept for item in classifier.classify(photos)} == {True, False}


@pytest.mark.slow
def test_a_new_branch_learns_raw_outputs(network, folder, costs, monkeypatch, tmp_path):
    monkeypatch.setattr(pipeline, "KINDS", (TrunkFeatures, NewBranches))
    monkeypatch.setattr(pipeline, "load_small_networks", lambda *_: [])
    costs.by_word = {"a new branch": 0.3}
    options = PREPROCESSING | RULES | {"max_disagreement": 0.1, "precision": "fp32"}
    result = optimize(Scorer(network), folder, tmp_path / "b", **options)
    assert max(item.agreement for item in result.tried if "new branch" in item.description) > 0.8


@pytest.mark.slow
def test_the_learner_finds_exits_for_a_filter(
    network, photos, folder, small, costs, only_small, tmp_path
):
    costs.by_word["small"] = 0.05
    made = optimize(Scorer(network), None, tmp_path / "b", device="cpu", **PREPROCESSING, **RULES)
    request = RoundRequest(
        bundle=made.bundle,
        sample=shutil.copytree(folder, tmp_path / "sample"),
        config=LearnerConfig(max_disagreement=0.1, min_recall=0.8),
        search=SearchOptions(device="cpu", branch_from=[small], train_minutes=0),
        allows_int8=False,
    )
    assert "is certified" in learn_once(request).outcome
    assert Bundle.open(made.bundle).manifest.task == made.task
    assert_is_a_good_filter(made.bundle, network, photos)
