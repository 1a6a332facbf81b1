"""A transformers model, however it was saved, gives the answers of its own processor and code."""

import json
import shutil
import sys

import httpx
import numpy as np
import peft
import pytest
import timm
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from onnx_models import IMAGES, NAMES, scores_of
from PIL import ImageOps
from torch import nn

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.export import optimize
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders import places
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest
from helpers import save_images

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("shared_exports"),
]

SIDES = {"height": 32, "width": 32}
# Torchvision's resize and Pillow's are a level apart in some pixels.
ROUNDING = 5e-3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def save_vit(folder, processor=None, labels=None):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    config = transformers.ViTConfig(
        **sizes,
        image_size=32,
        intermediate_size=16,
        initializer_range=0.3,
        id2label=labels or dict(enumerate(NAMES)),
    )
    network = transformers.ViTForImageClassification(config).eval()
    processor = processor or transformers.ViTImageProcessor(size=SIDES)
    for part in (network, processor):
        part.save_pretrained(folder)
    return network, processor


@torch.no_grad()
def own_scores(network, processor):
    scores = network(**processor(IMAGES, return_tensors="pt")).logits.softmax(dim=1).numpy()
    assert np.ptp(scores, axis=0).max() > 10 * ROUNDING, "the model must tell the images apart"
    return scores


def assert_served(place, expected, labels=None, **options):
    model = load_model(ModelRequest(str(place), preprocessing=PreprocessingOptions(**options)))
    teacher = Teacher(model, labels=labels)
    assert not teacher.questions
    np.testing.assert_allclose(scores_of(teacher), expected, atol=ROUNDING)
    return teacher.metadata


@pytest.mark.parametrize("options", [{}, {"squash": True}], ids=str)
@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.EfficientNetImageProcessor(size=SIDES, resample=2),
        lambda: transformers.EfficientNetImageProcessor(
            size=SIDES, resample=0, rescale_offset=True, rescale_factor=1 / 127.5
        ),
    ],
    ids=["twice by std", "offset"],
)
def test_a_mean_and_std_that_the_settings_do_not_show(processor, options, tmp_path):
    assert_served(tmp_path, own_scores(*save_vit(tmp_path, processor())), **options)


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.LevitImageProcessor(size={"shortest_edge": 32}, crop_size=SIDES),
        lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=SIDES),
        lambda: transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size=SIDES),
        lambda: transformers.LlavaImageProcessor(
            do_pad=True, size={"shortest_edge": 32}, crop_size=SIDES
        ),
    ],
    ids=["a margin of its own", "bgr", "a crop that pads", "padding to a square"],
)
def test_other_ways_of_a_processor(processor, tmp_path):
    assert_served(tmp_path, own_scores(*save_vit(tmp_path, processor())))


def test_a_processor_that_cannot_be_matched_is_never_served_unasked(tmp_path, caplog):
    # It pads only to the right and below, and after it normalises.
    size = {"max_height": 32, "max_width": 32}
    padding = transformers.ViTImageProcessor(size=size, do_pad=True, pad_size=SIDES)
    save_vit(model := tmp_path / "model", padding)
    (images := tmp_path / "images").mkdir()
    images, out = save_images([*IMAGES, *map(ImageOps.mirror, IMAGES)], images), tmp_path / "out"
    for data, options in ((images, {}), (images, {"squash": True}), (None, {"squash": False})):
        with pytest.raises(DfbnetError, match=r"answers differ from those with its ViT.*--expect"):
            optimize(model, data, out, **options)
        assert not out.exists()
    optimize(model, images, out, squash=True, mean=(0.5,) * 3, std=(0.5,) * 3)
    assert "other pixels than from its own processor: on 22 images" in caplog.text


def test_a_change_that_the_user_asks_for_is_reported(tmp_path, caplog):
    save_vit(tmp_path / "model")
    optimize(tmp_path / "model", None, tmp_path / "out", squash=False)
    assert "answers differ from those with its ViTImageProcessor" in caplog.text


def test_labels_numbered_from_one(tmp_path):
    own = own_scores(*save_vit(tmp_path, labels=dict(enumerate(NAMES, start=1))))
    with pytest.raises(DfbnetError, match=r"id2label .* from 1 to 4.*Pass --labels"):
        optimize(tmp_path, None, tmp_path / "out")
    assert assert_served(tmp_path, own, labels=tmp_path / "config.json").labels == NAMES


@pytest.mark.parametrize("inside", ["", "onnx"])
def test_an_optimum_export(inside, tmp_path):
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, image_std=0.2)
    network, _ = save_vit(folder := tmp_path / "trees", processor)
    (folder / "model.safetensors").unlink()
    (folder / inside).mkdir(exist_ok=True)
    axes = {"pixel_values": {0: "n", 2: "h", 3: "w"}}
    options = {"input_names": ["pixel_values"], "dynamic_axes": axes, "dynamo": False}
    file = folder / inside / "model.onnx"
    torch.onnx.export(network, (torch.zeros(2, 3, 32, 32),), file, **options)
    shutil.copy(file, file.with_stem("model_quantized"))
    for place in (folder, file):
        metadata = assert_served(place, own_scores(network, processor))
        assert (metadata.name, metadata.labels) == ("trees", NAMES)
    file.rename(file.with_stem("model_fp16"))
    with pytest.raises(DfbnetError, match="several models; name one"):
        load_model(ModelRequest(str(folder)))


