"""timm and torchvision models by name, with users' weights and their own preprocessing."""

import argparse
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image

from dfbnet.engines import DfbnetError
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest
from dfbnet.models.loaders.timm_models import timm_preprocessing
from dfbnet.models.networks.network import Normalise
from helpers import CAT, encode


def load_pretrained(name, weights, ema=True, **options):
    return load_model(ModelRequest(name, weights, PreprocessingOptions(**options), ema))


@pytest.fixture(scope="module")
def weights():
    return timm.create_model("test_resnet", num_classes=7).state_dict()


ONE = torch.ones(1)


def zeroed(weights):
    return {name: torch.zeros_like(value) for name, value in weights.items()}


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
        lambda w: {"state_dict": zeroed(w), "state_dict_ema": w},
        lambda w: {"model": zeroed(w), "model_ema": prefixed(w, "module.") | {"n_averaged": ONE}},
        lambda w: {"state_dict": prefixed(zeroed(w), "net.") | prefixed(w, "net_ema.module.")},
        lambda w: {"state_dict": prefixed(w, "model.") | {"criterion.weight": ONE}},
        lambda w: w | {"loss_fn.pos_weight": ONE},
        lambda w: {"model": w, "best": np.float64(0.9), "seen": np.arange(3), "out": Path("runs")},
        lambda w: {k.replace("layer1.", "layer1.module."): v for k, v in w.items()},
        lambda w: {k.replace("fc.", "fc.1."): v for k, v in w.items()},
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
        ({k.replace("fc.", "fc.2."): v for k, v in weights.items()}, "fc.2 comes after 2 layers"),
        (prefixed(weights, "teacher.") | prefixed(zeroed(weights), "student."), "two models"),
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
    preprocessing = load_pretrained(name, tmp_path / "w.safetensors").preprocessing
    for path in CAT.parent.glob("*.*g"):
        for size in [(500, 375), (333, 501), (224, 224), (97, 64)]:
            photo = Image.open(path).convert("RGB").resize(size)
            ours = Normalise(preprocessing)(torch.tensor(to_pixels(photo, preprocessing))[None])[0]
            torch.testing.assert_close(ours, theirs(photo))


def test_squashing_and_a_long_strip(weights, tmp_path):
    torch.save(weights, tmp_path / "w.pth")
    model = load_pretrained("test_resnet", tmp_path / "w.pth")
    preprocessing = load_pretrained(
        "test_resnet", tmp_path / "w.pth", size=64, resize=80, squash=True
    ).preprocessing
    theirs = timm.data.create_transform(
        64,
        crop_pct=0.8,
        crop_mode="squash",
        interpolation=preprocessing.interpolation,
        normalize=False,
    )
    photo = Image.open(CAT).convert("RGB").resize((300, 170))
    difference = (
        to_pixels(photo, preprocessing).astype(int) - theirs(photo).permute(1, 2, 0).numpy()
    )
    assert not np.any(difference)
    strip = encode(Image.new("RGB", (1, 60_000), "red"))
    assert (to_pixels(Image.open(io.BytesIO(strip)), model.preprocessing) == (255, 0, 0)).all()
    with pytest.raises(DfbnetError, match="at least size"):
        load_pretrained("test_resnet", tmp_path / "w.pth", size=64, resize=32)


def test_ema_weights_are_named_and_can_be_passed_over(weights, tmp_path, caplog):
    torch.save({"state_dict": weights, "state_dict_ema": zeroed(weights)}, tmp_path / "w.pth")
    with caplog.at_level("INFO", "dfbnet"):
        load_pretrained("test_resnet", tmp_path / "w.pth")
    assert "EMA weights" in caplog.text
    loaded = load_pretrained("test_resnet", tmp_path / "w.pth", ema=False).network
    torch.testing.assert_close(loaded.state_dict(), weights)


def test_nothing_in_a_weights_file_is_run(weights, tmp_path):
    class Calls:
        def __reduce__(self):
            return shutil.copy, (__file__, tmp_path / "ran")

    torch.save({"model": weights, "extra": Calls()}, tmp_path / "w.pth")
    load_pretrained("test_resnet", tmp_path / "w.pth")
    assert os.listdir(tmp_path) == ["w.pth"]  # noqa: PTH208


def test_a_head_outside_the_backbone_is_not_dropped(weights, tmp_path):
    torch.save(prefixed(weights, "backbone.") | {"head.weight": ONE}, tmp_path / "w.pth")
    with pytest.raises(DfbnetError, match=r"left over, such as head\.weight.*export it to ONNX"):
        load_pretrained("test_resnet", tmp_path / "w.pth")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "build", "shape"),
    [
        (
            "test_vit",
            lambda: timm.create_model("test_vit", img_size=64, num_classes=3),
            (64, 64, 3),
        ),
        ("test_resnet", lambda: timm.create_model("test_resnet", in_chans=1), (160, 160, 1)),
        (
            "torchvision/inception_v3",
            lambda: torchvision.models.inception_v3(
                num_classes=3, transform_input=True, init_weights=False
            ),
            (299, 299, 3),
        ),
    ],
)
def test_the_network_is_built_as_its_weights_say(name, build, shape, tmp_path):
    network = build().eval()
    torch.save(network.state_dict(), tmp_path / "w.pth")
    model = load_pretrained(name, tmp_path / "w.pth")
    assert model.preprocessing.shape == shape
    images = torch.randn(1, *shape).permute(0, 3, 1, 2)
    torch.testing.assert_close(model.network(images), network(images))


def test_weights_that_fit_both_libraries_need_a_preprocessing(tmp_path):
    torch.save(timm.create_model("resnet18").state_dict(), path := tmp_path / "w.pth")
    (question,) = load_pretrained("resnet18", path).questions
    assert (
        "bicubic) and torchvision/resnet18 (--resize 256 --interpolation bilinear)" in question.text
    )
    assert not load_pretrained("timm/resnet18", path).questions
    assert not load_pretrained("resnet18", path, preprocessing="imagenet").questions


@pytest.mark.slow
@pytest.mark.parametrize("is_on", [False, True])
def test_weights_do_not_say_whether_the_input_was_transformed(is_on, tmp_path):
    network = torchvision.models.googlenet(transform_input=is_on, init_weights=False).eval()
    torch.save(network.state_dict(), path := tmp_path / "w.pth")
    assert "--no-transform-input" in load_pretrained("googlenet", path).questions[0].text
    model = load_model(ModelRequest("googlenet", path, transform_input=is_on))
    assert (model.questions, model.network.transform_input) == ((), is_on)
    with pytest.raises(DfbnetError, match="--transform-input is for"):
        load_model(ModelRequest("resnet18", path, transform_input=is_on))


def test_an_oblong_is_cut_as_timm_cuts_it():
    config = {"input_size": (3, 48, 80), "crop_pct": 0.9, "interpolation": "bicubic"}
    config |= {"mean": (0.5,) * 3, "std": (0.3,) * 3}
    preprocessing, theirs = (
        PreprocessingOptions().over(**timm_preprocessing(config)),
        timm.data.create_transform(**config),
    )
    for size in [(500, 375), (333, 501), (700, 101)]:
        photo = Image.open(CAT).convert("RGB").resize(size)
        ours = Normalise(preprocessing)(torch.tensor(to_pixels(photo, preprocessing))[None])[0]
        torch.testing.assert_close(ours, theirs(photo))
