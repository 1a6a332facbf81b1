"""The ONNX package in OpenVINO and in OpenCV, against ONNX Runtime."""

import sys

import cv2
import numpy as np
import pytest
from cascades import TASKS, has_sigmoids, normalised, spread_over_exits

from dfbnet.engines.backends.ort import cpu_session
from helpers import ROOT, add_cuts

# Without this module, OpenVINO reports nothing to its makers as it is imported.
sys.modules["openvino_telemetry"] = None
openvino = pytest.importorskip("openvino")


def in_openvino(path, names):
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = openvino.Core().compile_model(path, "CPU", settings)
    return lambda images: [*map(model(images).__getitem__, names)]


def in_opencv(path, names, is_reused):
    nets = []

    def run(images):
        if not (is_reused and nets):
            nets.append(cv2.dnn.readNetFromONNX(str(path)))
        nets[-1].setInput(images, "images")
        return nets[-1].forward(names)

    return run


@pytest.mark.parametrize("task", [*TASKS, "cut", "filter"])
def test_every_task_gives_the_same_outputs(
    task, own_bundle, tagger, filtering, pixels, scores, command, tmp_path
):
    bundle = filtering.bundle if task == "filter" else own_bundle
    if task == "cut":
        add_cuts(bundle, float(np.median(scores.max(axis=2))))
        spread_over_exits(bundle, pixels)
    elif task != "filter":
        bundle = tagger.bundle if has_sigmoids(task) else bundle
        spread_over_exits(bundle, pixels, **TASKS[task])
    command("package", bundle, "--as", "onnx", "--out", out := tmp_path / "cascade.onnx")
    session, images = cpu_session(out, 1), normalised(pixels)
    names = [item.name for item in session.get_outputs()]
    # OpenCV reuses buffers wrongly in some graphs, so the docs ask for a new net each time.
    for run in (in_openvino(out, names), in_opencv(out, names, is_reused=task == "one label")):
        for batch in (*images[:20, None], images, images[:7], images):
            for found, expected in zip(
                run(batch), session.run(None, {"images": batch}), strict=True
            ):
                np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-3)


@pytest.mark.parametrize("bundle", ["9629bfa/int8-branches", "a5c0561/int8"])
def test_openvino_refuses_int8_exits_which_it_would_get_wrong(bundle, command, tmp_path):
    options = (
        "--as",
        "onnx",
        "--device",
        "cpu",
        "--fixed-thresholds",
        "--out",
        tmp_path / "p.onnx",
    )
    assert "OpenVINO" not in command("package", ROOT / "tests/released" / bundle, *options).out
    with pytest.raises(RuntimeError, match="rank"):
        in_openvino(tmp_path / "p.onnx", ["logits"])
