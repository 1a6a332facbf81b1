"""Other people's networks: traced, cut, stored and exported."""

import json

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.export import export_network
from dfbnet.export.optimizer.forks import AsMaps, cut_points
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.tracing import operators
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.operators import find_operator
from helpers import build_plans
from networks import with_real_statistics

SMALL_RESNET = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)}
FAMILIES = {
    "resnet": lambda: timm.create_model("resnet18", **SMALL_RESNET),
    "wide": lambda: timm.create_model("wide_resnet50_2", **SMALL_RESNET),
    "resnext": lambda: timm.create_model("resnext50_32x4d", **SMALL_RESNET),
    "pre-activation": lambda: timm.create_model("resnetv2_50", layers=[1, 1, 1, 1]),
    "densenet": lambda: timm.create_model("densenet121", block_config=(2, 2, 2), growth_rate=8),
    "torchvision densenet": lambda: torchvision.models.DenseNet(8, (2, 2, 2), 16),
    "convnext": lambda: timm.create_model("test_convnext"),
    "mobilenet": lambda: torchvision.models.mobilenet_v3_small(width_mult=0.5),
}
METADATA = {"labels": ["a", "b", "c"], "size": 8, "mean": (0.5,) * 3, "std": (0.25,) * 3}


@pytest.mark.parametrize(
    "family",
    ["resnet", *(pytest.param(name, marks=pytest.mark.slow) for name in list(FAMILIES)[1:])],
)
@torch.no_grad()
def test_a_network_cut_anywhere_gives_its_own_scores(family):
    torch.manual_seed(0)
    images = torch.randn(5, 3, 64, 64)
    network = with_real_statistics(FAMILIES[family](), images)
    captured = capture(network, images[:2], family).to(memory_format=torch.channels_last)
    cuts = cut_points(captured.program)
    assert len(cuts) >= 4
    for cut, layout in cuts.items():
        features = captured.part(0, cut)(images.contiguous(memory_format=torch.channels_last))
        maps = AsMaps(layout)(features)
        assert maps.shape[2] == maps.shape[3]
        torch.testing.assert_close(
            captured.part(cut)(features), network(images), atol=1e-4, rtol=1e-3
        )


@pytest.mark.slow
def test_a_head_that_works_in_place_does_not_corrupt_the_trunk(tmp_path):
    torch.manual_seed(0)
    stages = [nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)]
    heads = [
        nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(4 * side**2, 3))
        for side in (6, 4)
    ]
    bundle = export_network(stages, heads, tmp_path / "b", precision="fp32", **METADATA)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3), np.uint8)
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    expected = nn.Sequential(*stages, heads[1])(images).softmax(dim=1).detach()
    with Classifier.load(bundle, backend="torch") as classifier:
        np.testing.assert_allclose(
            classifier.classify(pixels)[0].probabilities, expected[0], atol=1e-5
        )

    path = next(bundle.glob("checkpoint.*"))
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["dfbnet"])
    description["architecture"]["stages"][0]["steps"][0]["operator"] = "aten.from_file.default"
    metadata = {"dfbnet": json.dumps(description)}
    safetensors.torch.save_file(safetensors.torch.load_file(path), tmp_path / "bad", metadata)
    with pytest.raises(DfbnetError, match=r"cannot hold the operator aten\.from_file"):
        Checkpoint.load(tmp_path / "bad")


@pytest.mark.parametrize(
    "name",
    [
        "aten.save.default",
        "aten._print.default",
        "aten.add_.Tensor",
        "attrgetter",
        "aten.x.y",
        "aten._reshape_alias.default",
        "aten._unsafe_index.Tensor",
        "aten.add.out",
        "aten.add.str",
        "aten.set.source_Storage_storage_offset",
    ],
)
def test_a_checkpoint_can_only_compute(name):
    with pytest.raises(DfbnetError, match="cannot hold"):
        find_operator(name)


def test_every_listed_operator_exists():
    assert [name for name in operators._ATEN if not hasattr(torch.ops.aten, name)] == []


def test_a_checkpoint_cannot_read_what_is_not_its_own():
    with pytest.raises(RuntimeError, match="out of bounds"):
        find_operator("aten.as_strided.default")(torch.zeros(4), [4096], [1])
    for _ in range(10):
        torch.ones(4096)
        assert not find_operator("aten.empty.memory_format")([4096]).any()


class RmsNorm(nn.Module):
    """As language models write it. In fp16 its squares would overflow."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(8))

    def forward(self, features):
        wide = features.float() * 1000
        wide = wide * wide.pow(2).mean(dim=-1, keepdim=True).rsqrt()
        return self.gain * wide.to(features.dtype)


class Attention(nn.Module):
    def forward(self, features):
        weights = (features @ features.mT).softmax(dim=-1, dtype=torch.float32)
        return weights.to(features.dtype) @ features + torch.zeros(8, dtype=features.dtype)


@pytest.mark.slow
def test_fp16_keeps_the_float32_that_a_model_asks_for(tmp_path):
    torch.manual_seed(0)
    stage = nn.Sequential(nn.Conv2d(3, 4, 1), RmsNorm(), nn.Conv2d(4, 4, 1), Attention())
    head = nn.Sequential(nn.LayerNorm(8), nn.Flatten(), nn.Linear(256, 3))
    bundle = Bundle.open(
        export_network([stage], [head], tmp_path / "b", precision="fp16", **METADATA)
    )

    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    for backend in ("onnxruntime", "torch"):
        with Classifier.load(bundle.folder, backend=backend) as classifier:
            found = [answer.probabilities for answer in classifier.classify(pixels)]
        np.testing.assert_allclose(found, head(stage(images)).softmax(dim=1).detach(), atol=3e-3)

    graph = onnx.load(bundle.path(bundle.manifest.main_stream.file)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    found = {(node.op_type, types.get(node.output[0])) for node in graph.node}
    assert {("Pow", onnx.TensorProto.FLOAT), ("Conv", onnx.TensorProto.FLOAT16)} <= found
    assert ("Conv", onnx.TensorProto.FLOAT) not in found
    build_plans(bundle, tmp_path)


class Moody(nn.Module):
    def forward(self, images):
        return images.relu() if images.sum() > 0 else images


class ByTheBatch(nn.Module):
    def forward(self, images):
        return images - images.mean(dim=0)


@pytest.mark.parametrize(
    ("stages", "heads", "message"),
    [
        ([nn.Identity()], [], "needs one head"),
        ([nn.Identity()], [nn.Flatten()], r"heads\[0\] gives the shape \(192,\).* 3 labels"),
        ([nn.Conv2d(5, 5, 1)], [nn.Flatten()], r"stages\[0\] cannot be traced: .*channels"),
        ([Moody()], [nn.Flatten()], r"stages\[0\] cannot be traced"),
        ([ByTheBatch()], [nn.Flatten()], "whatever else is in the batch"),
    ],
)
def test_what_cannot_be_exported_is_named(stages, heads, message, tmp_path):
    with pytest.raises(DfbnetError, match=message):
        export_network(stages, heads, tmp_path / "bundle", **METADATA)
    assert not (tmp_path / "bundle").exists()
