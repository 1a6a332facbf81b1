"""A filter and a confidence cut, as one ONNX file."""

import numpy as np
import onnx
import pytest
from cascades import normalised, spread_over_exits
from onnx_models import FLOAT, HEAD, NORMALISED, node, own_outputs, save_model, tensor

from dfbnet.engines import Classifier
from dfbnet.engines.backends.ort import cpu_session
from dfbnet.export import optimize
from helpers import add_cuts, forcing


def run_package(path, **feed):
    onnx.checker.check_model(path, full_check=True)
    session = cpu_session(path, 1)
    return dict(zip((o.name for o in session.get_outputs()), session.run(None, feed), strict=True))


def test_a_filters_package_has_nan_for_what_left_early(filtering, pixels, command, tmp_path):
    options = ("--as", "onnx", "--out", out := tmp_path / "f", "--thresholds-input")
    printed = command("package", filtering.bundle, *options)
    assert "kept: bool [N]. An image that left early has NaN" in printed.out
    with Classifier.load(filtering.bundle) as classifier:
        for thresholds in (classifier.thresholds, forcing(0), forcing(3)):
            answers = classifier.classify(pixels, thresholds)
            given = run_package(out, images=normalised(pixels), thresholds=np.float32(thresholds))
            assert given["kept"].tolist() == [item.kept for item in answers]
            rows = np.hstack([given[name] for name in ("aesthetic", "watermark", "embedding")])
            expected = np.where(given["exit"][:, None] < 3, np.nan, filtering.outputs)
            np.testing.assert_allclose(rows, expected, atol=1e-4)


def test_a_package_says_whether_an_answer_is_accepted(
    own_bundle, pixels, scores, command, tmp_path
):
    add_cuts(own_bundle, float(np.median(scores.max(axis=2))))
    answers = spread_over_exits(own_bundle, pixels)
    command("package", own_bundle, "--as", "onnx", "--out", out := tmp_path / "cut.onnx")
    given = run_package(out, images=normalised(pixels))
    assert given["accepted"].tolist() == [item.accepted for item in answers]
    assert given["exit"].tolist() == [item.exit for item in answers]
    assert 0 < given["accepted"].mean() < 1


@pytest.mark.slow
def test_a_filters_package_is_a_drop_in_for_its_file(command, tmp_path):
    after = [node("Squeeze", ["logits", "one"], ["kept"])]
    outputs = [tensor(name, FLOAT, None) for name in ("features", "kept")]
    path = save_model(tmp_path / "m.onnx", after=after, outputs=outputs, head=HEAD[:, :1], one=[1])
    cut = float(np.median(own := own_outputs(path, output=1)))
    options = {"preprocessing": "imagenet-squash", "keep_if": f"kept>{cut}", "device": "cpu"}
    package = ("package", tmp_path / "b", "--as", "onnx", "--out", out := tmp_path / "f.onnx")

    optimize(path, None, tmp_path / "b", **options)
    assert "without its outputs features (see --also-return)" in command(*package, status=1).err
    optimize(path, None, tmp_path / "b", also_return="features", **options)
    for more in ((), ("--like", path)):
        command(*package, *more)
        given = run_package(out, image=NORMALISED)
        np.testing.assert_allclose(given["kept"], own[:, 0], atol=1e-4)
        np.testing.assert_allclose(given["features"], own_outputs(path), atol=1e-4)
        assert given["dfbnet_kept"].tolist() == (own[:, 0] > cut).tolist()
