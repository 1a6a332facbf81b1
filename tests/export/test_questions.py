"""What a model does not say of itself is asked for, all at once, and never assumed."""

import shlex

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from onnx_models import HEAD, IMAGES, SOFTMAX, images, node, own_outputs, save_model, served_from
from PIL import Image
from scipy.special import expit, softmax
from torch import nn
from torchvision import transforms

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.export import optimize
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.named_preprocessing import IMAGENET
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import prepared
from dfbnet.models.loaders.questions import UnansweredError

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("shared_exports")]

SQUASH = {"preprocessing": "imagenet-squash"}
AS_KERAS = {
    "source": images("n", 16, 16, 3),
    "before": [node("Transpose", ["image"], ["x"], perm=(0, 3, 1, 2))],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def load(model, **options):
    model = model if isinstance(model, nn.Module) else str(model)
    return Teacher.load(OptimizerSettings(model, None, "unused", **options), None)


def asked(model, **options):
    with pytest.raises(UnansweredError) as refusal:
        load(model, **options)
    return refusal.value


@pytest.mark.slow
def test_one_message_has_all_that_is_missing_and_a_command_that_runs(path, command, tmp_path):
    save_model(path, source=images("n", 3, "h", "w"), head=np.tile(HEAD, 250))
    out, no_data = tmp_path / "my bundle", tmp_path / "never listed"
    assert "Image size:" in command("attach", path, "--out", out, "--data", no_data, status=1).err
    *lines, pasted = command("optimize", path, "--out", out, status=1).err.splitlines()
    topics = [line.partition(":")[0] for line in lines if line.startswith("  - ")]
    assert topics == [f"  - {n}" for n in ("Image size", "Preprocessing", "Outputs", "Labels")]
    assert not out.exists()
    command(*shlex.split(pasted)[1:])
    manifest = Bundle.open(out).manifest
    assert (manifest.preprocessing.scaled, manifest.labels[0]) == ((256, 256), "tench")


@pytest.mark.parametrize(
    ("file", "options", "missing", "likeliest"),
    [
        ({}, {}, "resized or normalised.", {"preprocessing": "imagenet"}),
        (AS_KERAS, {}, "resized or normalised.", {"preprocessing": "keras"}),
        ({}, {"resize": 20}, "are normalised.", {"preprocessing": "imagenet"}),
        ({}, IMAGENET, "are resized.", {"squash": True}),
        (
            {"metadata": {"Image.NominalPixelRange": "Normalized_0_1"}},
            {},
            "resized.",
            {"squash": True},
        ),
    ],
)
def test_half_a_preprocessing_is_not_completed(file, options, missing, likeliest, path):
    refusal = asked(save_model(path, after=[SOFTMAX], **file), **options)
    assert missing in str(refusal)
    assert refusal.likeliest == likeliest
    load(path, **options, **likeliest)


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax", "Sigmoid"])
def test_a_file_that_ends_in_its_activation_needs_no_task(last, path):
    teacher = load(save_model(path, after=[node(last, ["logits"], ["y"])]), **SQUASH)
    assert teacher.metadata.task.is_multi_label == (last == "Sigmoid")


@pytest.mark.parametrize(
    ("options", "likeliest"),
    [
        ({}, "one_label"),
        ({"flag": ["1=0.2"]}, "one_label"),
        ({"tag_threshold": 0.3}, "multi_label"),
    ],
)
def test_logits_need_one(options, likeliest, path):
    assert asked(save_model(path), **SQUASH, **options).likeliest == {likeliest: True}


@pytest.mark.slow
@pytest.mark.parametrize("task", ["one_label", "multi_label"])
def test_the_task_that_is_stated_makes_the_scores(task, path, tmp_path):
    logits = own_outputs(save_model(path))
    served = served_from(optimize(path, None, tmp_path / "b", **SQUASH, **{task: True}).bundle)
    own = softmax(logits, axis=1) if task == "one_label" else expit(logits)
    np.testing.assert_allclose(served, own, atol=1e-4)


def test_a_bad_file_of_labels_hides_no_other_question(path, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("0 oak\n1 elm\n2 ash\n3 fir")
    refusal = str(asked(save_model(path), labels=labels, min_recall=0.9))
    assert all(words in refusal for words in ("--preprocessing", "--multi-label", "is ambiguous"))


def test_one_number_may_be_a_rating(path):
    refusal = asked(save_model(path, head=HEAD[:, :1]), **SQUASH)
    assert "such as a rating or an embedding, pass --keep-if RULE or --raw" in str(refusal)
    assert not refusal.likeliest
    out_of_ten = [node("Sigmoid", ["logits"], ["p"]), node("Mul", ["p", "ten"], ["y"])]
    with pytest.raises(DfbnetError, match="from 0 to 10, which is a raw score"):
        load(save_model(path, head=HEAD[:, :1], after=out_of_ten, ten=np.float32(10)), **SQUASH)


def test_one_probability_behind_a_slice_gets_no_second_sigmoid(path):
    second = [SOFTMAX, node("Gather", ["y", "one"], ["p"], axis=1)]
    teacher = load(
        save_model(path, head=HEAD[:, :2], after=second, one=[1]), **SQUASH, one_label=True
    )
    batch = torch.cat([prepared(image, teacher.preprocessing) for image in IMAGES])
    served = teacher.task.scores(teacher.network(batch))[:, 1:]
    np.testing.assert_allclose(served, own_outputs(path), atol=1e-4)


@pytest.mark.slow
def test_own_weights_say_nothing_of_the_task_or_the_classes(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "w.pth")
    refusal = asked("test_resnet", weights=weights)
    assert refusal.likeliest == {"one_label": True, "labels": "numbers"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/test_resnet.r160_in1k", "torchvision/squeezenet1_1"])
def test_a_published_model_needs_no_option(name, monkeypatch):
    for library, function in ((timm, "create_model"), (torchvision.models, "get_model")):
        build = getattr(library, function)
        monkeypatch.setattr(library, function, lambda name, build=build, **_: build(name))
    metadata = load(name).metadata
    assert (metadata.labels[0], metadata.aliases[0], metadata.task.kind) == (
        "tench",
        "n01440764",
        "one-label",
    )


def by_processor(kind):
    return lambda image: getattr(transformers, kind)()(image, return_tensors="pt")["pixel_values"]


def by_torchvision(*steps):
    compose = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(**IMAGENET)])
    return lambda image: compose(image)[None]


def as_keras_does(scale):
    def prepare(image):
        pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None].float()
        # The same sums as `tf.image.resize`.
        return scale(nn.functional.interpolate(pixels, (224, 224), mode="bilinear"))

    return prepare


