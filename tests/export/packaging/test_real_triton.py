"""Packaged models in a real Triton, and the same requests to dfbnet's own server."""

import base64
import gzip
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from cascades import TASKS, has_sigmoids, normalised, probabilities, spread_over_exits
from prometheus_client.parser import text_string_to_metric_families
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.export.packaging.triton_package import write_triton
from dfbnet.export.packaging.triton_settings import TritonSettings
from dfbnet.server.listening import free_port
from helpers import add_cuts, certify_by_hand, edit_manifest, encode, eventually, serving
from support import local_triton
from support.server_process import children_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not local_triton.is_installed(), reason="run benchmarks/support/local_triton.py"
    ),
]

CONFIGS = {
    "shoes": """
        platform: "onnxruntime_onnx"
        max_batch_size: 64
        input { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [3, 12, -1] }
        output { name: "y" data_type: TYPE_FP32 dims: [6] label_filename: "labels.txt" }
        version_policy { specific { versions: 3 } }
        dynamic_batching { max_queue_delay_microseconds: 50000 }
    """,
    "unbatched": """
        input { name: "x" data_type: TYPE_UINT8 dims: [12, 12, 3] reshape { shape: [1, 432] } }
        output { name: "y" data_type: TYPE_FP16 dims: [6] }
        instance_group { count: 2 }
    """,
}
OWN = {"own": "learned", "tagger": "tags, a flag"}


@pytest.fixture(scope="module")
def servers(bundle, checkpoint_file, filter_folder, shared, pixels, tmp_path_factory):
    work, answers = tmp_path_factory.mktemp("triton"), {}
    tagger = shared(
        "tagger", lambda out: import_module("networks").export_tagger(checkpoint_file, out)
    )
    for name, task in OWN.items():
        own = shutil.copytree(tagger / "bundle" if has_sigmoids(task) else bundle, work / name)
        answers[name] = spread_over_exits(own, pixels, name=name, **TASKS[task])
        settings = TritonSettings.own((opened := Bundle.open(own)).manifest, "auto", None)
        write_triton(opened, work / "models", settings, "auto", "cpu")
    edit_manifest(own := shutil.copytree(filter_folder / "bundle", work / "filter"), name="filter")
    add_cuts(cut := shutil.copytree(bundle, work / "cut"), 0.4)
    edit_manifest(cut, name="cut")
    for opened in map(Bundle.open, (own, cut)):
        settings = TritonSettings.own(opened.manifest, "auto", None)
        write_triton(opened, work / "models", settings, "auto", "cpu")
    opened = Bundle.open(work / "own")
    for name, text in CONFIGS.items():
        (work / name).mkdir()
        (config := work / name / "config.pbtxt").write_text(text)
        output = "logits" if name == "shoes" else "probabilities"
        settings = TritonSettings.like(config, opened.manifest, output, "auto", None)
        write_triton(opened, work / "models", settings, "auto", "cpu")
    certify_by_hand(certified := shutil.copytree(bundle, work / "certified"), (0.02, 0.02, 0.0))
    for name in ("bounded", "fixed"):
        edit_manifest(certified, name=name)
        settings = TritonSettings.own((opened := Bundle.open(certified)).manifest, "auto", None)
        settings = settings.with_fixed_thresholds() if name == "fixed" else settings
        write_triton(opened, work / "models", settings, "auto", "cpu")
    # As a package that was killed leaves it.
    (work / "models" / "own" / ".staging-0").mkdir()

    port = free_port("127.0.0.1", 0)
    arguments = ("--triton-config", work / "shoes" / "config.pbtxt", "--grpc-port", port)
    with ExitStack() as running:
        reloading = ("--model-control-mode=explicit", "--load-model=*")
        triton = running.enter_context(local_triton.triton_process(work / "models", *reloading))
        ours = running.enter_context(
            serving(work / "own", *arguments, "--triton-output=logits")
        ).server
        yield SimpleNamespace(
            triton=triton,
            repository=work / "models",
            ours=SimpleNamespace(http=ours.port, grpc=port),
            answers=answers,
        )


@pytest.fixture(params=[http, grpc], ids=["http", "grpc"])
def infer(request, servers):
    kind = request.param

    def ask(model, name, values, server=servers.triton, outputs=(), **options):
        given = kind.InferInput(name, values.shape, np_to_triton_dtype(values.dtype))
        asked = [kind.InferRequestedOutput(n, class_count=count) for n, count in outputs] or None
        port = server.http if kind is http else server.grpc
        with kind.InferenceServerClient(f"127.0.0.1:{port}") as client:
            result = client.infer(model, [given.set_data_from_numpy(values)], "", asked, **options)
        return result.as_numpy

    return ask


def metrics(servers, name, model):
    text = httpx.get(f"http://127.0.0.1:{servers.triton.metrics}/metrics", trust_env=False).text
    totals = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples if family.name == name else ():
            totals[sample.labels.get("exit")] += sample.value * (sample.labels["model"] == model)
    return totals


