"""`--keep-if`: an exit only rules images out, and a kept image has the model's own outputs."""

import csv
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError

from bound_checks.calibration import run_trials
from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.budget.budget_file import subject_of
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.calibration.certify import certify
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.task import gaps_from
from dfbnet.engines.runtime.tasks import task_of
from helpers import PREPROCESSING, assert_filtered, certify_by_hand, forcing, run, save_images

COSTS, GOAL = Costs(np.array([0.05, 1.05, 1.05]), 1), Goal("disagreement", 0.02, 0.95, 0.95)
OUTPUTS = [{"name": "aesthetic"}, {"name": "risks", "size": 2}]
RULES = [
    {"output": "aesthetic", "comparison": ">", "value": 6.5},
    {"output": "risks", "index": 1, "comparison": "<", "value": 0.75},
]


def filter_with(labels=("dropped", "kept"), curves=2, **changes):
    task = {"kind": "raw", "outputs": OUTPUTS, "rules": RULES, "flags": [{"class_id": 1}]}
    gate = {"kind": "same-decision", "curves": [[{"slope": 4, "offset": 0}] * curves]}
    fields = {"name": "made up", "preprocessing": PREPROCESSING, "thresholds": [0, 0]}
    return task_of(ModelMetadata(**fields, labels=labels, task=task | changes, gate=gate))


def estimates_and_outputs(images):
    random = np.random.default_rng(0)
    full = random.normal([5, 0, 0], [1, 9, 0.6], (images, 3))
    return np.array([full + random.normal(0, 0.4, full.shape), full], np.float32)


def test_an_image_is_kept_if_every_rule_holds_strictly():
    rows = np.float32([[7, 9, 0.5], [6.5, 9, 0.5], [7, 0, 0.75], [7, 0, 0.8], [np.nan, 0, 0]])
    assert filter_with().decide(rows).tolist() == [1, 0, 0, 0, 0]
    assert filter_with().fields(rows[0]) == {
        "kept": True,
        "outputs": {"aesthetic": 7, "risks": [9, 0.5]},
    }


def test_scores_that_are_not_finite_pass_no_gate():
    rows = np.float32(
        [[1, np.inf, 0], [1, 0, np.nan], [-np.inf, 0, 0], [-1e30, 0, 0], [1e30, 0, 0]]
    )
    for is_last in (False, True):
        gates = filter_with().gate_at(rows, 0, is_last)
        assert np.isnan(gates[:3]).all()
        assert ((gates[3:] > 0) & (gates[3:] <= 1)).all()


def test_a_large_output_hides_no_error_in_a_small_one():
    reference = np.float32([[0.2, 500, 3], [0.4, -100, 0]])
    gaps = gaps_from(reference + np.float32(0.5), reference, filter_with().spec)
    np.testing.assert_allclose(gaps, [[0.5, 0.001, 0.001]] * 2, rtol=1e-4)


def test_recall_holds_over_many_draws():
    answers = ExitAnswers.from_scores(estimates_and_outputs(40_000), filter_with())
    assert not answers.decisions[0].any()
    trials = run_trials(answers, None, COSTS, GOAL, draws=40, size=3000)
    assert max(trials.broken, trials.recall_broken) <= 4
    assert np.median(trials.speedups) > 3


def test_too_few_kept_images_are_named():
    answers = ExitAnswers.from_scores(estimates_and_outputs(500), filter_with())
    with pytest.raises(DfbnetError, match=r"the rules keep \d+ of the 400 .* more kept images"):
        certify(answers, None, COSTS, GOAL)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"outputs": OUTPUTS[:1]}, "not among the outputs"),
        ({"outputs": OUTPUTS * 2}, "its own name"),
        ({"flags": []}, "only flag"),
        ({"labels": ["kept", "dropped"]}, "has the labels"),
        ({"curves": 1}, "2 curves"),
        ({"rules": [], "flags": []}, "no early exit"),
    ],
)
def test_a_filter_that_does_not_fit_is_refused(changes, problem):
    with pytest.raises(ValidationError, match=problem):
        filter_with(**changes)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("outcome", range(4))
def test_no_threshold_lets_an_exit_keep_an_image_or_fusion_blur_its_outputs(
    filtering, pixels, outcome, backend
):
    with Classifier.load(filtering.bundle, backend=backend) as classifier:
        for batch in (pixels, pixels[:1]):
            answers = classifier.classify(batch, forcing(outcome))
            assert {item.exit for item in answers} == {min(outcome + 1, 3)}
            assert_filtered([item.to_dict() for item in answers], filtering)
    assert (answers[0].kept, answers[0].outputs) == tuple(
        answers[0].to_dict()[key] for key in ("kept", "outputs")
    )


def test_a_budget_keeps_the_name_under_which_it_was_stored():
    subject = subject_of(SimpleNamespace(model_id="m"), GOAL)
    assert subject == "m at most 2% disagreement and 95% recall of each flag at 95% confidence"


def test_the_error_budget_closes_exits_that_lose_kept_images(filtering, pixels, even_draws):
    certify_by_hand(filtering.bundle, (0.002, 0.002, 0.0), bound=0.9, min_recall=0.9)
    with Classifier.load(filtering.bundle) as classifier:
        rounds = [[item.to_dict() for item in classifier.classify(pixels)] for _ in range(30)]
        (budget,) = classifier.error_budget["flags"]
    for answers in rounds:
        assert_filtered(answers, filtering)
    lost = [(filtering.kept & [not item["kept"] for item in answers]).sum() for answers in rounds]
    assert 10 < sum(lost) <= 0.1 * 30 * filtering.kept.sum() + budget["slack"]
    assert (budget["label"], budget["kept"]) == ("kept", 30 * filtering.kept.sum() - sum(lost))


@pytest.mark.slow
def test_the_commands_take_a_filter(filtering, pixels, tmp_path):
    (folder := tmp_path / "any" / "name").mkdir(parents=True)
    first = save_images(pixels, folder) / f"{filtering.kept.argmax()}.png"
    classify = ("dfbnet", "classify", first, "--bundle", filtering.bundle, "--main-only")
    assert "\tkept\t1.000\texit 3\taesthetic: " in run(*classify).stdout
    (row,) = csv.DictReader(io.StringIO(run(*classify, "--csv").stdout))
    assert (row["kept"], len(json.loads(row["outputs"])["embedding"])) == ("True", 4)

    data, report = (filtering.bundle, "--data", folder.parent), tmp_path / "report.html"
    sets = ("--thresholds", "0,0,0", "--thresholds", "1,1,1", "--report", report)
    rows = json.loads(run("dfbnet", "evaluate", *data, *sets, "--json").stdout)["rows"]
    assert [row["recall"] for row in rows] == [{"kept": 0}, {"kept": 1}]
    assert [row["disagreement"] for row in rows] == [filtering.kept.mean(), 0]
    assert "whether the image is kept" in report.read_text()
    refusal = run("dfbnet", "calibrate", *data, "--max-accuracy-loss", 0.1, status=1)
    assert "or of a filter" in refusal.stderr