def per_channel(*values):
    return torch.tensor(values).view(3, 1, 1)


@pytest.mark.parametrize(
    ("name", "theirs"),
    {
        "imagenet": by_torchvision(transforms.Resize(256), transforms.CenterCrop(224)),
        "imagenet-squash": by_torchvision(transforms.Resize((224, 224))),
        "clip": by_processor("CLIPImageProcessorPil"),
        "siglip": by_processor("SiglipImageProcessorPil"),
        "vit": by_processor("ViTImageProcessorPil"),
        "keras": as_keras_does(lambda x: x),
        "keras-0-1": as_keras_does(lambda x: x / 255),
        "keras-tf": as_keras_does(lambda x: x / 127.5 - 1),
        "keras-caffe": as_keras_does(lambda x: x.flip(1) - per_channel(103.939, 116.779, 123.68)),
        "keras-torch": as_keras_does(lambda x: transforms.Normalize(**IMAGENET)(x / 255)),
    }.items(),
)
def test_a_named_preprocessing_gives_its_librarys_pixels(name, theirs):
    preprocessing, questions = PreprocessingOptions(preprocessing=name).over_file(
        "m", (3, 224, 224)
    )
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 402, 3), np.uint8))
    levels = (
        (prepared(image, preprocessing) - theirs(image)).abs().max() * 255 * min(preprocessing.std)
    )
    assert (levels < 1, questions) == (True, ())


def test_resize_alone_means_a_crop():
    preprocessing, _ = PreprocessingOptions(resize=256, preprocessing="keras").over_file(
        "m", (3, 224, 224)
    )
    assert (preprocessing.resize, preprocessing.squash) == (256, False)


def test_a_named_preprocessing_leaves_whole_numbers_as_they_are():
    levels = {"mean": (0,) * 3, "std": (1 / 255,) * 3}
    preprocessing, _ = PreprocessingOptions(preprocessing="imagenet").over_file(
        "m", (3, 299, 299), implied=levels
    )
    assert (preprocessing.scaled, preprocessing.mean, preprocessing.std) == (
        (342, 342),
        *levels.values(),
    )
