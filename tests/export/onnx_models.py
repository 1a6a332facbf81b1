"""Tiny ONNX classifiers, as other tools write them, and their answers: ONNX Runtime's, and ours."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from PIL import Image

from dfbnet.engines import Classifier
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.named_preprocessing import IMAGENET
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest, prepared

node, tensor = helper.make_node, helper.make_tensor_value_info
FLOAT = TensorProto.FLOAT
_RANDOM = np.random.default_rng(1)
KERNEL = _RANDOM.normal(0, 0.3, (6, 3, 3, 3)).astype("f")
WIDE_HEAD = _RANDOM.normal(0, 1.5, (6, 300)).astype("f")
HEAD = WIDE_HEAD[:, :4]
NAMES = ("oak", "elm", "ash", "fir")
IMAGES = [
    Image.fromarray((base + _RANDOM.integers(0, 100, (30, 40, 3))).astype("uint8")).resize((80, 60))
    for base in _RANDOM.integers(0, 156, (12, 3))
]
SQUASHED = np.stack([image.resize((16, 16), Image.BILINEAR) for image in IMAGES])
NORMALISED = (
    ((SQUASHED / 255 - IMAGENET["mean"]) / IMAGENET["std"]).transpose(0, 3, 1, 2).astype("f")
)
# What these files do not say of themselves.
STATED = {"preprocessing": "imagenet-squash", "one_label": True}
SOFTMAX = node("Softmax", ["logits"], ["y"])


def images(*shape, kind=FLOAT):
    return tensor("image", kind, shape or ("n", 3, 16, 16))


def untyped(*names):
    return [onnx.ValueInfoProto(name=name) for name in names]


def save_model(path, *, source=None, before=(), after=(), flatten=None, outputs=None, **options):
    """`before` makes `x`, which gives `features` and then `logits`. Other options are weights."""
    opset, version = options.pop("opset", 13), options.pop("ir_version", 8)
    metadata, weights = options.pop("metadata", {}), {"kernel": KERNEL, "head": HEAD} | options
    nodes = [
        *(before or [node("Identity", ["image"], ["x"])]),
        node("Conv", ["x", "kernel"], ["maps"]),
        node("Relu", ["maps"], ["active"]),
        node("GlobalAveragePool", ["active"], ["pooled"]),
        flatten or node("Flatten", ["pooled"], ["features"]),
        node("MatMul", ["features", "head"], ["logits"]),
        *after,
    ]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    inputs = [source or images()]
    inputs += (tensor(item.name, item.data_type, item.dims) for item in stored if version < 4)
    outputs = outputs or [tensor(nodes[-1].output[0], FLOAT, None)]
    domains = {item.domain for item in nodes}
    model = helper.make_model(
        helper.make_graph(nodes, "tiny", inputs, outputs, stored),
        opset_imports=[helper.make_opsetid(name, 1 if name else opset) for name in sorted(domains)],
        ir_version=version,
    )
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def quantised(path, form="QDQ", **options):
    if form == "dynamic":
        quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
        return path
    feeds = ({"image": item[None]} for item in NORMALISED)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True} | options
    quantization.quantize_static(path, path, reader, quantization.QuantFormat[form], **options)
    return path


def own_outputs(path, inputs=NORMALISED, output=0, rows=1):
    """For each image alone."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = (np.stack([item] * rows) if rows else item for item in inputs)
    results = (session.run(None, {"image": feed})[output] for feed in feeds)
    return np.stack([np.reshape(item, (rows or 1, -1))[0] for item in results])


def load(path, output=None):
    return Teacher(
        load_model(ModelRequest(str(path), None, PreprocessingOptions(squash=True), output=output))
    )


def scores_of(teacher):
    batch = torch.cat([prepared(image, teacher.preprocessing) for image in IMAGES])
    return teacher.task.scores(teacher.network(batch)).detach().numpy()


def assert_same(served, expected, atol=1e-4):
    np.testing.assert_allclose(served, expected, atol=atol)
    assert np.array_equal(np.argmax(served, axis=1), expected.argmax(axis=1))
    assert len({*expected.argmax(axis=1)}) > 1, "the model must tell the images apart"


def served_from(bundle):
    with Classifier.load(bundle) as classifier:
        return np.array([answer.probabilities for answer in classifier.classify(IMAGES)])


def notes(teacher):
    return " ".join(teacher.model.notes)
