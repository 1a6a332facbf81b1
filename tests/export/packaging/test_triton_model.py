"""The Triton package's model on the stand-in GPU, which a real Triton's process cannot reach."""

import importlib
import json
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from dfbnet.engines import Classifier
from helpers import encode, jpegs_of, with_no_table
from standin import can_decode


def request_of(files):
    request = MagicMock()
    values = np.array(files, object)[:, None]
    request.inputs.return_value = [SimpleNamespace(name=lambda: "image", as_numpy=lambda: values)]
    request.parameters.return_value = json.dumps({"thresholds": "1,1,0"})
    request.requested_output_names.return_value = ["scores"]
    return request


@can_decode
def test_its_jpegs_go_to_the_gpu_and_a_bad_one_fails_only_its_request(
    stand_in, bundle, pixels, tmp_path, monkeypatch
):
    gpu, files = stand_in("cuda-bindings"), jpegs_of(pixels[:4])
    triton = MagicMock(
        Tensor=lambda _, values: values,
        InferenceResponse=lambda outputs=None, error=None: outputs or error,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", triton)
    module = importlib.reload(importlib.import_module("dfbnet.engines.triton.python_model"))
    monkeypatch.setattr(module, "show_logs", lambda _: None)
    shutil.copytree(bundle, tmp_path / "1" / "bundle")
    settings = {"backend": "onnxruntime", "decode_on": "gpu"}
    config = {"parameters": {name: {"string_value": value} for name, value in settings.items()}}
    model = module.TritonPythonModel()
    model.initialize(
        {"model_config": json.dumps(config), "model_repository": str(tmp_path), "model_name": "m"}
        | {"model_version": "1", "model_instance_kind": "GPU", "model_instance_device_id": "0"}
    )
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
