"""`dfbnet evaluate` and `dfbnet calibrate`, and the life of a certificate."""

import json
import re
import shutil

import numpy as np
import pytest

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.model import Model
from dfbnet.export.exporter import export_bundle
from helpers import certify_by_hand, edit_manifest, encode, reference_answer, run, save_images
from torch_fixtures import command, quick_tracing  # noqa: F401

# An untrained branch agrees with its full model only by chance, so the bounds here are loose.
LOOSE = 0.99


@pytest.fixture(scope="module")
def truth(pixels):
    # Only some of the classes, so that matching folders by position would go wrong.
    return np.array([1, 3, 4] * (len(pixels) // 3))


@pytest.fixture(scope="module")
def data(tmp_path_factory, pixels, truth):
    root = tmp_path_factory.mktemp("data")
    for index, image in enumerate(pixels):
        path = root / f"CLASS {truth[index]}" / "nested" / f"<b>{index}.PNG"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(image))
    (root / ".DS_Store").touch()
    (root / "CLASS 1" / "broken.jpg").write_bytes(b"junk")
    return root


@pytest.fixture
def as_json(command):  # noqa: F811
    return lambda *arguments: json.loads(command(*arguments, "--json").out)


def test_rows_are_what_the_rule_gives(bundle, data, scores, truth, as_json):
    sets = [(1, 1, 0), (0.45, 0.4, 0.5)]
    options = [part for item in sets for part in ("--thresholds", ",".join(map(str, item)))]
    result = as_json("evaluate", bundle, "--data", data, *options)
    assert result["skipped"] == [str(data / "CLASS 1" / "broken.jpg")]
    assert result["main_error"] == np.mean(scores[2].argmax(axis=1) != truth)
    for row, thresholds in zip(result["rows"], sets, strict=True):
        expected = [reference_answer(scores[:, index], thresholds) for index in range(len(truth))]
        taken = np.array([number - 1 + fused for number, fused, _ in expected])
        answers = np.array([vector.argmax() for *_, vector in expected])
        wrong = answers != truth
        assert (row["thresholds"], row["error"]) == ([*thresholds], wrong.mean())
        assert row["disagreement"] == np.mean(answers != scores[2].argmax(axis=1))
        assert row["exit_ratios"] == [np.mean(taken == n) for n in range(4)]
        assert row["exit_errors"] == [
            wrong[taken == n].mean() if n in taken else None for n in range(4)
        ]


@pytest.mark.slow
def test_without_labels_there_is_disagreement_and_no_error(bundle, data, as_json):
    result = as_json("evaluate", bundle, "--data", data / "CLASS 3" / "nested", "--batch-size", 4)
    first, *sweep = result["rows"]
    assert (result["main_error"], first["error"], first["exit_errors"]) == (None, None, [None] * 4)
    assert first["thresholds"] == [0.5, 0.5, 0.5]
    assert {row["thresholds"][-1] for row in sweep} == {0, 0.5}


def test_the_report_stands_alone_and_keeps_text_as_text(own_bundle, data, tmp_path):
    edit_manifest(own_bundle, name="<script>")
    report = tmp_path / "out" / "report.html"
    done = run("dfbnet", "evaluate", own_bundle, "--data", data, "--report", report)
    page = report.read_text()
    assert "full model" in done.stdout
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script>|<b>\d+\.PNG", page)
    sources = re.findall(r'(?:src|href)="([^,"]*)', page)
    assert set(sources) == {"data:image/svg+xml;base64", "data:image/png;base64"}


@pytest.fixture(scope="module")
def calibrated(bundle, data, tmp_path_factory):
    folder = shutil.copytree(bundle, tmp_path_factory.mktemp("calibrated") / "bundle")
    done = run("dfbnet", "calibrate", folder, "--data", data, "--max-disagreement", LOOSE, "--json")
    return folder, done


@pytest.fixture
def certified(calibrated, tmp_path):
    return shutil.copytree(calibrated[0], tmp_path / "certified")


def test_calibrate_stores_what_it_reports(calibrated):
    folder, done = calibrated
    result, manifest = json.loads(done.stdout), Bundle.open(folder).manifest
    certificate = result["certificate"]
    assert certificate == manifest.certificate.model_dump(mode="json")
    assert [certificate[key] for key in ("bound", "sample_size", "tested")] == [LOOSE, 60, 48]
    assert (result["groups"], certificate["groups"], certificate["tested_groups"]) == (60, 60, 48)
    assert (
        [*Classifier.load(folder).thresholds] == result["thresholds"] == certificate["thresholds"]
    )
    assert result["thresholds"][-1] == 0
    assert "Fusion is off" in done.stderr


def test_a_burst_is_one_piece_of_evidence(certified, pixels, tmp_path, command):  # noqa: F811
    random = np.random.default_rng(0)
    frames = np.repeat(pixels[:20], 10, axis=0)
    frames = np.clip(frames + random.integers(-3, 4, frames.shape), 0, 255).astype(np.uint8)
    (folder := tmp_path / "bursts").mkdir()
    options = ("--data", save_images(frames, folder), "--max-disagreement", 0.1)
    refusal = " ".join(command("calibrate", certified, *options, status=1).err.split())
    assert "needs at least 36 groups of near-duplicates" in refusal
    assert "the 200 images form only 20 groups" in refusal


def test_evaluate_fails_on_images_that_contradict_the_certificate(own_bundle, data, command):  # noqa: F811
    def evaluate(*options, status):
        done = command("evaluate", own_bundle, "--data", data, "--json", *options, status=status)
        return json.loads(done.out), done.err

    certify_by_hand(own_bundle, (0, 0, 0))
    result, error = evaluate(status=1)
    row = result["rows"][0]
    low, high = row["disagreement_interval"]
    assert 0.05 < low < row["disagreement"] < high
    found = f"{row['disagreement']:.2%} of answers change, where it allows 5%"
    assert (result["contradictions"], "contradict the certificate" in error) == ([found], True)
    # It says nothing of other thresholds, and chance explains a little more than its bound.
    assert evaluate("--thresholds", "0.01,0,0", status=0)[0]["contradictions"] == []
    certify_by_hand(own_bundle, (0, 0, 0), bound=row["disagreement"] - 0.02)
    assert evaluate(status=0)[0]["contradictions"] == []


@pytest.mark.slow
def test_labels_give_a_bound_on_accuracy(own_bundle, data, as_json):
    result = as_json("calibrate", own_bundle, "--data", data, "--max-accuracy-loss", 0.5)
    assert result["certificate"]["risk"] == "accuracy_loss"


@pytest.mark.slow
def test_a_speedup_carries_no_certificate(certified, data, as_json):
    assert as_json("calibrate", certified, "--data", data, "--speedup", 0.01)["certificate"] is None
    assert Bundle.open(certified).manifest.certificate is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "give one of"),
        (["--speedup", 2, "--max-disagreement", 0.1], "give one of"),
        (["--max-disagreement", 5], "0.01 is 1%"),
        (["--max-disagreement", 0.01], "at least 373 images"),
        (["--max-disagreement", 0.061], "no early exit can be certified"),
        (["--max-accuracy-loss", 0.5, "--no-labels"], "needs labels"),
        (["--speedup", 1000], "cannot be reached"),
        (["--speedup", 2, "--batch-size", 9], "--max-batch 8"),
    ],
)
def test_a_refusal_changes_nothing(certified, data, options, cause, command):  # noqa: F811
    before = (certified / "manifest.json").read_bytes()
    assert cause in command("calibrate", certified, "--data", data, *options, status=1).err
    assert (certified / "manifest.json").read_bytes() == before


