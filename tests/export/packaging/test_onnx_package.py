"""`dfbnet package --as onnx`."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from cascades import TASKS, has_sigmoids, normalised, probabilities, spread_over_exits
from scipy.special import expit, softmax
from torch import nn

from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.export import optimize
from dfbnet.export.packaging import cascade_graph, onnx_package
from helpers import ROOT, certify_by_hand, edit_manifest

RELEASED = sorted(path.parent for path in ROOT.glob("tests/released/*/*/manifest.json"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "packages" / "cascade.onnx"


@pytest.fixture
def package(command, out):
    def call(bundle, *arguments, **options):
        return command("package", bundle, "--as", "onnx", "--out", out, *arguments, **options)

    return call


@pytest.mark.parametrize("task", TASKS)
def test_every_task_gives_the_bundles_answers_at_any_batch(
    task, own_bundle, tagger, pixels, package, out
):
    bundle = tagger.bundle if has_sigmoids(task) else own_bundle
    answers = spread_over_exits(bundle, pixels, **TASKS[task])
    package(bundle)
    onnx.checker.check_model(out, full_check=True)
    assert {node.domain for node in ir.load(out).graph.all_nodes()} == {""}
    session = cpu_session(out, 1)
    for count in (0, 1, len(pixels)):
        logits, exits = session.run(None, {"images": normalised(pixels)[:count]})
        assert logits.shape == (count, 6)
        assert exits.tolist() == [answer.exit for answer in answers[:count]]
    scores = expit(logits) if has_sigmoids(task) else softmax(logits, axis=1)
    np.testing.assert_allclose(scores, probabilities(answers), atol=1e-5)


@pytest.mark.parametrize("closed", [False, True])
def test_a_segment_runs_only_the_rows_that_reach_it(own_bundle, pixels, package, out, closed):
    exits = np.array([answer.exit for answer in spread_over_exits(own_bundle, pixels)])
    package(own_bundle, *["--thresholds-input"] * closed)
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(out)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(out, options, providers=["CPUExecutionProvider"])
    given = {"thresholds": np.float32([1, 0, 0])} if closed else {}
    session.run(None, {"images": normalised(pixels)} | given)
    rows = {
        (event["name"].split("/")[1], event["args"]["input_type_shape"][0]["float"][0])
        for event in json.loads(Path(session.end_profiling()).read_text())
        if event["args"].get("op_name") == "Conv"
    }
    expected = [60, 60] if closed else [(exits >= number).sum() for number in (1, 2, 3)]
    assert rows == {(f"segment_{n}", count) for n, count in enumerate(expected, start=1)}


def test_no_input_has_a_default_that_a_runtime_could_ignore(bundle, package, out):
    for more in ([], ["thresholds"]):
        package(bundle, *["--thresholds-input"] * len(more))
        graph = onnx.load(out).graph
        assert [item.name for item in graph.input] == ["images", *more]
        assert ("thresholds" in {item.name for item in graph.initializer}) == (not more)


class Theirs(nn.Module):
    def __init__(self, before, after, channels=3, classes=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(channels, 4, 3, 3), nn.Flatten())
        self.head = nn.Linear(4 * 4 * 6, classes)
        self.before, self.after = before, after

    def forward(self, images):
        return self.after(3 * self.head(self.layers(self.before(images))))


def same(values):
    return values


def as_keras(pixels):
    return pixels.float().permute(0, 3, 1, 2) / 127.5 - 1


# The network's ends, its input for one image, and the options of `optimize`.
NCHW = np.zeros((3, 12, 18), np.float32)
CROP, ONE_LABEL = {"preprocessing": "imagenet", "resize": 12}, {"one_label": True}
FILES = {
    "logits": ((same, same), NCHW, ONE_LABEL),
    "keras": ((as_keras, nn.Softmax(1)), np.zeros((12, 18, 3), np.uint8), {}),
    "bgr, log": ((same, nn.LogSoftmax(1)), NCHW, {"channels": "bgr"}),
    "grey, 4 axes": ((same, lambda y: y[:, :, None, None], 1), NCHW[:1], ONE_LABEL),
    "half": ((torch.Tensor.float, torch.Tensor.half), NCHW.astype(np.float16), ONE_LABEL),
    "tags": ((same, torch.sigmoid), NCHW, {}),
    "tag logits": ((same, same), NCHW, {"multi_label": True}),
    "one logit": ((same, same, 3, 1), NCHW, ONE_LABEL),
    "one probability": ((same, lambda y: y.sigmoid()[:, 0], 3, 1), NCHW, ONE_LABEL),
}


def their_file(path, ends, image, names=("input:0", "exit"), seed=0):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            *(Theirs(*ends).eval(), (torch.from_numpy(image[None]),), path),
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes={name: {0: "n"} for name in names},
            dynamo=False,
        )
    return path


@pytest.mark.slow
@pytest.mark.parametrize("kind", FILES)
def test_it_replaces_the_users_file(kind, tmp_path, package, out):
    ends, image, options = FILES[kind]
    file = their_file(tmp_path / "model.onnx", ends, image)
    package(optimize(file, None, tmp_path / "bundle", precision="fp32", **CROP, **options).bundle)
    theirs, ours = cpu_session(file, 1), cpu_session(out, 1)
    for side in ("get_inputs", "get_outputs"):
        (wanted,), found = getattr(theirs, side)(), getattr(ours, side)()[0]
        assert (found.name, found.type) == (wanted.name, wanted.type)
    assert len(ours.get_inputs()) == 1
    # Not only what 8-bit pixels can give.
    images = np.random.default_rng(0).uniform(-4, 4, (5, *image.shape))
    feed = {"input:0": (abs(images) * 60 if kind == "keras" else images).astype(image.dtype)}
    (expected,), (found, exits) = theirs.run(None, feed), ours.run(["exit", "dfbnet_exit"], feed)
    np.testing.assert_allclose(found, expected, atol=1e-2 if kind == "half" else 1e-3, strict=True)
    assert exits.tolist() == [1] * 5


@pytest.mark.parametrize(
    ("kind", "expected"), [("probabilities", same), ("log-probabilities", np.log)]
)
def test_early_and_fused_answers_have_the_files_meaning_too(
    kind, expected, own_bundle, pixels, package, out
):
    signature = {"output_shape": [6], "output_kind": kind, "channels_last": True}
    answers = spread_over_exits(own_bundle, pixels, onnx_signature=signature)
    package(own_bundle)
    found, _ = cpu_session(out, 1).run(None, {"images": normalised(pixels).transpose(0, 2, 3, 1)})
    np.testing.assert_allclose(found, expected(probabilities(answers)), atol=1e-4)


@pytest.mark.slow
def test_a_signature_survives_another_optimize_and_like_stands_for_a_missing_one(
    tmp_path, package, out
):
    names = ("data", "logits", "features")
    file = their_file(tmp_path / "model.onnx", (same, lambda y: (y, y + 1)), NCHW, names)
    onnx.helper.set_model_props(model := onnx.load(file), {"task": "classify"})
    onnx.save(model, file)
    first = optimize(file, None, tmp_path / "first", **CROP, **ONE_LABEL).bundle
    again = optimize(first, None, tmp_path / "again").bundle
    assert "no exit can give its outputs features" in package(again, status=1).err
    package(again, "--allow-different-tensors")
    assert cpu_session(out, 1).get_modelmeta().custom_metadata_map["task"] == "classify"
    recorded = out.read_bytes()

    edit_manifest(again, onnx_signature=None)
    assert "in   images: float32 [N, 3, 12, 18]" in package(again).out
    package(again, "--like", file, "--allow-different-tensors")
    assert out.read_bytes() == recorded
    other = their_file(tmp_path / "other.onnx", (same, same), NCHW, seed=1)
    assert "is not the model of" in package(again, "--like", other, status=1).err


def test_its_metadata_and_its_advice(own_bundle, package, out):
    assert "No certificate covers it" in package(own_bundle).err
    certify_by_hand(own_bundle, (0.5, 0.75, 0))
    printed = package(own_bundle, "--fixed-thresholds")
    assert "No certificate" not in printed.err
    assert "fixed at 0.5,0.75,0" in printed.out
    assert f"dfbnet evaluate {own_bundle} --data IMAGES --thresholds 0.5,0.75,0" in printed.out
    stored = json.loads((own_bundle / "manifest.json").read_text())
    metadata = cpu_session(out, 1).get_modelmeta().custom_metadata_map
    for name in ("labels", "preprocessing", "certificate"):
        assert json.loads(metadata[f"dfbnet.{name}"]) == stored[name]


@pytest.mark.parametrize("device", ["cpu", "0"])
@pytest.mark.parametrize("bundle", RELEASED, ids=lambda path: f"{path.parent.name} {path.name}")
def test_released_bundles_in_every_precision(bundle, device, package, out):
    manifest = Bundle.open(bundle).manifest
    if device == "0" and "int8" in manifest.precision:
        assert "--as triton" in package(bundle, "--device", device, status=1).err
        assert not out.exists()
        return
    package(bundle, "--device", device, "--fixed-thresholds")
    assert_has_the_cpus_graphs(out, bundle)


def test_a_bundle_with_a_budget_needs_a_certificate_and_fixed_thresholds(package, out, tmp_path):
    bundle = shutil.copytree(ROOT / "tests/released/5f0f3d1/fp32", tmp_path / "b")

    def asks_for(*arguments):
        message = package(bundle, *arguments, status=1).err
        return "dfbnet calibrate" in message, "pass --fixed-thresholds" in message

    assert asks_for() == (False, True)
    certificate = json.loads((bundle / "manifest.json").read_text())["certificate"]
    edit_manifest(bundle, certificate=certificate | {"provisional": True})
    assert asks_for("--fixed-thresholds") == (True, False)
    edit_manifest(bundle, certificate=None)
    assert (asks_for(), out.exists()) == ((True, True), False)


def test_one_refusal_names_all_that_needs_consent(own_bundle, package, out):
    edit_manifest(own_bundle, onnx_signature={"output_shape": [6], "has_other_form": True})
    certify_by_hand(own_bundle, (0.5, 0.75, 0))
    options = ("--fixed-thresholds", "--allow-different-tensors")
    message = package(own_bundle, status=1).err
    assert all(f"pass {option}" in message for option in options)
    assert "no drop-in" in package(own_bundle, options[0], status=1).err
    assert not out.exists()
    package(own_bundle, *options)


def test_a_bound_on_accuracy_is_not_given_up_unasked(own_bundle, package):
    certify_by_hand(own_bundle, (0.5, 0.75, 0), risk="accuracy_loss")
    package(own_bundle)
    edit_manifest(own_bundle, thresholds=[0.1, 0.1, 0])
    assert "does not cover these thresholds" in package(own_bundle, status=1).err
    package(own_bundle, "--fixed-thresholds")


def assert_has_the_cpus_graphs(out, bundle):
    content = out.read_bytes()
    for graph in Bundle.open(bundle).manifest.segments:
        weights = onnx.load(bundle / graph.file_for(on_cpu=True).name).graph.initializer
        assert all(weight.raw_data in content for weight in weights)


def test_tensorrts_int8_is_not_written_by_default_either(stand_in, package, out, tmp_path):
    stand_in("cuda-bindings")
    bundle = shutil.copytree(ROOT / "tests/released/9629bfa/int8-branches", tmp_path / "b")
    package(bundle, "--fixed-thresholds")
    assert_has_the_cpus_graphs(out, bundle)

    manifest = Bundle.open(bundle).manifest
    proved_on_a_gpu = Certificate(
        **manifest.model_dump(include={"thresholds", "precision", "preprocessing", "task", "gate"}),
        **{"risk": "disagreement", "bound": 0.05, "confidence": 0.95, "observed": 0},
        **{"sample_size": 100, "tested": 80, "segments": manifest.segment_hashes(on_cpu=False)},
    )
    Bundle.open(bundle).set_defaults(manifest.thresholds, proved_on_a_gpu)
    before = out.read_bytes()
    assert "--precision fp16" in package(bundle, status=1).err
    assert out.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("passes", lambda gates, threshold: gates < threshold),
        ("answers_by_outcome", lambda _, scores: scores),
        ("to_levels", lambda images, *_: images.transpose(0, 2, 3, 1)),
    ],
)
def test_a_wrong_graph_is_never_written(bundle, package, out, monkeypatch, name, wrong):
    package(bundle)
    before = out.read_bytes()
    monkeypatch.setattr(cascade_graph, name, wrong)
    assert "does not give the bundle's answers" in package(bundle, status=1).err
    assert ([*out.parent.iterdir()], out.read_bytes()) == ([out], before)


def test_weights_that_no_file_can_hold_go_beside_it(bundle, pixels, package, out, monkeypatch):
    package(bundle)
    expected = cpu_session(out, 1).run(None, feed := {"images": normalised(pixels)})[0]
    monkeypatch.setattr(onnx_package, "MAX_FILE_BYTES", 1000)
    printed, (weights,) = package(bundle).out, out.parent.glob("*.data")
    assert str(weights) in printed
    assert weights.stat().st_size > out.stat().st_size / 2
    np.testing.assert_array_equal(cpu_session(out, 1).run(None, feed)[0], expected)


def test_the_users_own_file_is_never_overwritten(bundle, package, out):
    out.parent.mkdir()
    shutil.copy(theirs := next(bundle.glob("main-stream.*.onnx")), out)
    assert "was not written by dfbnet" in package(bundle, status=1).err
    assert out.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--triton-config", "config.pbtxt"), "is for --as triton"),
        (("--backend", "tensorrt"), "is for onnxruntime"),
    ],
)
def test_options_of_the_other_form_are_refused(bundle, package, arguments, message):
    assert message in package(bundle, *arguments, status=1).err
