"""open_clip's models, ensembles of prompts, and NaFlex."""

import json
import sys

import numpy as np
import open_clip
import pytest
import torch
import transformers
from onnx_models import IMAGES, scores_of
from safetensors.torch import save_file
from torch.nn import functional

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.export import optimize
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.teacher import Teacher

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_exports")]

PROMPTS = {"fox": ["a fox", "a fox at night", "one old fox"], "owl": ["an owl"], "elk": ["an elk"]}
VISION = {"image_size": 32, "patch_size": 8, "width": 16, "head_width": 8, "layers": 1}
MODEL = {"embed_dim": 8, "vision_cfg": VISION, "text_cfg": {"width": 8, "heads": 1, "layers": 1}}


@pytest.fixture
def prompts(tmp_path):
    rows = [f"{label}\t{text}" for label, own in PROMPTS.items() for text in own]
    # A class's prompts need not be together.
    (path := tmp_path / "prompts.txt").write_text("\n".join([rows[0], *rows[3:], *rows[1:3]]))
    return path


def save_open_clip(folder, preprocessing=None, **more):
    torch.manual_seed(0)
    folder.mkdir()
    config = {"model_cfg": MODEL | more, "preprocess_cfg": preprocessing or {}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    weights = open_clip.CLIP(**MODEL | more).state_dict()
    save_file(weights, folder / "open_clip_model.safetensors")
    return folder


@torch.no_grad()
def own_logits(name, pretrained=None):
    model, transform = open_clip.create_model_from_pretrained(name, pretrained)
    tokenizer = open_clip.get_tokenizer(name)
    each = [model.eval().encode_text(tokenizer(own), normalize=True) for own in PROMPTS.values()]
    classes = functional.normalize(torch.stack([own.mean(dim=0) for own in each]))
    embeddings = model.encode_image(torch.stack([*map(transform, IMAGES)]), normalize=True)
    return model.logit_scale.exp() * embeddings @ classes.T + (model.logit_bias or 0)


def load(model, **options):
    return Teacher.load(OptimizerSettings(str(model), None, "out", **options), None)


def test_a_folder_is_served_with_one_class_for_each_label(prompts, tmp_path):
    folder = save_open_clip(tmp_path / "model")
    expected = own_logits(f"local-dir:{folder}").softmax(dim=1)
    assert np.ptp(expected.numpy(), axis=0).max() > 0.1
    bundle = optimize(folder, None, tmp_path / "b", prompts=prompts, device="cpu").bundle
    with Classifier.load(bundle) as classifier:
        answers = classifier.classify(IMAGES)
    np.testing.assert_allclose([item.probabilities for item in answers], expected, atol=1e-3)
    assert [item.label for item in answers] == [[*PROMPTS][n] for n in expected.argmax(dim=1)]


@pytest.mark.parametrize("mode", ["squash", "longest"])
def test_its_own_preprocessing_and_sigmoids(mode, prompts, tmp_path):
    settings = {"resize_mode": mode, "fill_color": 90, "mean": [0.5] * 3, "std": [0.4] * 3}
    folder = save_open_clip(tmp_path / "model", settings, init_logit_bias=-1)
    teacher = load(f"local-dir:{folder}", prompts=prompts, top_label=True)
    assert teacher.model.has_known_preprocessing
    expected = own_logits(f"local-dir:{folder}").sigmoid()
    np.testing.assert_allclose(scores_of(teacher), expected, atol=1e-4)


def test_an_architecture_by_name_with_the_users_weights(prompts, tmp_path, monkeypatch):
    weights = save_open_clip(tmp_path / "model") / "open_clip_model.safetensors"
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", MODEL)
    with pytest.raises(DfbnetError, match="weights do not say"):
        load("open_clip/Tiny", prompts=prompts, weights=weights)
    teacher = load("open_clip/Tiny", prompts=prompts, weights=weights, preprocessing="clip")
    expected = own_logits("Tiny", str(weights)).softmax(dim=1)
    np.testing.assert_allclose(scores_of(teacher), expected, atol=1e-4)


def test_each_refusal_names_the_way_on(prompts, tmp_path, monkeypatch):
    def refused(model, message, given=prompts):
        with pytest.raises(DfbnetError, match=message):
            load(model, prompts=given)

    refused(folder := save_open_clip(tmp_path / "model"), "classes with --prompts", None)
    refused(folder, "longer than the 77 tokens", ["a fox", "an owl " * 40])
    refused("open_clip/ViT-B-32", "ViT-B-32.NAME, with one of .*laion2b")
    refused("open_clip/ViT-B-32.openai", "write open_clip/ViT-B-32-quickgelu.openai")
    refused("open_clip/ViT-B-33.openai", "has no 'ViT-B-33'")
    transformers.Siglip2Config().save_pretrained(tmp_path / "naflex")
    refused(tmp_path / "naflex", "NaFlex.*google/siglip2-base-patch16-224")
    (folder / "open_clip_model.safetensors").unlink()
    refused(folder, "weights.*could not be loaded")
    monkeypatch.setitem(sys.modules, "open_clip", None)
    refused(folder, "needs the open_clip extra")
