"""A transformer's products in integers, with a range for each token."""

import numpy as np
import onnx
import onnxruntime
import timm
import torch

from dfbnet.export.graphs import to_onnx
from dfbnet.export.int8.graph import quantise_graph


def test_it_stays_close_and_ignores_its_batch_mates(tmp_path):
    torch.manual_seed(0)
    network, images = timm.create_model("test_vit", img_size=32).eval(), torch.randn(4, 3, 32, 32)
    (tmp_path / "m.onnx").write_bytes(to_onnx(network, images, "x", ["y"]))
    quantised = quantise_graph(tmp_path / "m.onnx", list, None, on_cpu=True)
    operators = [node.op_type for node in onnx.load_from_string(quantised).graph.node]
    assert operators.count("MatMulInteger") == 4 * len(network.blocks)

    session = onnxruntime.InferenceSession(quantised, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"x": images.numpy()})
    expected = network(images).detach().numpy()
    assert np.abs(logits - expected).max() < 0.05 * np.abs(expected).max()
    images[1:] *= 100
    np.testing.assert_allclose(session.run(None, {"x": images.numpy()})[0][0], logits[0], atol=1e-5)
