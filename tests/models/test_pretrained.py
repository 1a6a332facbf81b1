"""Models by name, users' weights and labels, and each model's own preprocessing."""

import argparse
import io

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image

from dfbnet.engines import DfbnetError
from dfbnet.engines.images.folders import match_labels
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.models.networks.network import Normalise
from dfbnet.models.sources.labels import choose_labels, read_labels
from dfbnet.models.sources.pretrained import load_pretrained
from helpers import CAT, encode


@pytest.fixture(scope="module")
def weights():
    return timm.create_model("test_resnet", num_classes=7).state_dict()


def prefixed(weights, prefix):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w: w,
        lambda w: prefixed(w, "module."),
        lambda w: {"state_dict": prefixed(w, "model."), "epoch": 3},
        lambda w: {"model": prefixed(w, "_orig_mod.module."), "args": argparse.Namespace(lr=1)},
        lambda w: {k: v for k, v in w.items() if "num_batches" not in k},
    ],
)
def test_weights_as_training_scripts_save_them(wrap, weights, tmp_path):
    torch.save(wrap(weights), tmp_path / "w.pth")
    loaded = load_pretrained("test_resnet", tmp_path / "w.pth").network
    torch.testing.assert_close(loaded.state_dict(), weights)


def test_weights_that_do_not_fit_are_refused(weights, tmp_path):
    path = tmp_path / "w.pth"
    for saved, message in [
        (torch.nn.Linear(1, 1), "not a plain state dict"),
        ({"epoch": 3}, "has no state dict"),
        ({**weights, "extra.weight": torch.ones(1)}, "1 left over, such as extra.weight"),
        ({k: v for k, v in weights.items() if k != "fc.bias"}, "1 missing, such as fc.bias"),
        ({**weights, "bn1.bias": torch.ones(1)}, "1 of another shape"),
    ]:
        torch.save(saved, path)
        with pytest.raises(DfbnetError, match=message):
            load_pretrained("test_resnet", path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(DfbnetError, match="damaged"):
        load_pretrained("test_resnet", path)
    with pytest.raises(DfbnetError, match=r"the nearest are .*resnet50"):
        load_pretrained("resnet-50", path)


@pytest.mark.parametrize(
    "name",
    ["timm/resnet18.a1_in1k", "resnet18.tv_in1k", "test_convnext", "torchvision/squeezenet1_1"],
)
def test_images_are_prepared_as_the_models_own_library_does(name, tmp_path):
    if name.startswith("torchvision"):
        network = torchvision.models.squeezenet1_1(num_classes=4)
        theirs = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    else:
        network = timm.create_model(name.removeprefix("timm/"))
        theirs = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    safetensors.torch.save_file(network.state_dict(), tmp_path / "w.safetensors")
    recipe = load_pretrained(name, tmp_path / "w.safetensors").preprocessing
    for path in CAT.parent.glob("*.*g"):
        for size in [(500, 375), (333, 501), (224, 224), (97, 64)]:
            photo = Image.open(path).convert("RGB").resize(size)
            ours = Normalise(recipe)(torch.tensor(to_pixels(photo, recipe))[None])[0]
            torch.testing.assert_close(ours, theirs(photo))


def test_squashing_and_a_long_strip(weights, tmp_path):
    torch.save(weights, tmp_path / "w.pth")
    model = load_pretrained("test_resnet", tmp_path / "w.pth")
    recipe = model.with_preprocessing(size=64, resize=80, squash=True).preprocessing
    theirs = timm.data.create_transform(
        64, crop_pct=0.8, crop_mode="squash", interpolation=recipe.interpolation, normalize=False
    )
    photo = Image.open(CAT).convert("RGB").resize((300, 170))
    difference = to_pixels(photo, recipe).astype(int) - theirs(photo).permute(1, 2, 0).numpy()
    assert not np.any(difference)
    strip = encode(Image.new("RGB", (1, 60_000), "red"))
    assert (to_pixels(Image.open(io.BytesIO(strip)), model.preprocessing) == (255, 0, 0)).all()
    with pytest.raises(DfbnetError, match="at least size"):
        model.with_preprocessing(size=64, resize=32)


def test_imagenet_has_readable_labels_and_wordnet_folders():
    labels, aliases = choose_labels(1000, None, ())
    assert len(set(labels)) == 1000
    assert labels[:2] == ("tench", "goldfish")
    assert match_labels(["n03888257", "N01440764", "Golf Ball"], labels, aliases) == [701, 0, 574]


@pytest.mark.parametrize(
    "content",
    [b"cat\ncaf\xc3\xa9\xc2\xa0au lait", b"\xef\xbb\xbfcat \r\ncaf\xc3\xa9 au lait\r\n\r\n"],
)
def test_labels_as_people_save_them(content, tmp_path):
    (tmp_path / "labels.txt").write_bytes(content)
    assert read_labels(tmp_path / "labels.txt", 2) == ("cat", "café au lait")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a\nb\nc", "has 3 labels"), (b"a\ncaf\xe9", "UTF-8"), ("a\nb".encode("utf-16-le"), "UTF-8")],
)
def test_labels_that_cannot_be_trusted(content, message, tmp_path):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(DfbnetError, match=message):
        read_labels(tmp_path / "labels.txt", 2)
