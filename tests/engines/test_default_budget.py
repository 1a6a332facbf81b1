"""Which bundles run under an error budget, and how it starts, in Python and in the shell."""

import json
import shutil

import numpy as np
import pytest

from dfbnet.engines import Classifier
from dfbnet.engines.budget.auditor import Auditor
from dfbnet.engines.budget.policy import default_goal
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.row import ImageRow
from helpers import ROOT, certify_by_hand, edit_manifest, encode, run

OPEN, CLOSED = (0.02, 0.02, 0.0), (1, 1, 0)
RELEASED = ROOT / "tests" / "released"


@pytest.fixture
def certified(own_bundle):
    certify_by_hand(own_bundle, OPEN, bound=0.02)
    return own_bundle


@pytest.mark.usefixtures("even_draws")
@pytest.mark.parametrize("method", ["classify", "stream"])
def test_the_bound_holds_by_default_and_audited_images_get_the_full_models_answer(
    certified, hard, method, caplog
):
    with Classifier.load(certified) as classifier:
        assert classifier.thresholds == OPEN
        answers = [*getattr(classifier, method)([hard.pixels] * 1500)]
        budget = classifier.error_budget
    changed = sum(answer.class_id != hard.class_id for answer in answers)
    assert 0 < changed == sum(answer.exit == 1 for answer in answers) < 0.02 * 1500 + 200
    assert any(answer.exit == 3 and answer.thresholds == OPEN for answer in answers)
    assert (budget["answers"], budget["alarm"], budget["slack"] <= 400) == (1500, True, True)
    assert budget["interval"][0] <= changed / 1500 <= budget["interval"][1]
    assert caplog.text.count("have emptied its error budget") == 1


def test_fixed_thresholds_and_a_calls_own_are_outside_the_bound(certified, hard):
    with Classifier.load(certified, fixed_thresholds=True) as fixed:
        assert {answer.exit for answer in fixed.classify([hard.pixels] * 300)} == {1}
        assert fixed.error_budget is None
    with Classifier.load(certified) as classifier:
        own = classifier.classify([hard.pixels] * 300, "0,null,null")
        assert {(item.exit, item.to_dict()["outside_bound"]) for item in own} == {(1, True)}
        (usual,) = classifier.classify([hard.pixels], [None] * 3)
        assert ("outside_bound" in usual.to_dict(), classifier.error_budget["answers"]) == (
            False,
            1,
        )


@pytest.mark.slow
def test_short_runs_of_the_command_share_one_budget(certified, hard, tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.png").write_bytes(encode(hard.pixels))
    files = [*tmp_path.glob("*.png")]

    def changed(*options):
        printed = run("dfbnet", "classify", *files, "--bundle", certified, "--json", *options)
        results = json.loads(printed.stdout)["results"]
        return sum(item["class_id"] != hard.class_id for item in results)

    assert sum(changed() for _ in range(3)) < 250
    assert changed("--fixed-thresholds") == 200


@pytest.mark.parametrize("certified_for", [None, "accuracy_loss"])
def test_the_papers_network_stays_as_it_is(own_bundle, certified_for):
    if certified_for:
        certify_by_hand(own_bundle, (0.5, 0.5, 0.75), risk=certified_for)
    with Classifier.load(own_bundle) as classifier:
        assert classifier.error_budget is None
        assert classifier.thresholds == Bundle.open(own_bundle).manifest.thresholds


def test_added_exits_with_no_certificate_start_closed_and_then_open(tmp_path):
    bundle = shutil.copytree(RELEASED / "5f0f3d1" / "fp32", tmp_path / "bundle")
    edit_manifest(bundle, certificate=None, task={}, gate={})
    with Classifier.load(bundle) as classifier:
        assert (classifier.thresholds, classifier.error_budget["bound"]) == ((1, 0), 0.02)
        classifier.classify([np.zeros((8, 8, 3), np.uint8)] * 50)
        assert 0.9 < classifier.thresholds[0] < 1


def test_a_certificate_that_is_dropped_closes_the_exits_and_keeps_its_bound(certified, caplog):
    Classifier.load(certified).close()
    edit_manifest(certified, thresholds=[0.01, 0.01, 0])
    with Classifier.load(certified) as classifier:
        assert (classifier.thresholds, classifier.error_budget["bound"]) == (CLOSED, 0.02)
    assert "its exits start closed" in caplog.text


def test_a_certificate_for_another_devices_int8_graphs_starts_closed(tmp_path):
    bundle = shutil.copytree(RELEASED / "a5c0561" / "int8", tmp_path / "bundle")
    certify_by_hand(bundle, OPEN)
    manifest = json.loads((bundle / "manifest.json").read_text())
    graphs = [graph["file"]["sha256"] for graph in manifest["segments"]]
    for_a_gpu = manifest["certificate"] | {"segments": graphs, "precision": "int8"}
    edit_manifest(bundle, certificate=for_a_gpu)
    assert Bundle.open(bundle).manifest.certificate
    with Classifier.load(bundle, device="cpu") as classifier:
        assert classifier.thresholds == CLOSED


def test_the_full_model_alone_needs_no_budget(certified):
    assert default_goal(Bundle.open(certified))
    with Classifier.load(certified, main_only=True) as classifier:
        assert classifier.error_budget is None


def test_no_queue_outruns_an_audit_that_is_on_its_way(certified, scores):
    auditor = Auditor.by_default(Model.load(certified), "test")
    audits = [auditor.choose(scores[0, 0], 0, 1.0, is_exact=False) for _ in range(1000)]
    auditor.close()
    first = next(place for place, audit in enumerate(audits) if audit)
    assert audits[first:].count(None) == auditor.in_flight


@pytest.mark.parametrize("fate", ["given up", "failed"])
def test_an_audit_is_charged_though_its_answer_is_never_sent(certified, hard, fate, monkeypatch):
    model = Model.load(certified)
    auditor, chain = Auditor.by_default(model, "test"), model.chain
    monkeypatch.setattr("random.random", lambda: 0)
    row = ImageRow(hard.pixels, OPEN, lambda _: None, auditor.on_answer)
    chain.submit([row])
    chain.run(until=lambda: row.withheld is not None)
    row.unwanted = True
    chain.run() if fate == "given up" else chain.close()
    auditor.close()
    assert (auditor.budget.state.found, auditor.pending) == (1, {})
    assert auditor.budget.level() < 1
