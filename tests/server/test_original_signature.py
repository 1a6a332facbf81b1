"""A client of the model that a bundle replaces changes only its address."""

import numpy as np
import pytest
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import prediction_from
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.engines.triton.config import TensorInfo, read_triton_config
from dfbnet.engines.triton.original_signature import OriginalSignature
from dfbnet.server.kserve.repository import read_configs
from dfbnet.server.listening import free_port
from dfbnet.server.settings import Settings
from helpers import PREPROCESSING, edit_manifest

CONFIG = """
# As it was.
platform: "onnxruntime_onnx"
max_batch_size: 8
input [{ name: "input__0" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [3, 12, 12] }]
output [{ name: "output__0" data_type: TYPE_FP32 dims: [6] label_filename: "labels.txt" }]
dynamic_batching { }
"""


def normalised(pixels):
    values = (np.array(pixels) / 255 - PREPROCESSING.mean) / PREPROCESSING.std
    return values.transpose(0, 3, 1, 2).astype(np.float32)


@pytest.fixture(scope="module")
def ports(bundle, tmp_path_factory, serving):
    config = tmp_path_factory.mktemp("models") / "shoes" / "config.pbtxt"
    config.parent.mkdir()
    config.write_text(CONFIG)
    port = free_port("127.0.0.1", 0)
    arguments = ("--triton-config", config, "--grpc-port", port, "--thresholds", "0,0,0")
    with serving(bundle, *arguments, "--triton-output", "logits") as client:
        yield {http: client.server.port, grpc: port}


@pytest.fixture(params=[http, grpc], ids=["http", "grpc"])
def infer(request, ports):
    triton = request.param

    def ask(values, *outputs):
        given = triton.InferInput("input__0", values.shape, "FP32").set_data_from_numpy(values)
        asked = [triton.InferRequestedOutput(name) for name in outputs]
        return client.infer("shoes", [given], outputs=asked or None)

    with triton.InferenceServerClient(f"127.0.0.1:{ports[triton]}") as client:
        yield ask


def test_normalised_tensors_give_logits_whose_softmax_is_the_answer(infer, pixels, scores):
    logits = infer(normalised(pixels[:3])).as_numpy("output__0")
    np.testing.assert_allclose(np.exp(logits), scores[0, :3], atol=1e-4)
    assert infer(normalised(pixels[:1]), "output__0", "exit").as_numpy("exit").tolist() == [1]


@pytest.mark.parametrize("value", [255, -3, np.nan, np.inf])
def test_a_tensor_that_the_preprocessing_cannot_have_made_is_refused_by_name(infer, pixels, value):
    values = normalised(pixels[:2])
    values[1, 2, 3, 4] = value
    with pytest.raises(InferenceServerException, match=r"image 1 of 'input__0'.*preprocessing"):
        infer(values)