@pytest.mark.parametrize("model", OWN)
def test_files_and_pixels_get_the_bundles_answers(servers, infer, pixels, model):
    answers = servers.answers[model]
    files = [encode(image, ("PNG", "PPM", "BMP")[n % 3]) for n, image in enumerate(pixels)]
    for name, values in (("pixels", np.array(pixels)), ("image", np.array(files, object)[:, None])):
        output = infer(model, name, values)
        np.testing.assert_allclose(output("scores"), probabilities(answers), atol=1e-5)
        found = zip(*(output(item)[:, 0] for item in ("exit", "fused", "label")), strict=True)
        assert [*found] == [(item.exit, item.fused, item.label.encode()) for item in answers]
    if model == "tagger":
        tags = [set(np.flatnonzero(row)) for row in output("tags")]
        assert tags == [set(answer.tag_ids) for answer in answers]


def test_a_filter_and_a_cut_have_their_own_tensors(infer, pixels, filtering):
    given = infer("filter", "pixels", np.array(pixels))
    is_early = given("exit") < 3
    assert 0 < is_early.mean() < 1
    assert (given("kept") == filtering.kept[:, None] & ~is_early).all()
    rows = np.hstack([given(name) for name in ("aesthetic", "watermark", "embedding")])
    np.testing.assert_allclose(rows, np.where(is_early, np.nan, filtering.outputs), atol=1e-4)
    given = infer("cut", "pixels", np.array(pixels))
    assert (given("accepted")[:, 0] == (given("scores").max(axis=1) > 0.4)).all()
    assert 0 < given("accepted").mean() < 1


def test_a_certified_bundle_keeps_its_bound_unless_its_thresholds_are_fixed(servers, infer, hard):
    def changed(model):
        scores = infer(model, "pixels", np.array([hard.pixels] * 250))("scores")
        return (scores.argmax(axis=1) != hard.class_id).sum()

    assert sum(changed("bounded") for _ in range(4)) <= 0.05 * 1000 + 351 + 250
    assert changed("fixed") == 250
    eventually(lambda: metrics(servers, "dfbnet_steering_credit", "bounded")[None] < 20)


def test_clients_of_the_original_stay_as_they_are(servers, infer, pixels):
    expected = probabilities(servers.answers["own"])
    logits = infer("shoes", "x", normalised(pixels))("y")
    np.testing.assert_allclose(np.exp(logits), expected, atol=1e-5)
    one = infer("unbatched", "x", pixels[0])("y")
    np.testing.assert_allclose(one, expected[0].astype(np.float16), atol=1e-3, strict=True)
    theirs, ours = (
        infer("shoes", "x", normalised(pixels[:3]), server, [("y", 2)])("y")
        for server in (servers.triton, servers.ours)
    )
    assert [text.split(b":")[1:] for text in theirs.flat] == [t.split(b":")[1:] for t in ours.flat]


def test_requests_share_batches_and_a_bad_one_fails_alone(servers, infer, pixels):
    images, answers = normalised(pixels[:16]), servers.answers["own"][:16]
    images[5] = 255
    names = ("dfbnet_answers", "nv_inference_exec_count")
    before, launches = (metrics(servers, name, "shoes") for name in names)
    with ThreadPoolExecutor(16) as pool:
        results = [pool.submit(infer, "shoes", "x", image[None]) for image in images]
    with pytest.raises(InferenceServerException, match="preprocessing"):
        results.pop(5).result()
    del answers[5]
    found = [result.result()("y")[0] for result in results]
    np.testing.assert_allclose(np.exp(found), probabilities(answers), atol=1e-5)

    # A batch is counted once its last answer is out, and before the next one starts.
    with pytest.raises(InferenceServerException):
        infer("shoes", "x", images[5:6])
    after, launched = (metrics(servers, name, "shoes") for name in names)
    ways = ["fused" if answer.fused else str(answer.exit) for answer in answers]
    assert {way: after[way] - before[way] for way in after} == {w: ways.count(w) for w in before}
    assert launched[None] - launches[None] < 16


@pytest.mark.parametrize("infer", [http], ids=["http"], indirect=True)
def test_exits_are_still_counted_after_a_reload(servers, infer, pixels):
    instances = set(children_of(servers.triton.pid))
    (servers.repository / "unbatched" / "1" / "model.py").touch()
    with http.InferenceServerClient(f"127.0.0.1:{servers.triton.http}") as client:
        client.load_model("unbatched")
    eventually(lambda: len(instances - set(children_of(servers.triton.pid))) == 2)
    before = metrics(servers, "dfbnet_answers", "unbatched").total()
    for image in pixels[:4]:
        infer("unbatched", "x", image)
    eventually(lambda: metrics(servers, "dfbnet_answers", "unbatched").total() == before + 4)


def tensor(name="pixels", shape=(1, 12, 12, 3), datatype="UINT8", data=None):
    data = [7] * int(np.prod(shape)) if data is None else data
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}


def files(*texts):
    return tensor("image", (len(texts), 1), "BYTES", texts)


def asking(*inputs, model="own", **fields):
    return f"models/{model}/infer", json.dumps({"inputs": inputs} | fields).encode(), {}


def ranked(count):
    return [{"name": "scores", "parameters": {"classification": count}}]