def save_lora(tmp_path, classes=None):
    """With `classes`, it trains a head of its own, as PEFT's guide to images does."""
    _, processor = save_vit(base := tmp_path / "base")
    head = {"num_labels": classes, "ignore_mismatched_sizes": True} if classes else {}
    network = transformers.AutoModelForImageClassification.from_pretrained(base, **head)
    saved = ["classifier"] if classes else None
    linear = [name for name, part in network.vit.named_modules() if isinstance(part, nn.Linear)]
    config = peft.LoraConfig(
        r=2, target_modules=linear[:3], modules_to_save=saved, init_lora_weights=False
    )
    adapted = peft.get_peft_model(network, config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    return tmp_path / "lora", own_scores(adapted, processor)


@pytest.mark.parametrize(("classes", "labels"), [(None, NAMES), (3, "012"), (4, "0123")])
def test_a_lora_adapter(classes, labels, tmp_path):
    assert assert_served(*save_lora(tmp_path, classes)).labels == tuple(labels)


def test_an_adapter_that_cannot_be_merged_says_why(tmp_path, monkeypatch):
    folder, _ = save_lora(tmp_path)
    request = ModelRequest(str(folder))
    transformers.ViTModel.from_pretrained(tmp_path / "base").save_pretrained(tmp_path / "base")
    with pytest.raises(DfbnetError, match=r"has classifier\.bias, which would be random"):
        load_model(request)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(DfbnetError, match=r"base cannot be loaded.*base_model_name_or_path"):
        load_model(request)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(DfbnetError, match=r"pip install peft.*merge_and_unload"):
        load_model(request)


def test_a_timm_wrapper(tmp_path):
    published = timm.get_pretrained_cfg("test_resnet").to_dict(remove_source=True)
    fields = {"architecture": "test_resnet", "num_classes": 4, "label_names": list(NAMES)}
    config = transformers.TimmWrapperConfig.from_dict(fields | {"pretrained_cfg": published})
    network = transformers.TimmWrapperForImageClassification(config).eval()
    network.timm_model.load_state_dict(timm.create_model("test_resnet", num_classes=4).state_dict())
    nn.init.normal_(network.timm_model.fc.weight, std=5)
    network.save_pretrained(folder := tmp_path / "model")
    own = own_scores(network, transformers.AutoImageProcessor.from_pretrained(folder))
    with Classifier.load(optimize(folder, None, tmp_path / "out").bundle) as classifier:
        answers = classifier.classify(IMAGES)
    np.testing.assert_allclose([item.probabilities for item in answers], own, atol=1e-3)
    assert answers[0].label in NAMES


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Part"}}),
        (
            "preprocessor_config.json",
            {"image_processor_type": "Theirs", "auto_map": {"AutoImageProcessor": "theirs.Part"}},
        ),
    ],
)
def test_a_models_own_code_is_never_run_nor_offered(file, changes, tmp_path, monkeypatch):
    save_vit(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | changes))
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    with pytest.raises(DfbnetError, match="custom code"):
        load_model(ModelRequest(str(tmp_path)))
    assert not (tmp_path / "ran").exists()


def refusal(status):
    response = httpx.Response(status, request=httpx.Request("HEAD", "http://hub.invalid"))
    return HfHubHTTPError("refused", response=response)


@pytest.mark.parametrize(
    ("name", "cause", "message"),
    [
        ("runs/bets", refusal(403), r"folder at runs/bets \(did you mean runs/best\?\).*no such"),
        ("owner/model", refusal(429), r"^owner/model is no folder here, and the hub limits.*429"),
        ("owner/model", refusal(503), r"^owner/model is no folder here, and the hub has failed"),
        ("run/best", ConnectionError(), r"did you mean runs/best\?.*the hub cannot be reached"),
        ("runs/best/modle.onnx", None, r"did you mean runs/best/model\.onnx\?\)$"),
        ("rnus", None, r"did you mean runs\?.*neither timm nor torchvision"),
        ("runs/", None, r"runs/ has no config\.json.*such as runs/best$"),
    ],
)
def test_a_mistyped_folder(name, cause, message, tmp_path, monkeypatch):
    def download(*_):
        raise LocalEntryNotFoundError("Please check your connection") from cause

    monkeypatch.setattr(places, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    (best := tmp_path / "runs" / "best").mkdir(parents=True)
    for file in ("config.json", "model.onnx"):
        (best / file).write_text(json.dumps({}))
    with pytest.raises(DfbnetError, match=message) as error:
        load_model(ModelRequest(name))
    assert "connection" not in str(error.value)
