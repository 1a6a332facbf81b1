"""However a change to a bundle ends, its two versions are those from before or from after."""

import shutil

import pytest

from dfbnet.engines import BundleError, Classifier
from dfbnet.engines.bundle.bundle import Bundle, roll_back
from dfbnet.export.learner import round as learners_round
from dfbnet.export.staging import publish, staging_folder
from helpers import ROOT, certify_by_hand, edit_manifest
from interruptions import interrupted

# No two share a graph, and each has a certificate.
FIRST, SECOND, THIRD = (
    ROOT / "tests/released" / name for name in ("a5c0561/fp32", "9629bfa/fp16", "a5c0561/int8")
)


def export(source, out):
    with staging_folder(out) as folder:
        return publish(Bundle.open(shutil.copytree(source, folder, dirs_exist_ok=True)), out)


def learn(out):
    candidate = shutil.copytree(THIRD, out / "candidate")
    learners_round._replace(Bundle.open(out), Bundle.open(candidate))


CHANGES = {
    "rollback": roll_back,
    "calibrate": lambda out: Bundle.open(out).set_defaults((0.25, 0.0), None),
    "export": lambda out: export(THIRD, out),
    "learn": learn,
}


def versions(out):
    """The current one and the previous one, each checked to be whole."""
    copy = shutil.copytree(out, out.with_name("copy"))
    found = Bundle.open(copy).manifest, roll_back(copy)
    assert roll_back(copy) == found[0]
    shutil.rmtree(copy)
    return found


@pytest.fixture
def out(tmp_path):
    """As an earlier release left it: two versions, and no record."""
    shutil.copytree(FIRST, out := tmp_path / "out")
    (out / "manifest.json").rename(out / "previous.json")
    return shutil.copytree(SECOND, out, dirs_exist_ok=True)


@pytest.fixture
def uncertified(tmp_path):
    edit_manifest(folder := shutil.copytree(FIRST, tmp_path / "uncertified"), certificate=None)
    return folder


@pytest.mark.parametrize("how", ["killed", "failed"])
@pytest.mark.parametrize("name", CHANGES)
def test_no_step_loses_a_version(name, how, out, tmp_path):
    before, change = versions(out), CHANGES[name]
    change(done := shutil.copytree(out, tmp_path / "done"))
    after = versions(done)
    assert before[0] == after[1] != before[1]
    for has_succeeded in interrupted(lambda: change(out), out, how):
        if how == "failed":
            # Or a script that tries a rollback again would undo it.
            assert versions(out) == (after if has_succeeded else before)
        assert versions(out) in (before, after)


@pytest.mark.parametrize("then", ["rollback", "export"])
def test_the_next_command_goes_on_from_a_killed_one(then, out):
    for _ in interrupted(lambda: roll_back(out), out, "killed"):
        current, _ = versions(out)
        CHANGES[then](out)
        assert versions(out)[1] == current


def test_an_uncertified_export_keeps_the_version_that_a_killed_calibration_displaced(
    out, uncertified
):
    certified = Bundle.open(out).manifest
    for _ in interrupted(lambda: CHANGES["calibrate"](out), out, "killed"):
        export(uncertified, out)
        assert versions(out)[1] == certified


def test_the_same_thresholds_without_their_certificate_keep_a_way_back(out):
    certified = Bundle.open(out)
    certified.set_defaults(certified.manifest.thresholds, None)
    assert roll_back(out) == certified.manifest


@pytest.mark.parametrize("name", ["calibrate", "export", "learn"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"results": []}', "is not dfbnet's"),
        ('{"tested": "dfbnet-bundle"}', "is not dfbnet's"),
        ('{"format": "dfbnet-bundle", "format_version": 99}', "upgrade dfbnet"),
    ],
)
def test_a_previous_json_of_the_user_or_of_a_later_release_stays(name, content, message, out):
    (out / "previous.json").write_text(content)
    with pytest.raises(BundleError, match=rf"previous\.json.*{message}"):
        CHANGES[name](out)
    assert (out / "previous.json").read_text() == content
    assert Bundle.open(out).manifest == Bundle.open(SECOND).manifest


def test_calibrate_says_so_before_its_work(out, command):
    (out / "previous.json").write_text("mine")
    refusal = command("calibrate", out, "--data", out / "absent", "--speedup", 2, status=1)
    assert "previous.json is not dfbnet's" in refusal.err


def test_a_damaged_or_utf16_manifest_may_be_exported_over(out):
    (out / "manifest.json").write_text((out / "manifest.json").read_text()[:-9])
    (out / "previous.json").write_text((out / "previous.json").read_text(), "utf-16")
    export(THIRD, out)
    assert versions(out) == (Bundle.open(THIRD).manifest, Bundle.open(FIRST).manifest)


@pytest.mark.parametrize(("risk", "bound"), [("disagreement", 0.001), ("accuracy_loss", None)])
def test_an_export_that_loses_the_certificate_does_not_lose_the_bound(
    risk, bound, own_bundle, bundle_in
):
    certify_by_hand(own_bundle, (0.9, 0.9, 0.0), risk=risk, bound=0.001)
    for _ in range(2):
        assert export(bundle_in["fp16"], own_bundle).manifest.certificate is None
        with Classifier.load(own_bundle, device="cpu") as classifier:
            assert classifier.thresholds == (1, 1, 0)
            assert (classifier.error_budget or {}).get("bound") == bound
    assert export(bundle_in["fp32"], own_bundle).manifest.certificate.thresholds == (0.9, 0.9, 0)
