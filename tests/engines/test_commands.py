"""The Python interface, `dfbnet classify` and the benchmarks."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from dfbnet.engines import BackendError, Classifier, ImageError
from dfbnet.engines.backends.selection import no_gpu_reason
from helpers import PREPROCESSING, encode, forcing, run
from latency import latency
from support import breakdown


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pixels, scores):
    """Twenty images, each filed under the full model's answer."""
    root = tmp_path_factory.mktemp("images")
    for index, image in enumerate(pixels[:20]):
        path = root / f"class {scores[2, index].argmax()}" / f"{index:02}.png"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(encode(image))
    return root


def test_an_image_may_be_given_in_any_form(bundle, pixels, scores, folder):
    path = next(folder.rglob("00.png"))
    forms = [pixels[0], path, str(path), path.read_bytes(), Image.fromarray(pixels[0])]
    predictions = Classifier.load(bundle).classify(forms, thresholds="0,0,0")
    assert [p.confidence for p in predictions] == pytest.approx([scores[0, 0].max()] * 5, abs=1e-3)


def test_long_and_empty_lists_keep_their_order(bundle, pixels, scores):
    classifier = Classifier.load(bundle)
    answers = [p.class_id for p in classifier.classify(iter(pixels * 9), [1, 1, 0])]
    assert answers == scores[2].argmax(axis=1).tolist() * 9
    assert classifier.classify([]) == []


def test_mistakes_are_named(bundle, pixels):
    classifier = Classifier.load(bundle)
    with pytest.raises(ImageError, match=r"images\[1\]: not an image"):
        classifier.classify([pixels[0], b"junk"])
    with pytest.raises(TypeError, match="list of images"):
        classifier.classify("cat.png")
    with pytest.raises(BackendError, match="use auto, tensorrt, onnxruntime, torch"):
        Classifier.load(bundle, backend="trt")


@pytest.mark.skipif(not no_gpu_reason(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("choice", [{"backend": "tensorrt"}, {"device": 0}])
def test_a_gpu_that_was_asked_for_is_never_swapped_for_the_cpu(bundle, choice):
    with pytest.raises(BackendError, match="cannot use"):
        Classifier.load(bundle, **choice)


def test_classify_reports_a_bad_file_and_carries_on(bundle, folder, tmp_path):
    bad = tmp_path / "bad\x1b[31m.png"
    bad.write_bytes(b"junk")
    arguments = ("classify", bad, folder, "--bundle", bundle, "--thresholds", "1,1,0")
    first, *others = json.loads(run("dfbnet", *arguments, "--json", status=1).stdout)["results"]
    assert first["error"]["code"] == "bad_image"
    assert [result["label"] in result["file"] for result in others] == [True] * 20
    plain = run("dfbnet", *arguments, status=1)
    assert plain.stdout.count("\texit 3\n") == 20
    assert r"bad\x1b[31m.png: not an image" in plain.stderr


def test_latency_reports_errors_and_exits(bundle, folder, scores, monkeypatch, capsys):
    monkeypatch.setattr(breakdown, "_SECONDS", 0)
    latency(bundle, data=folder, thresholds="0,0,0", as_json=True)
    report = json.loads(capsys.readouterr().out)
    wrong = scores[0, :20].argmax(axis=1) != scores[2, :20].argmax(axis=1)
    assert (report["error"], report["main_error"]) == (wrong.mean(), 0)
    assert report["exit_ratios"] == [1, 0, 0, 0]
    assert report["speedup"] == pytest.approx(report["main_ms"] / report["ms"])


@pytest.mark.slow
def test_latency_without_data_claims_no_accuracy(bundle):
    done = run("benchmarks/latency.py", bundle)
    assert "show no accuracy" in done.stderr
    assert "Added error" not in done.stdout


def test_onnx_runtime_is_told_not_to_send_telemetry(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    code = "import dfbnet.engines, os, sys\nassert 'onnxruntime' not in sys.modules\n"
    code += "print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


def test_logits_stand_in_for_a_modules_forward(bundle, pixels, scores):
    images = np.float32((np.array(pixels) / 255 - PREPROCESSING.mean) / PREPROCESSING.std)
    images = images.transpose(0, 3, 1, 2)
    with Classifier.load(bundle) as classifier:
        for index in range(3):
            logits = classifier.logits(images, forcing(index))
            np.testing.assert_allclose(np.exp(logits), scores[index], atol=1e-5, strict=True)
        assert classifier.logits(images[:0]).shape == (0, 6)
        with pytest.raises(ImageError, match=r"\(N, 3, 12, 12\), not uint8 of shape"):
            classifier.logits(pixels)
        with pytest.raises(ImageError, match=r"images\[1\].*preprocessing"):
            classifier.logits([images[0], 100 * images[1]])
