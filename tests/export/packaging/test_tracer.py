"""NumPy code that is traced gives in ONNX what it gives in NumPy."""

import numpy as np
import onnx_ir as ir
import pytest
from cascades import TASKS

from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.export.packaging.tracer import Traced, Tracer, onnx_type
from helpers import PREPROCESSING


def through_onnx(function, *arrays):
    inputs = [
        ir.Value(name=f"x{n}", type=ir.TensorType(onnx_type(array.dtype)))
        for n, array in enumerate(arrays)
    ]
    tracer = Tracer(graph := ir.Graph(inputs, [], nodes=[], opset_imports={"": 18}, name="g"), "t")
    graph.outputs.append(function(*(Traced(tracer, item) for item in inputs)).value)
    session = cpu_session(ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString(), 1)
    return session.run(None, {f"x{n}": array for n, array in enumerate(arrays)})[0]


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("name", TASKS)
def test_every_gate_from_unsure_to_saturated_scores(name, index):
    fields = {"name": name, "labels": [*"abcdef"], "thresholds": [0] * 3} | TASKS[name]
    task = task_of(ModelMetadata(**fields, preprocessing=PREPROCESSING))
    random = np.random.default_rng(0)
    odds = np.exp(random.normal(size=(400, 6)) * np.linspace(0, 60, 400)[:, None])
    total = 1 + odds if task.spec.has_sigmoids else odds.sum(1, keepdims=True)
    arrays = (odds / total).astype("f"), random.integers(6, size=400), 1 - random.random(400) ** 20

    def gate(scores, *earlier):
        return task.gate_at(scores, index, index == 2, earlier if index else None)

    found = through_onnx(gate, *arrays)
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, gate(*arrays), rtol=1e-4)
    assert (found > 0).all(), "a threshold of 0 must always exit"


@pytest.mark.parametrize(
    "function",
    [np.sin, np.sort, np.asarray, bool, list, lambda x: x[0], lambda x: np.add(x, 1, out=x)],
)
def test_what_has_no_translation_is_refused_and_never_frozen_into_the_graph(function):
    with pytest.raises(TypeError):
        through_onnx(function, np.ones(3))
