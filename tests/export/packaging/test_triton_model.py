"""The Triton package's model in this process, where it can reach the stand-in GPU."""

import importlib
import json
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from dfbnet.engines import Classifier
from helpers import certify_by_hand, encode, jpegs_of, with_no_table
from standin import can_decode


def request_of(files, thresholds="1,1,0"):
    request = MagicMock()
    values = np.array(files, object)[:, None]
    request.inputs.return_value = [SimpleNamespace(name=lambda: "image", as_numpy=lambda: values)]
    request.parameters.return_value = json.dumps({"thresholds": thresholds})
    request.requested_output_names.return_value = ["scores"]
    return request


@pytest.fixture
def triton(monkeypatch):
    utils = MagicMock(
        Tensor=lambda _, values: values,
        InferenceResponse=lambda outputs=None, error=None: outputs or error,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", utils)
    return utils


@pytest.fixture
def load(triton, tmp_path, monkeypatch):
    module = importlib.reload(importlib.import_module("dfbnet.engines.triton.python_model"))
    monkeypatch.setattr(module, "show_logs", lambda _: None)

    def initialized(bundle, kind, version="1", **settings):
        shutil.copytree(bundle, tmp_path / version / "bundle")
        config = {"parameters": {name: {"string_value": text} for name, text in settings.items()}}
        (model := module.TritonPythonModel()).initialize(
            {"model_config": json.dumps(config), "model_repository": str(tmp_path)}
            | {"model_name": "m", "model_version": version}
            | {"model_instance_kind": kind, "model_instance_device_id": "0"}
        )
        return model

    return initialized


def test_its_error_budget_holds_the_bound_from_one_version_to_the_next(load, own_bundle, hard):
    certify_by_hand(own_bundle, (0.02, 0.02, 0.0), bound=0.02)

    def changed(version, **settings):
        model = load(own_bundle, "CPU", version, **settings)
        model.execute([request := request_of([encode(hard.pixels)] * 250, None)])
        model.finalize()
        ((scores,),) = request.get_response_sender().send.call_args.args
        return (scores.argmax(axis=1) != hard.class_id).sum()

    assert 0 < changed("1") < 200
    assert (changed("2"), changed("3", fixed_thresholds="true")) == (0, 250)


@can_decode
def test_its_jpegs_go_to_the_gpu_and_a_bad_one_fails_only_its_request(
    stand_in, bundle, pixels, triton, load
):
    gpu, files = stand_in("cuda-bindings"), jpegs_of(pixels[:4])
    model = load(bundle, "GPU", backend="onnxruntime", decode_on="gpu")
    gpu.forget()
    good, bad = [*files[:3], encode(pixels[3])], [with_no_table(files[3])]
    refusals = model.execute(requests := [request_of(good), request_of(bad)])
    model.finalize()

    assert sorted(gpu.decoded) == sorted(files[:3] + bad)
    assert refusals == [None, triton.TritonError.return_value]
    assert "damaged" in triton.TritonError.call_args.args[0]
    ((scores,),) = requests[0].get_response_sender().send.call_args.args
    with Classifier.load(bundle, device="cpu") as classifier:
        expected = [item.probabilities for item in classifier.classify(good, "1,1,0")]
    assert scores == pytest.approx(np.array(expected), abs=1e-4)
