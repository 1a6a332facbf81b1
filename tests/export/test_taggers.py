"""WD14's taggers, as an ONNX file and as a timm folder; and the options of a model's geometry."""

import json
import shlex

import numpy as np
import pytest
import timm
import torch
from onnx_models import IMAGES, NAMES, images, node, save_model, scores_of
from PIL import Image, ImageOps
from safetensors.torch import save_file

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.geometry_steps import format_steps, parse_steps
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.questions import UnansweredError
from dfbnet.models.loaders.tag_lists import TagList
from dfbnet.models.loaders.timm_models import timm_preprocessing

ROWS = [
    f"{90 - n},{name},{kind},7" for n, (name, kind) in enumerate(zip(NAMES, "9004", strict=True))
]
TAGS = "\n".join(["tag_id,name,category,count", *ROWS])
CONFIG = {"input_size": [3, 32, 32], "interpolation": "bicubic", "crop_pct": 0.9}
CONFIG |= {"mean": [0.5] * 3, "std": [0.5] * 3, "num_classes": 4}


def load(model, **options):
    return Teacher.load(OptimizerSettings(str(model), None, "out", **options), None)


@pytest.fixture
def onnx_file(tmp_path):
    before = [node("Transpose", ["image"], ["x"], perm=[0, 3, 1, 2])]
    parts = {"before": before, "after": [node("Sigmoid", ["logits"], ["y"])]}
    (tmp_path / "selected_tags.csv").write_text(TAGS)
    return save_model(tmp_path / "model.onnx", source=images("n", 16, 16, 3), **parts)


@pytest.mark.slow
def test_the_command_that_is_suggested_makes_wd14s_own_bundle(onnx_file, command, tmp_path):
    asked = command("optimize", onnx_file, "--out", tmp_path / "b", status=1).err
    command(*shlex.split(asked.splitlines()[-1])[1:])
    manifest = Bundle.open(tmp_path / "b").manifest
    assert (manifest.labels, manifest.task.tag_thresholds) == (NAMES, (0.5, 0.35, 0.35, 0.85))
    made = manifest.preprocessing
    assert (format_steps(made.steps), made.channels, made.std[0]) == ("pad=white", "bgr", 1 / 255)


def test_timms_config_beside_the_onnx_file_does_not_give_its_scale(onnx_file, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": CONFIG}))
    with pytest.raises(UnansweredError, match="take BGR"):
        load(onnx_file, pad="white", channels="bgr", tag_threshold=0.5)


def test_another_models_tags_are_ignored(onnx_file, tmp_path):
    (tmp_path / "selected_tags.csv").write_text(f"{TAGS}\n1,yew,0,7")
    assert load(onnx_file, preprocessing="keras").metadata.labels == tuple("0123")


def test_a_leading_id_column_changes_nothing(onnx_file, tmp_path):
    lines = ["id,tag_id,name,category,count", *(f"{n},{row}" for n, row in enumerate(ROWS))]
    (labels := tmp_path / "indexed.csv").write_text("\n".join([lines[0], *lines[:0:-1]]))
    options = {"preprocessing": "wd14", "tag_threshold": "General=.3, 4=0.8,rating=1,meta=0.1"}
    metadata = load(onnx_file, labels=labels, **options).metadata
    assert (metadata.labels, metadata.task.tag_thresholds) == (NAMES, (1, 0.3, 0.3, 0.8))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("general=0.3,character=0.8", "lacks the category 'rating'"),
        ("generl=0.3,character=0.8,rating=1", "has the category 'generl'"),
        ("general=35", "from 0 to 1"),
        ("general=0.3,0=0.4", "once for each"),
    ],
)
def test_every_category_needs_one_threshold(text, cause, tmp_path):
    (tmp_path / "tags.csv").write_text(TAGS)
    with pytest.raises(DfbnetError, match=cause):
        TagList.read(tmp_path / "tags.csv").thresholds(text, NAMES)


@pytest.mark.slow
def test_a_timm_folders_config_is_not_trusted(tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", img_size=32, num_classes=4).eval()
    config = {"architecture": "test_vit", "model_args": {"img_size": 32}, "num_classes": 4}
    config["label_names"] = NAMES
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": CONFIG}))
    (tmp_path / "selected_tags.csv").write_text(TAGS)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(UnansweredError) as asked:
        load(tmp_path)
    assert asked.value.likeliest.keys() == {"preprocessing", "multi_label", "tag_threshold"}
    with pytest.raises(UnansweredError, match="take BGR"):
        load(tmp_path, multi_label=True, tag_threshold=0.5, pad="white")

    squares = (ImageOps.pad(image, (80, 80), color="white") for image in IMAGES)
    pixels = np.stack([square.resize((32, 32), Image.BICUBIC) for square in squares])
    own = network(torch.tensor(pixels).flip(-1).permute(0, 3, 1, 2) / 127.5 - 1).sigmoid()
    by_hand = {"multi_label": True, "tag_threshold": 0.5, "pad": "white", "channels": "bgr"}
    for options in (asked.value.likeliest, by_hand):
        teacher = load(tmp_path, **options)
        assert teacher.metadata.labels == NAMES
        np.testing.assert_allclose(scores_of(teacher), own.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "steps", "resize"),
    [
        ({}, "letterbox=128,128,128", 35),
        ({"size": 64}, "letterbox=128,128,128", 70),
        ({"squash": False}, "none", 35),
        ({"resize": 32}, "letterbox=128,128,128", 32),
        ({"preprocessing": "wd14", "squash": True, "resize": 32}, "pad=white", 32),
        (
            {"preprocessing": "wd14", "steps": parse_steps("crop-square")},
            "crop-square=1 pad=white",
            32,
        ),
        ({"preprocessing": "wd14", "squash": False}, "none", 32),
        ({"pad": (0, 0, 0)}, "pad=black", 32),
        ({"steps": parse_steps("crop-square"), "pad": (0, 0, 0)}, "crop-square=1 pad=black", 32),
        ({"preprocessing": "speciesnet", "squash": True}, "crop-height=0.7,400", 32),
        ({"preprocessing": "speciesnet", "steps": ()}, "none", 32),
    ],
)
def test_options_over_a_model_that_pads(options, steps, resize):
    published = timm_preprocessing(CONFIG | {"crop_mode": "border"})
    made = PreprocessingOptions(**options).over(**published)
    assert (format_steps(made.steps), made.resize) == (steps, resize)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--pad", "blurple"], "--pad: 'blurple' is no colour"),
        (["--steps", "trim"], "--steps: 'trim' is no step"),
        (["--pad", "white", "--steps", "letterbox=black"], "both pad"),
    ],
)
def test_bad_geometry_is_refused_at_once(words, message, command):
    assert message in command("optimize", "m.onnx", "--out", "b", *words, status=1).err
