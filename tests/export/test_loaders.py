"""Whatever form a model comes in, its served full model gives the answers of its own code."""

import json
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from tokenizers.processors import TemplateProcessing
from torch import nn
from torchvision import transforms

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.export import export_network, optimize
from dfbnet.export.optimizer.forks import choose_forks
from dfbnet.export.optimizer.task_choice import TaskOptions
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.named_preprocessing import IMAGENET
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest
from dfbnet.models.loaders.torch_files import describe_module
from dfbnet.models.tracing.onnx_graph import OnnxGraph
from helpers import CAT, build_plans, save_images

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("shared_exports"),
]

SIZES = [(97, 64), (50, 81), (120, 47), (61, 70), (75, 75)]
IMAGES = [
    Image.open(path).convert("RGB").resize(size)
    for path in sorted(CAT.parent.glob("*.*g"))
    for size in SIZES
]
SCALE = [transforms.ToTensor(), transforms.Normalize(**IMAGENET)]
CROP = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32), *SCALE])
AS_CROP = {"size": 32, "squash": False, **IMAGENET}
STATED = AS_CROP | {"one_label": True}
PROMPTS = ["a photo of a cat", "a rocket", "horse"]
TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
TINY_VIT |= {"image_size": 32, "num_labels": 3, "initializer_range": 0.3}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Too few for a proof, so `optimize` goes straight to a bundle of the model alone."""
    return save_images(IMAGES, tmp_path_factory.mktemp("images"))


class Small(nn.Module):
    """`reshape` writes a fixed batch size into an export."""

    def __init__(self, classes=3, channels=3, size=(32, 32)):
        super().__init__()
        self.conv = nn.Conv2d(channels, 8, 5, 4, 2)
        self.fc = nn.Linear(size[0] * size[1] // 2, classes)
        nn.init.normal_(self.fc.weight, std=0.1)

    def forward(self, images):
        return self.fc(self.conv(images).relu().reshape(images.shape[0], -1))


class AsKeras(Small):
    def forward(self, pixels):
        return super().forward(pixels.float().permute(0, 3, 1, 2) / 127.5 - 1).softmax(dim=1)


def batch_of(prepare):
    return torch.stack([prepare(image) for image in IMAGES])


def assert_served(model, expected, folder, out, precisions=("fp32",), **options):
    for precision in precisions:
        result = optimize(model, folder, out / precision, precision=precision, **options)
        with Classifier.load(result.bundle) as classifier:
            answers = classifier.classify(IMAGES)
        served = [answer.probabilities for answer in answers]
        allowed = 1e-3 if precision == "fp32" else 2e-2
        np.testing.assert_allclose(served, np.asarray(expected.detach()), atol=allowed)
        assert np.ptp(served, axis=0).max() > 0.05, "the model must tell the images apart"
        build_plans(Bundle.open(result.bundle), out)
    return Bundle.open(result.bundle).manifest


def save_transformers(kind, folder, **changes):
    if kind == "resnet":
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 3}
        config = transformers.ResNetConfig(**sizes)
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    elif kind == "dinov2":
        config = transformers.Dinov2Config(**TINY_VIT | {"image_size": 64})
        crop = {"height": 32, "width": 32}
        processor = transformers.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=crop)
    else:
        config = transformers.ViTConfig(**TINY_VIT | changes, intermediate_size=32)
        processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    network = transformers.AutoModelForImageClassification.from_config(config).eval()
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return network, processor


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vit", "resnet", "dinov2"])
def test_a_transformers_folder(kind, folder, tmp_path):
    network, processor = save_transformers(kind, tmp_path / "model")
    expected = network(**processor(IMAGES, return_tensors="pt")).logits.softmax(dim=1)
    manifest = assert_served(tmp_path / "model", expected, folder, tmp_path)
    assert manifest.labels == ("LABEL_0", "LABEL_1", "LABEL_2")


@pytest.mark.slow
def test_a_model_that_tells_of_its_sigmoids_is_served_with_them(folder, tmp_path):
    network, processor = save_transformers(
        "vit", tmp_path / "vit", problem_type="multi_label_classification"
    )
    expected = network(**processor(IMAGES, return_tensors="pt")).logits.sigmoid()
    assert assert_served(tmp_path / "vit", expected, folder, tmp_path).task.kind == "multi-label"

    many = nn.Sequential(Small(), nn.Sigmoid())
    expected = many(batch_of(CROP))
    assert assert_served(many, expected, folder, tmp_path, **AS_CROP).task.has_tags
    file = to_onnx(many, torch.zeros(1, 3, 32, 32), tmp_path / "many.onnx", True)
    manifest = assert_served(file, expected, folder, tmp_path, **AS_CROP, top_label=True)
    assert manifest.task.kind == "top-sigmoid"


def test_sigmoids_behind_a_clamp_do_not_get_a_second_one():
    network = nn.Sequential(Small(), nn.Sigmoid(), nn.Hardtanh(1e-6, 1 - 1e-6))
    model = describe_module(network, PreprocessingOptions(size=32))
    teacher, images = Teacher(model, asked=TaskOptions(multi_label=True)), batch_of(CROP)
    torch.testing.assert_close(teacher.task.scores(teacher.network(images)), network(images))


@pytest.mark.slow
def test_the_top_of_very_small_sigmoids_is_the_models_own(folder, tmp_path):
    network = Small()
    nn.init.constant_(network.fc.bias, -25)
    optimize(network, folder, tmp_path, **AS_CROP, top_label=True)
    with Classifier.load(tmp_path) as classifier:
        served = [answer.probabilities for answer in classifier.classify(IMAGES)]
    np.testing.assert_allclose(served, network(batch_of(CROP)).sigmoid().detach(), rtol=1e-3)


def save_zero_shot(kind, folder):
    words = ["<pad>", "a", "photo", "of", "cat", "rocket", "horse", "<end>"]
    backend = Tokenizer(WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = Whitespace()
    backend.post_processor = TemplateProcessing("$A <end>", special_tokens=[("<end>", 7)])
    inputs = ["input_ids", "attention_mask"] if kind == "clip" else ["input_ids"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", model_input_names=inputs
    )
    tower = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    text = {"vocab_size": 8, "max_position_embeddings": 8, "eos_token_id": 7, "bos_token_id": None}
    vision = tower | {"image_size": 32, "patch_size": 8}
    config = transformers.AutoConfig.for_model(kind, text_config=tower | text, vision_config=vision)
    network = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():
        network.logit_scale.fill_(2.5)
        getattr(network, "logit_bias", torch.zeros(1)).fill_(-1)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    for part in (network, tokenizer, processor):
        part.save_pretrained(folder)
    padding = {"padding": "max_length", "max_length": 8} if kind == "siglip" else {"padding": True}
    texts = tokenizer(PROMPTS, return_tensors="pt", **padding)
    return network(**texts, **processor(IMAGES, return_tensors="pt")).logits_per_image


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "multi_label"), [("clip", False), ("siglip", True)])
def test_a_zero_shot_model_gives_its_own_scores_without_its_text_tower(
    kind, multi_label, folder, tmp_path
):
    logits = save_zero_shot(kind, tmp_path / "model")
    (prompts := tmp_path / "prompts.txt").write_text(
        "\n".join(f"{text[-3:]}\t{text}" for text in PROMPTS)
    )
    expected = logits.sigmoid() if multi_label else logits.softmax(dim=1)
    options = {"prompts": prompts, "multi_label": multi_label}
    if multi_label:
        with pytest.raises(DfbnetError, match="Pass --tag-threshold"):
            optimize(tmp_path / "model", None, tmp_path / "out", **options)
        options["tag_threshold"] = 0.1
    manifest = assert_served(tmp_path / "model", expected, folder, tmp_path, ["fp16"], **options)
    assert manifest.labels == ("cat", "ket", "rse")
    weights = Checkpoint.load(tmp_path / "fp16" / manifest.checkpoint.name).network.state_dict()
    # The embeddings of the words, and of their places.
    assert not any(weight.shape == (8, 16) for weight in weights.values())


@pytest.mark.slow
def test_a_transformer_is_cut_between_its_blocks(tmp_path):
    save_transformers("vit", tmp_path, num_hidden_layers=3)
    forks = choose_forks(Teacher(load_model(ModelRequest(str(tmp_path)))))
    assert [fork.layout for fork in forks] == ["tokens", "tokens"]
    assert 0.2 < forks[0].work < forks[1].work <= 0.75


@pytest.mark.slow
def test_a_timm_name_with_weights_that_were_trained_squashed(folder, tmp_path):
    network = timm.create_model("test_vit", img_size=32, num_classes=3).eval()
    nn.init.normal_(network.head.weight, std=0.3)
    torch.save(network.state_dict(), weights := tmp_path / "w.pth")
    expected = network(batch_of(transforms.Compose([transforms.Resize((32, 32)), *SCALE])))
    options = {"weights": weights, "squash": True, "interpolation": "bilinear", **IMAGENET}
    assert_served("test_vit", expected.softmax(dim=1), folder, tmp_path, **options, one_label=True)


def to_onnx(network, example, path, dynamic, **options):
    axes = {"x:0": {0: "n"}} if dynamic else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (example,),
            path,
            input_names=["x:0"],
            **{"dynamo": False, "opset_version": 13, "dynamic_axes": axes} | options,
        )
    return path


def run_onnx(path, images):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.tensor(
        np.array([session.run(None, {"x:0": x[None]})[0][0] for x in images.numpy()])
    )


@pytest.mark.slow
def test_onnx_with_external_data_and_a_new_opset(folder, tmp_path):
    path = to_onnx(Small(), torch.zeros(2, 3, 32, 32), tmp_path / "m.onnx", True, opset_version=20)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data")
    expected = run_onnx(path, batch_of(CROP)).softmax(dim=1)
    manifest = assert_served(path, expected, folder, tmp_path, ("fp32", "fp16"), **STATED)
    assert manifest.main_stream.multiply_adds == 8 * 64 * 75 + 512 * 3
    with pytest.raises(DfbnetError, match="came as ONNX"):
        Classifier.load(tmp_path / "fp32", backend="torch")
    with pytest.raises(DfbnetError, match="reads other files"):
        OnnxGraph.parse(path.read_bytes())
    (tmp_path / "m.data").unlink()
    with pytest.raises(DfbnetError, match="must be beside it"):
        load_model(ModelRequest(str(path)))


@pytest.mark.slow
def test_onnx_as_keras_has_it(folder, tmp_path):
    example = torch.zeros(1, 24, 40, 3, dtype=torch.uint8)
    path = to_onnx(AsKeras(size=(24, 40)), example, tmp_path / "m.onnx", dynamic=False)
    pixels = batch_of(lambda image: torch.tensor(np.array(image.resize((40, 24), Image.BILINEAR))))
    assert_served(path, run_onnx(path, pixels), folder, tmp_path, ("fp32", "fp16"), squash=True)


@pytest.mark.slow
@pytest.mark.parametrize("exporter", [{}, {"dynamo": True, "opset_version": 18}], ids=str)
def test_an_onnx_transformer_with_a_fixed_batch(exporter, folder, tmp_path):
    network = timm.create_model("test_vit", img_size=32, num_classes=3, depth=2)
    nn.init.normal_(network.head.weight, std=0.3)
    options = {"opset_version": 17} | exporter
    path = to_onnx(network, torch.zeros(1, 3, 32, 32), tmp_path / "m.onnx", False, **options)
    expected = run_onnx(path, batch_of(CROP)).softmax(dim=1)
    assert_served(path, expected, folder, tmp_path, ("fp32", "fp16"), **STATED)


@pytest.mark.slow
def test_onnx_as_ultralytics_has_it(folder, tmp_path):
    network = nn.Sequential(Small(), nn.Softmax(dim=1))
    path = to_onnx(network, torch.zeros(1, 3, 32, 32), tmp_path / "best.onnx", dynamic=False)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "names": "{0:'a',1:'b',2:'c'}"})
    onnx.save(model, path)
    expected = run_onnx(path, batch_of(transforms.Compose(CROP.transforms[:-1])))
    assert assert_served(path, expected, folder, tmp_path).labels == ("a", "b", "c")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dynamic.pt2", "fixed.pt2", "traced.pt", "scripted.pt"])
def test_a_pytorch_file(form, folder, tmp_path):
    network, example = Small().eval(), (torch.zeros(2, 3, 32, 32),)
    if form.endswith(".pt2"):
        shapes = ({0: torch.export.Dim.DYNAMIC},) if form == "dynamic.pt2" else None
        program = torch.export.export(network, example, dynamic_shapes=shapes)
        torch.export.save(program, tmp_path / form)
    else:
        script = (
            torch.jit.trace(network, example) if "traced" in form else torch.jit.script(network)
        )
        script.save(tmp_path / form)
    expected = network(batch_of(CROP)).softmax(dim=1)
    assert_served(tmp_path / form, expected, folder, tmp_path, **STATED)
    with pytest.raises(DfbnetError, match="name it as MODEL"):
        load_model(ModelRequest("test_resnet", tmp_path / form))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)], ids=str)
@pytest.mark.parametrize("form", ["module", "onnx"])
def test_one_output_for_two_classes_of_grey_oblongs(ending, form, folder, tmp_path):
    logit = Small(classes=1, channels=1, size=(24, 40))
    model = nn.Sequential(logit, ending)
    if form == "onnx":
        model = to_onnx(model, torch.zeros(1, 1, 24, 40), tmp_path / "m.onnx", dynamic=True)
    steps = [transforms.Grayscale(), transforms.Resize((24, 40)), transforms.ToTensor()]
    yes = logit(batch_of(transforms.Compose([*steps, transforms.Normalize(0.4, 0.2)]))).sigmoid()
    preprocessing = {"size": 24, "width": 40, "squash": True, "mean": (0.4,) * 3, "std": (0.2,) * 3}
    preprocessing["one_label"] = not isinstance(ending, nn.Sigmoid)
    expected = torch.cat([1 - yes, yes], dim=1)
    assert_served(model, expected, folder, tmp_path, labels=["ok", "flawed"], **preprocessing)


@pytest.mark.slow
def test_a_module_that_takes_bgr_is_left_as_it_was(folder, tmp_path):
    network = Small().train()
    expected = network(batch_of(CROP).flip(1)).softmax(dim=1)
    manifest = assert_served(network, expected, folder, tmp_path, **STATED, channels="bgr")
    assert network.training
    stored = Checkpoint.load(tmp_path / "fp32" / manifest.checkpoint.name)
    assert (manifest.format_version, stored.description.format_version) == (4, 4)


@pytest.mark.slow
def test_export_network_can_squash(tmp_path):
    network = Small()
    preprocessing = {"size": 32, "squash": True, "interpolation": "bilinear", **IMAGENET}
    export_network([network], [nn.Identity()], tmp_path, labels=list("abc"), **preprocessing)
    expected = network(batch_of(transforms.Compose([transforms.Resize((32, 32)), *SCALE])))
    with Classifier.load(tmp_path) as classifier:
        served = [answer.probabilities for answer in classifier.classify(IMAGES)]
    np.testing.assert_allclose(served, expected.softmax(dim=1).detach(), atol=1e-3)


@pytest.mark.slow
def test_each_refusal_names_its_cause_and_the_way_on(folder, tmp_path, monkeypatch):
    def refused(model, message, **options):
        with pytest.raises(DfbnetError, match=message):
            optimize(model, folder, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()

    example = torch.zeros(1, 3, 32, 32)
    refused(nn.Sequential(Small(), nn.Softmax(1)), "add up to 1", size=32, multi_label=True)
    refused(nn.Conv2d(3, 3, 1), "not a classifier")
    plain = to_onnx(Small(), example, tmp_path / "plain.onnx", True)
    refused(plain, "leave out --size", size=64)
    refused(plain, "--prompts is for CLIP and SigLIP", prompts=["a", "b"])
    refused(plain, "has its own weights", weights=plain)
    refused(plain, "full model's own answers", precision="int8")
    plain.write_bytes(plain.read_bytes()[:100])
    refused(plain, "damaged")
    refused(tmp_path / "absent.onnx", "there is no model file")
    torch.save(Small().state_dict(), tmp_path / "w.pth")
    refused(tmp_path / "w.pth", "name the architecture")

    network, _ = save_transformers("vit", tmp_path / "headless")
    network.vit.save_pretrained(tmp_path / "headless")
    refused(tmp_path / "headless", "no trained classifier")
    save_zero_shot("clip", tmp_path / "clip")
    refused(tmp_path / "clip", "classes with --prompts")
    refused(tmp_path / "clip", "add up to 1", prompts=PROMPTS, multi_label=True)
    refused(
        tmp_path / "clip", "8 tokens that the model reads; shorten", prompts=["a", "a cat " * 5]
    )
    save_transformers("vit", tmp_path / "vit")
    monkeypatch.setitem(sys.modules, "transformers", None)
    refused(tmp_path / "vit", "an extra; `pip install transformers")
    (tmp_path / "vit" / "config.json").write_text(json.dumps({}))
    refused(tmp_path / "vit", "neither timm's nor transformers'")