def test_pixels_that_were_only_scaled_are_refused_but_a_blank_warm_up_is_not(infer, pixels):
    scaled = np.float32(np.array(pixels[:1]).transpose(0, 3, 1, 2) / 255)
    with pytest.raises(InferenceServerException, match="preprocessing"):
        infer(scaled)
    for allowed in (np.zeros_like(scaled), normalised(np.array(pixels[:1]) // 8 + 128)):
        assert infer(allowed).as_numpy("output__0").shape == (1, 6)


@pytest.mark.slow
def test_a_reload_that_no_longer_fits_fails(own_bundle, replace_model, tmp_path, in_process):
    (tmp_path / "config.pbtxt").write_text(f'name: "shoes" {CONFIG}')

    async def scenario(client):
        replace_model()
        await client.host.reload()
        return client.host.reloads["failed"], await client.get("/v2/models/shoes")

    options = {"triton_config": str(tmp_path / "config.pbtxt"), "triton_output": "logits"}
    failed, reply = in_process(Model.load(own_bundle), scenario, **options)
    assert (failed, reply.json()["outputs"][0]["shape"]) == (1, [-1, 6])


def record_output(bundle, kind, name="output__0"):
    signature = {"output_shape": [6], "output_name": name, "output_kind": kind}
    edit_manifest(bundle, onnx_signature=signature)


@pytest.mark.parametrize("kind", ["probabilities", "logits", "log-probabilities"])
def test_the_output_holds_what_the_onnx_files_did_also_after_a_reload(
    own_bundle, pixels, scores, tmp_path, known_costs, in_process, kind
):
    (config := tmp_path / "config.pbtxt").write_text(f'name: "shoes" {CONFIG}')
    record_output(own_bundle, kind)
    tensor = {"name": "input__0", "datatype": "FP32", "shape": [1, 3, 12, 12]}
    call = {"inputs": [tensor | {"data": normalised(pixels[:1]).ravel().tolist()}]}

    async def scenario(client):
        replies = [await client.post("/v2/models/shoes/infer", json=call)]
        edit_manifest(own_bundle, onnx_signature=None)
        await client.host.reload()
        assert client.host.reloads["ok"]
        replies.append(await client.post("/v2/models/shoes/infer", json=call))
        return [reply.json()["outputs"][0]["data"] for reply in replies]

    model = Model.load(own_bundle, thresholds="0,0,0")
    found = in_process(model, scenario, triton_config=str(config), thresholds="0,0,0")
    found = found if kind == "probabilities" else np.exp(found)
    np.testing.assert_allclose(found, scores[0, [0, 0]], atol=1e-4)


def test_an_output_that_nothing_describes_is_asked_about(own_bundle, tmp_path):
    def give_logits(**options):
        settings = Settings(bundles=[own_bundle] * 2, triton_config=",".join(files), **options)
        return [item.gives_logits for item in read_configs(settings)]

    files = [str(tmp_path / name) for name in "ab"]
    for name in "ab":
        (tmp_path / name).write_text(f'name: "{name}" {CONFIG}')
    with pytest.raises(DfbnetError, match="Give --triton-output"):
        give_logits()
    record_output(own_bundle, "logits", name="another of the file's outputs")
    with pytest.raises(DfbnetError, match="Give --triton-output"):
        give_logits()
    with pytest.raises(DfbnetError, match="one word for each file"):
        give_logits(triton_output="logits")
    assert give_logits(triton_output="probabilities,logits") == [False, True]


def test_the_metadata_is_the_originals(ports):
    with http.InferenceServerClient(f"127.0.0.1:{ports[http]}") as client:
        config, metadata = client.get_model_config("shoes"), client.get_model_metadata("shoes")
        names = [item["name"] for item in client.get_model_repository_index()]
        assert [item["name"] for item in client.get_inference_statistics()["model_stats"]] == names
    assert names == ["shoes", "tiny-fp32"]
    (given,) = config["input"]
    assert (config["max_batch_size"], given["dims"]) == (8, [3, 12, 12])
    assert given["format"] == "FORMAT_NCHW"
    assert metadata["outputs"] == [{"name": "output__0", "datatype": "FP32", "shape": [-1, 6]}]


def signature_for(text, manifest, folder, gives_logits=True):
    (folder / "config.pbtxt").write_bytes(text.encode())
    return OriginalSignature(manifest, read_triton_config(folder / "config.pbtxt"), gives_logits)


def test_unbatched_channels_last_half_bgr_and_probabilities(bundle, pixels, scores, tmp_path):
    text = CONFIG.replace("size: 8", "size: 0").replace(
        "CHW dims: [3, 12, 12", "HWC dims: [-1, -1, -1"
    )
    text = "\ufeff" + text.replace("FP32", "FP16").replace("[6]", "[1, 6, 1, 1]")
    bgr = {"preprocessing": PREPROCESSING.model_copy(update={"channels": "bgr"})}
    manifest = Bundle.open(bundle).manifest.model_copy(update=bgr)
    signature = signature_for(text.replace("\n", "\r\n"), manifest, tmp_path, gives_logits=False)
    given = normalised(pixels[:1])[0, ::-1].transpose(1, 2, 0).astype(np.float16)
    assert signature.count_images(TensorInfo("input__0", "FP16", given.shape)) == 1
    np.testing.assert_array_equal(signature.images_in("input__0", given), pixels[:1])
    answer = prediction_from(manifest, ONE_LABEL, scores[0, 0], 0, 1.0, 1, False, (0, 0, 0))
    got = signature.output_values("output__0", [answer])
    np.testing.assert_array_equal(got, scores[0, 0].astype(np.float16).reshape(1, 6, 1, 1))
    for count in (0, 2):
        got = signature.output_values("output__0", [answer] * count)
        assert got.shape == (count, 1, 6, 1, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("12, 12", "224, 224", r"has the input FP32 \[-1, 3, 224, 224\].*\[3, 12, 12\]"),
        ("[6]", "[1000]", "gives 6 scores"),
        ("output [", "# output [", "one input and one output.*has 1 and 0"),
        ("size: 8", "size: eight", "is not a config.pbtxt"),
    ],
)
def test_a_config_that_does_not_fit_says_how(bundle, tmp_path, old, new, message):
    with pytest.raises(DfbnetError, match=message):
        signature_for(CONFIG.replace(old, new), Bundle.open(bundle).manifest, tmp_path)


@pytest.mark.parametrize(("gives_logits", "expected"), [(True, np.log(3)), (False, 0.75)])
def test_one_value_stands_for_two_classes(bundle, tmp_path, gives_logits, expected):
    manifest = Bundle.open(bundle).manifest.model_copy(update={"labels": ("no", "yes")})
    signature = signature_for(CONFIG.replace("[6]", "[1]"), manifest, tmp_path, gives_logits)
    answer = prediction_from(manifest, ONE_LABEL, np.float32([0.25, 0.75]), 1, 1.0, 1, False, (0,))
    np.testing.assert_allclose(signature.output_values("output__0", [answer]), [[expected]], 1e-6)
    assert signature.output_values("output__0", [answer], 1).item().endswith(":0:yes")
    no_batch = CONFIG.replace("size: 8", "size: 0").replace("[3,", "[1, 3,").replace("[6]", "[2]")
    with pytest.raises(DfbnetError, match="gives 2 scores"):
        signature_for(no_batch, manifest, tmp_path)