PNG = base64.b64encode(encode(np.zeros((20, 30, 3), np.uint8))).decode()
FLOATS = tensor("x", (1, 3, 12, 12), "FP32", [0.5] * 432)
RAW = ("models/shoes/infer", bytes(4 * 432), {"Inference-Header-Content-Length": "0"})
# With the status of Triton and of dfbnet. docs/triton.md lists those that differ.
REQUESTS = {
    "pixels": (asking(tensor(), id="a"), 200, 200),
    "base64": (asking(files(PNG, f"data:image/png;base64,{PNG}")), 200, 200),
    "thresholds": (asking(tensor(), parameters={"thresholds": "1,1,1"}), 200, 200),
    "their version": (asking(FLOATS, model="shoes/versions/3"), 200, 200),
    "top 99": (asking(tensor(), outputs=ranked(99)), 200, 200),
    "top 0": (asking(tensor(), outputs=ranked(0)), 200, 200),
    "an output twice": (asking(tensor(), outputs=[{"name": "exit"}] * 2), 200, 200),
    "unknown fields": (asking(tensor(), parameters={"priority": 1, "a": "b"}, c=1), 200, 200),
    "gzip": (
        ("models/own/infer", gzip.compress(asking(tensor())[1]), {"Content-Encoding": "gzip"}),
        *(200, 200),
    ),
    "no JSON": (RAW, 200, 200),
    "no JSON, two inputs": (("models/own/infer", *RAW[1:]), 400, 400),
    "no such model": (asking(tensor(), model="other"), 404, 404),
    "no such version": (asking(tensor(), model="own/versions/2"), 404, 404),
    "no such input": (asking(tensor("other")), 400, 400),
    "no such output": (asking(tensor(), outputs=[{"name": "other"}]), 400, 400),
    "no input": (asking(), 400, 400),
    "both inputs": (asking(tensor(), files(PNG)), 400, 400),
    "another type": (asking(tensor(datatype="FP32")), 400, 400),
    "another shape": (asking(tensor(shape=(1, 3, 12, 12))), 400, 400),
    "no image": (asking(files(PNG, "A" * 40)), 400, 400),
    "bad thresholds": (asking(tensor(), parameters={"thresholds": "2"}), 400, 400),
    "another size": (asking(tensor("x", (1, 3, 12, 24), "FP32"), model="shoes"), 400, 400),
    "not normalised": (asking(FLOATS | {"data": [255] * 432}, model="shoes"), 400, 400),
    "bad JSON": (("models/own/infer", b"{", {}), 500, 400),
    "too few values": (asking(tensor(data=[1])), 500, 400),
    "300 as UINT8": (asking(tensor(data=[300] * 432)), 200, 400),
    "brotli": (("models/own/infer", b"x", {"Content-Encoding": "br"}), 501, 400),
    "257 images": (asking(tensor(shape=(257, 12, 12, 3))), 400, 413),
    "no images": (asking(tensor(shape=(0, 12, 12, 3))), 400, 200),
    "a flat list of files": (asking(files(PNG) | {"shape": [1]}), 400, 200),
    "a list of thresholds": (asking(tensor(), parameters={"thresholds": [1, 1, 1]}), 400, 200),
    "exit of the original": (asking(FLOATS, model="shoes", outputs=[{"name": "exit"}]), 400, 200),
}


@pytest.mark.parametrize("case", REQUESTS)
def test_both_servers_answer_the_same_request(servers, case):
    (path, body, headers), *statuses = REQUESTS[case]
    replies = [
        httpx.post(
            f"http://127.0.0.1:{server.http}/v2/{path}",
            content=body,
            headers=headers,
            trust_env=False,
        )
        for server in (servers.triton, servers.ours)
    ]
    assert [reply.status_code for reply in replies] == statuses
    if statuses == [200, 200]:
        theirs, ours = map(comparable, replies)
        assert ours == theirs


def comparable(reply):
    """Except for the order of the outputs, an axis of one, and rounding."""
    length = int(reply.headers.get("Inference-Header-Content-Length", len(reply.content)))
    message = json.loads(reply.content[:length], parse_float=lambda text: round(float(text), 3))
    for output in message["outputs"]:
        output["shape"] = [side for side in output["shape"] if side != 1]
    message["outputs"].sort(key=lambda output: output["name"])
    return message, np.frombuffer(reply.content[length:], "f").round(3).tolist()


@pytest.mark.parametrize("server", ["triton", "ours"])
def test_values_that_are_given_twice_over_grpc_are_refused(servers, server):
    request = grpc.service_pb2.ModelInferRequest(model_name="own", raw_input_contents=[bytes(432)])
    given = request.inputs.add(name="pixels", datatype="UINT8", shape=[1, 12, 12, 3])
    given.contents.uint_contents.extend([1] * 432)
    with (
        grpc.InferenceServerClient(f"127.0.0.1:{getattr(servers, server).grpc}") as client,
        pytest.raises(import_module("grpc").RpcError, match="INVALID_ARGUMENT"),
    ):
        client._client_stub.ModelInfer(request)
