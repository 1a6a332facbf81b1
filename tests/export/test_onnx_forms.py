"""A classifier that ONNX Runtime runs is served with the answers that it gives each image alone."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx_models import (
    FLOAT,
    HEAD,
    NAMES,
    NORMALISED,
    SOFTMAX,
    SQUASHED,
    STATED,
    WIDE_HEAD,
    assert_same,
    images,
    load,
    node,
    notes,
    own_outputs,
    quantised,
    save_model,
    scores_of,
    served_from,
    tensor,
    untyped,
)
from scipy.special import expit, softmax

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.export import optimize
from dfbnet.export.exporter import export_bundle
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.packaging.onnx_package import write_onnx
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest
from dfbnet.models.tracing import onnx_graph
from helpers import build_plans

pytestmark = pytest.mark.slow

ONE_AT_A_TIME, RUNTIME_ALONE = "one image at a time", "needs ONNX Runtime"
HALF_A_STEP = 0.5 / 255
TO_ONE_ROW = {"flatten": node("Reshape", ["pooled", "row"], ["features"]), "row": [1, -1]}
# It takes the mean over the batch too, so no rewriting of shapes can free it.
CENTRED = [node("ReduceMean", ["image"], ["mean"]), node("Sub", ["image", "mean"], ["x"])]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantised_softmax_gives_its_own_probabilities(form, path):
    own = own_outputs(quantised(save_model(path, after=[SOFTMAX], head=WIDE_HEAD), form))
    assert abs(own.sum(axis=1) - 1).max() > 0.02, "rounding must have taken them off 1"
    assert_same(scores_of(teacher := load(path)), own, HALF_A_STEP)
    assert not any("--one-label" in item.text for item in teacher.questions)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_quantised_sigmoids_stay_sigmoids(form, path):
    save_model(path, after=[node("Sigmoid", ["logits"], ["y"])])
    own = own_outputs(quantised(path, form))
    assert_same(scores_of(teacher := load(path)), own)
    assert teacher.metadata.task.kind == "multi-label"


@pytest.mark.parametrize(
    ("ending", "scale", "zero"),
    [
        ([node("QuantizeLinear", ["y", "step", "zero"], ["out"])], 1 / 256, -128),
        (
            [
                node("Mul", ["y", "most"], ["z"]),
                node("Round", ["z"], ["whole"]),
                node("Cast", ["whole"], ["out"], to=TensorProto.UINT8),
            ],
            1 / 255,
            0,
        ),
        ([node("Mul", ["most", "y"], ["out"])], 1 / 255, 0),
    ],
    ids=["int8", "uint8", "scaled"],
)
def test_probabilities_on_another_scale(ending, scale, zero, path):
    constants = {"step": np.float32(1 / 256), "zero": np.int8(-128), "most": np.float32(255)}
    save_model(path, after=[SOFTMAX, *ending], outputs=untyped("out"), **constants)
    own = (own_outputs(path).astype("f") - zero) * scale
    assert_same(scores_of(teacher := load(path)), own, 2 * HALF_A_STEP)
    assert teacher.metadata.onnx_signature.has_other_form


def test_logits_in_uint8(path):
    ending = node("QuantizeLinear", ["logits", "step", "zero"], ["out"])
    save_model(
        path, after=[ending], outputs=untyped("out"), step=np.float32(0.1), zero=np.uint8(99)
    )
    assert_same(scores_of(load(path)), softmax(own_outputs(path) * 0.1, axis=1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_quantised_input_gets_the_pixels(dtype, path):
    source = images(1, 16, 16, 3, kind=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    before = [
        node("Transpose", ["image"], ["turned"], perm=[0, 3, 1, 2]),
        node("DequantizeLinear", ["turned", "step", "zero"], ["x"]),
    ]
    lowest = np.iinfo(dtype).min
    save_model(path, source=source, before=before, step=np.float32(0.02), zero=dtype(lowest + 120))
    own = own_outputs(path, (SQUASHED.astype(int) + lowest).astype(dtype))
    assert_same(scores_of(load(path)), softmax(own, axis=1))


FORMS = {
    "ir 3": {"opset": 7, "ir_version": 3},
    "ir 3, fixed": {"opset": 8, "ir_version": 3, "source": images(1, 3, 16, 16), **TO_ONE_ROW},
    "image scaler": {
        "opset": 7,
        "before": [node("ImageScaler", ["image"], ["x"], scale=0.5, bias=[0.1, -0.4, 0.3])],
    },
    "one row, declared free": TO_ONE_ROW,
    "squeezed": {"after": [node("Squeeze", ["logits"], ["y"])]},
    "layer norm before its opset": {
        "after": [node("LayerNormalization", ["logits", "gains"], ["y"])],
        "gains": np.ones(4, "f"),
    },
    "no shape": {"source": tensor("image", FLOAT, None)},
}


@pytest.mark.parametrize("form", FORMS)
def test_it_takes_any_batch_at_no_cost(form, path):
    save_model(path, **FORMS[form])
    teacher = Teacher(
        load_model(ModelRequest(str(path), preprocessing=PreprocessingOptions(16, squash=True)))
    )
    assert_same(scores_of(teacher), softmax(own_outputs(path), axis=1))
    assert not teacher.model.notes


@pytest.mark.parametrize(
    ("source", "rows"), [(images(), 1), (images(1, 3, 16, 16), 1), (images(4, 3, 16, 16), 4)]
)
def test_images_that_would_affect_one_another_run_one_at_a_time(source, rows, path):
    teacher = load(save_model(path, source=source, before=CENTRED))
    assert_same(scores_of(teacher), softmax(own_outputs(path, rows=rows), axis=1))
    assert ONE_AT_A_TIME in notes(teacher)
    assert ("all 4 rows" in notes(teacher)) == (rows == 4)
    assert teacher.multiply_adds == 6 * 14 * 14 * 27 + 6 * 4


def test_an_input_with_no_batch_axis(path):
    before = [node("Unsqueeze", ["image"], ["x"], axes=[0])]
    save_model(path, source=images(3, 16, 16), before=before, opset=11)
    assert_same(scores_of(load(path)), softmax(own_outputs(path, rows=0), axis=1))


def test_the_stack_traces_of_its_exporter_stay_out_of_the_graphs(path, tmp_path):
    model = onnx.load(save_model(path, opset=18, ir_version=10))
    model.graph.node[1].metadata_props.add(key="stack_trace", value="home/someone/train.py")
    onnx.save(model, path)
    bundle = Bundle.open(optimize(path, None, tmp_path / "out", **STATED).bundle)
    assert b"someone" not in bundle.path(bundle.manifest.main_stream.file).read_bytes()


def test_a_link_into_a_triton_repository_gives_the_models_name(tmp_path):
    (version := tmp_path / "trees" / "3").mkdir(parents=True)
    save_model(version / "model.onnx")
    (tmp_path / "current").symlink_to(version)
    assert load(tmp_path / "current" / "model.onnx").metadata.name == "trees"


def test_nodes_in_any_order(path):
    model = onnx.load(save_model(path, opset=11))
    model.graph.node.reverse()
    onnx.save(model, path)
    assert_same(scores_of(load(path)), softmax(own_outputs(path), axis=1))


@pytest.mark.parametrize(
    ("decider", "labels"),
    [
        (node("ZipMap", ["y"], ["out"], domain="ai.onnx.ml", classlabels_strings=NAMES), NAMES),
        (
            node("ZipMap", ["y"], ["out"], domain="ai.onnx.ml", classlabels_int64s=[3, 5, 7, 9]),
            "3579",
        ),
        (node("ArgMax", ["y"], ["out"], axis=1), "0123"),
    ],
    ids=["names", "numbers", "argmax"],
)
def test_the_scores_behind_a_map_or_a_label(decider, labels, path):
    own = own_outputs(save_model(path, after=[SOFTMAX]))
    teacher = load(save_model(path, after=[SOFTMAX, decider], outputs=untyped("out")))
    assert_same(scores_of(teacher), own)
    assert teacher.metadata.labels == tuple(labels)
    assert RUNTIME_ALONE not in notes(teacher)


TO_BUNDLE = {
    "dynamic": (lambda path: quantised(save_model(path), "dynamic"), ONE_AT_A_TIME),
    "operators": (lambda path: quantised(save_model(path), "QOperator"), RUNTIME_ALONE),
    "loop": (lambda path: save_model(path, before=CENTRED), ONE_AT_A_TIME),
}


@pytest.mark.parametrize("form", TO_BUNDLE)
def test_a_bundle_and_a_package_of_it_give_the_same(form, path, tmp_path, caplog):
    make, cost = TO_BUNDLE[form]
    own = softmax(own_outputs(make(path)), axis=1)
    with caplog.at_level(logging.WARNING):
        bundle = Bundle.open(optimize(path, None, tmp_path / "fp32", **STATED).bundle)
    assert cost in caplog.text
    assert_same(served_from(bundle.folder), own)
    assert (bundle.manifest.tolerances[-1] >= 0.05) == (form != "loop")

    write_onnx(bundle, package := tmp_path / "cascade.onnx", bundle.manifest.onnx_signature)
    session = onnxruntime.InferenceSession(package, providers=["CPUExecutionProvider"])
    assert_same(softmax(session.run(["logits"], {"image": NORMALISED})[0], axis=1), own)

    checkpoint = bundle.path(bundle.manifest.checkpoint)
    half = export_bundle(checkpoint, tmp_path / "fp16", "fp16").bundle
    np.testing.assert_allclose(served_from(half.folder), own, atol=0.02)
    if form == "loop":
        build_plans(half, tmp_path)


def test_symmetric_int8_goes_to_tensorrt_as_it_is(path, tmp_path):
    symmetric = {"ActivationSymmetric": True, "QuantizeBias": False}
    int8 = onnxruntime.quantization.QuantType.QInt8
    quantised(save_model(path), activation_type=int8, reduce_range=False, extra_options=symmetric)
    bundle = optimize(path, None, tmp_path / "out", **STATED, precision="fp16").bundle
    np.testing.assert_allclose(served_from(bundle), softmax(own_outputs(path), axis=1), atol=0.02)
    build_plans(Bundle.open(bundle), tmp_path)


@pytest.mark.parametrize("options", [TO_ONE_ROW, {"before": CENTRED}], ids=["freed", "loop"])
def test_weights_too_large_for_one_file_lie_beside_it(options, path, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "MAX_FILE_BYTES", 4000)
    save_model(path, head=WIDE_HEAD, opset=11, **options)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data")
    own = softmax(own_outputs(path), axis=1)
    bundle = Bundle.open(optimize(path, None, tmp_path / "out", **STATED).bundle)
    (tmp_path / "m.data").unlink()
    assert_same(served_from(bundle.folder), own)
    (weights,) = bundle.folder.glob("weights.*")
    assert bundle.manifest.main_stream.weights_file.name == weights.name
    write_onnx(bundle, tmp_path / "cascade.onnx", bundle.manifest.onnx_signature)

    # The checkpoint is whole by itself. In fp16 the weights fit, and their file is cleared away.
    for _ in range(2):
        optimize(bundle.folder, None, bundle.folder, precision="fp16")
        np.testing.assert_allclose(served_from(bundle.folder), own, atol=0.02)
        (bundle.folder / "previous.json").unlink(missing_ok=True)
    assert not weights.exists()


def test_a_damaged_file_of_weights_is_refused(path, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "MAX_FILE_BYTES", 4000)
    bundle = optimize(save_model(path, head=WIDE_HEAD), None, tmp_path / "out", **STATED).bundle
    next(bundle.glob("weights.*")).write_bytes(b"")
    with pytest.raises(DfbnetError, match=r"weights\.\w+\.data is damaged"):
        Classifier.load(bundle)


def test_one_quantised_sigmoid_is_two_classes(path):
    save_model(path, after=[node("Sigmoid", ["logits"], ["y"])], head=HEAD[:, :1])
    exact = expit(own_outputs(save_model(path.with_name("logit.onnx"), head=HEAD[:, :1])))
    np.testing.assert_allclose(own := own_outputs(quantised(path)), exact, atol=0.05)
    np.testing.assert_allclose(scores_of(load(path)), np.hstack([1 - own, own]), atol=1e-5)