@pytest.mark.parametrize("change", [{"thresholds": [0.1, 0.2, 0]}, {"precision": "fp16"}])
def test_a_certificate_that_no_longer_matches_is_dropped(certified, change, caplog):
    edit_manifest(certified, **change)
    assert Bundle.open(certified).manifest.certificate is None
    assert f"the {next(iter(change))} changed" in caplog.text


def test_a_certificate_covers_its_own_thresholds_only(certified, caplog):
    assert Model.load(certified).certificate
    assert Model.load(certified, main_only=True).certificate is None
    assert Model.load(certified, thresholds="0.1,0.2,0").certificate is None
    assert "does not cover" in caplog.text


@pytest.mark.slow
def test_exporting_again_keeps_a_certificate_while_it_holds(certified, checkpoint_file, caplog):
    before = Bundle.open(certified).manifest.certificate
    export_bundle(checkpoint_file, certified, "fp32", max_batch=4, device="cpu")
    assert Bundle.open(certified).manifest.certificate == before
    after = export_bundle(checkpoint_file, certified, "fp16", device="cpu").bundle.manifest
    assert (after.certificate, after.thresholds) == (None, (1, 1, 0))
    assert "the segments and precision changed" in caplog.text


def test_a_certificate_from_another_back_end_is_pointed_out(own_bundle, caplog):
    certify_by_hand(own_bundle, (0.5, 0.5, 0.0), backend="onnxruntime")
    Model.load(own_bundle, backend="onnxruntime")
    assert "was proved with" not in caplog.text
    assert Model.load(own_bundle, backend="torch").certificate
    assert "was proved with onnxruntime, and torch rounds differently" in caplog.text
