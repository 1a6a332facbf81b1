"""The published networks, and users' own presets."""

import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dfbnet.engines import DfbnetError
from dfbnet.export.exporter import export_bundle
from dfbnet.models.networks.architecture import Architecture
from dfbnet.models.networks.builder import build_network
from dfbnet.models.synthetic import untrained_checkpoint
from dfbnet.models.training.presets.catalogue import PRESETS, find_preset
from dfbnet.models.training.presets.preset import Phase
from dfbnet.models.training.presets.published import PUBLISHED
from helpers import ROOT, build_plans

MILLIONS = {
    "resnet-110": 1.7,
    "preact-resnet-164": 1.7,
    "preact-resnet-1001": 10.2,
    "wrn-16-8": 11.0,
    "wrn-28-10": 36.5,
    "densenet-40-12": 1.0,
    "densenet-100-12": 7.0,
    "densenet-100-24": 27.2,
    "densenet-bc-100-12": 0.8,
    "densenet-bc-250-24": 15.3,
    "densenet-bc-190-40": 25.6,
    "resnet-34": 21.8,
    "resnet-50": 25.6,
    "densenet-121": 8.0,
    "densenet-169": 14.1,
    "densenet-201": 20.0,
    "densenet-264": 33.3,
}
# The published 10.2 is close to the count of the filters alone; batch norms add 0.15.
ALLOWED = {"preact-resnet-1001": 0.15}


@pytest.mark.slow
@pytest.mark.parametrize("preset", PUBLISHED, ids=lambda preset: preset.name)
def test_the_full_model_is_the_published_one_and_the_first_branch_is_cheap(preset):
    size = preset.preprocessing.size
    with torch.device("meta"):
        classes = 1000 if size == 224 else 10
        network = build_network(preset.architecture, classes, preset.preprocessing).eval()
    weights = sum(weight.numel() for weight in network.path(-1).parameters())
    assert weights / 1e6 == pytest.approx(MILLIONS[preset.name], abs=ALLOWED.get(preset.name, 0.05))

    def work(exit_index):
        with FlopCounterMode(display=False) as counter:
            network.path(exit_index)(torch.empty(1, size, size, 3, device="meta"))
        return counter.get_total_flops()

    assert work(0) < 0.3 * work(-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet-50", "preact-resnet-164", "wrn-16-8", "densenet-40-12", "densenet-121"]
)
def test_each_family_exports_matches_pytorch_and_builds(name, tmp_path):
    """With fewer and narrower blocks of the same kinds. The export compares with PyTorch."""

    def shrunk(groups):
        return [{"channels": 8, "blocks": 1} for _ in groups]

    design = PRESETS[name].architecture
    first = design.branches[0]
    branches = [{"after_groups": first.after_groups, "groups": shrunk(first.groups)}]
    small = {"stem_channels": 8, "groups": shrunk(design.groups), "branches": branches}
    design = Architecture.model_validate(design.model_dump() | small)
    preprocessing = PRESETS["cifar10"].preprocessing.model_copy(update={"size": 64})
    untrained_checkpoint(design, preprocessing).save(tmp_path / "model.safetensors")
    exported = export_bundle(tmp_path / "model.safetensors", tmp_path / "b", "fp32", device="cpu")
    build_plans(exported.bundle, tmp_path)


def test_the_stepped_schedule():
    phase = Phase(trains="all exits", epochs=100, learning_rate=1, decay="steps", warm_up=2)
    shares = [phase.rate_share(epoch) for epoch in (1, 2, 49, 50, 75)]
    assert shares == pytest.approx([0.5, 1, 1, 0.1, 0.01])


def test_the_preset_in_the_docs(tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    (tmp_path / "parts.toml").write_text(text, "utf-8-sig", newline="\r\n")
    preset = find_preset(str(tmp_path / "parts.toml"))
    assert (preset.name, preset.epochs, preset.preprocessing.size) == ("parts", 40, 128)
    assert preset.preprocessing.mean == PRESETS["resnet-34"].preprocessing.mean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'base = "cifar10"\nbatchsize = 3', "batchsize: Extra inputs"),
        (b'base = "cifar11"', "no preset 'cifar11'"),
        (b"base = cifar10", "not valid TOML.*line 1"),
        (b"batch_size = 3", "architecture: Field required"),
        ('base = "cifar10"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_faulty_preset_is_explained(content, message, tmp_path):
    (tmp_path / "own.toml").write_bytes(content)
    with pytest.raises(DfbnetError, match=message):
        find_preset(str(tmp_path / "own.toml"))
