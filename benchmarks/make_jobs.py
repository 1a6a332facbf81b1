"""Builds the jobs `stream`, `rare`, `zero-shot`, `tags` and `curation`, and two of clothing.

It takes two public sets of images, neither of which states a licence, so neither is in the project:
Intel's scene classification challenge (luangtatipsy/intel-image-classification on GitHub), and
Zhou and Zhang's 2,000 scenes with five tags (itanvir/miml-classification). Splits are seeded.
The clothing is Alexey Grigorev's product images (alexeygrigorev/clothing-dataset, CC0).
"""

import csv
import math
import random
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import timm
import torch
import typer
from onnx_ir.passes.common import NameFixPass
from PIL import Image
from timm.data.transforms_factory import create_transform
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    AutoTokenizer,
)

from dfbnet.engines.terminal import run_program, track

RARE_CLASS, RARE_SHARE = "street", 0.02
_RARE_TRAFFIC, _FITTING = 13_000, 600
_STREAM_TEST, _CLOTHING_TRAFFIC, _CLOTHING_TEST = 2_000, 2_400, 1_000
_CURATION_TRAFFIC, _CURATION_TEST = 8_000, 3_000
_SIGLIP = "google/siglip-base-patch16-224"
_VIT, _DINOV2 = "google/vit-base-patch16-224", "facebook/dinov2-large"
_PROMPTS = {
    "buildings": "This is a photo of buildings.",
    "forest": "This is a photo of a forest.",
    "glacier": "This is a photo of a glacier.",
    "mountain": "This is a photo of a mountain.",
    "sea": "This is a photo of the sea.",
    "street": "This is a photo of a street.",
}
# Each head is the first prompt's embedding, less the second's.
_CURATION_HEADS = {
    "boat": ("This is a photo of a boat.",),
    "beauty": ("a beautiful, award-winning photo", "a dull, ordinary snapshot"),
    "watermark": ("a photo with a watermark or text on it", "a clean photo"),
}


def make_stream(intel: Path, model: Path, out: Path) -> None:
    """All of Intel's images, for the model of `scenes`. The traffic's names give its order."""
    labelled = sorted(intel.glob("datasets/seg_t*/*/*.jpg"))
    shuffle = random.Random(0).shuffle
    shuffle(labelled)
    for path in labelled[:_STREAM_TEST]:
        _copy([path], out / "test" / path.parent.name)
    traffic = [*labelled[_STREAM_TEST:], *sorted(intel.glob("datasets/seg_pred/*.jpg"))]
    shuffle(traffic)
    (out / "traffic").mkdir(exist_ok=True)
    for number, path in enumerate(traffic):
        shutil.copy(path, out / "traffic" / f"{number:05}.jpg")
    shutil.copytree(model, out / "model")


def make_live_model(stream: Path) -> None:
    """ResNet-50, as ViT-B is too slow for a live server on a CPU."""
    images = random.Random(0).sample(sorted(stream.glob("test/*/*.jpg")), _FITTING)
    (stream / "fitted-on.txt").write_text("".join(f"{path.name}\n" for path in images))
    save_fitted_resnet({path: path.parent.name for path in images}, stream)


def make_clothing(clone: Path, head_file: Path, out: Path) -> None:
    """DINOv2-large with a garment head. `test` has images that neither it nor the traffic has."""
    head = np.load(head_file)
    labels, used = head["labels"].tolist(), {*head["files"], *head["fitted_on"]}
    _copy([clone / name for name in head["files"]], out / "traffic")
    with (clone / "images.csv").open() as file:
        rows = {f"images/{row['image']}.jpg": row["label"] for row in csv.DictReader(file)}
    rest = [name for name in sorted(rows.keys() - used) if rows[name] in labels]
    for name in random.Random(0).sample([n for n in rest if (clone / n).exists()], _CLOTHING_TEST):
        _copy([clone / name], out / "test" / rows[name])
    model = AutoModelForImageClassification.from_pretrained(
        _DINOV2,
        id2label=dict(enumerate(labels)),
        label2id={label: index for index, label in enumerate(labels)},
    )
    model.classifier.load_state_dict({key: torch.tensor(head[key]) for key in ("weight", "bias")})
    model.save_pretrained(out / "model")
    AutoImageProcessor.from_pretrained(_DINOV2).save_pretrained(out / "model")


def make_clothing_resnet(clone: Path, out: Path) -> None:
    """ResNet-50, which a CPU can serve. `test` has all the images that are left."""
    with (clone / "images.csv").open() as file:
        labels = {
            clone / f"images/{row['image']}.jpg": row["label"] for row in csv.DictReader(file)
        }
    images = sorted(path for path in labels if path.exists())
    random.Random(0).shuffle(images)
    fitting = [path for path in images if labels[path] not in ("Not sure", "Other", "Skip")][
        :_FITTING
    ]
    rest = [path for path in images if path not in fitting]
    _copy(rest[:_CLOTHING_TRAFFIC], out / "traffic")
    _copy(rest[_CLOTHING_TRAFFIC:], out / "test")
    save_fitted_resnet({path: labels[path] for path in fitting}, out)


def make_rare(intel: Path, out: Path) -> None:
    """ResNet-50 with a head for street or not. `test` has far more streets than the traffic."""
    images = sorted(intel.glob("datasets/seg_t*/*/*.jpg"))
    random.Random(0).shuffle(images)
    fitting, rest = images[:_FITTING], images[_FITTING:]
    in_traffic = round(RARE_SHARE * _RARE_TRAFFIC)
    for label, count in (("other", _RARE_TRAFFIC - in_traffic), (RARE_CLASS, in_traffic)):
        own = [path for path in rest if (path.parent.name == RARE_CLASS) == (label == RARE_CLASS)]
        _copy(own[:count], out / "traffic")
        _copy(own[count:], out / "test" / label)

    model, features = _resnet_features(fitting)
    is_rare = torch.tensor([[path.parent.name == RARE_CLASS] for path in fitting]).float()
    head = _logistic_regression(features, is_rare)
    head.bias.add_(math.log(RARE_SHARE / (1 - RARE_SHARE)) - is_rare.mean().logit())
    _save_onnx(nn.Sequential(model, head), ["other", RARE_CLASS], out)


def make_tagger(miml: Path, out: Path) -> None:
    """ViT-B with five sigmoids, saved by transformers."""
    with (miml / "miml_dataset/miml_labels_1.csv").open() as file:
        (_, *tags), *rows = csv.reader(file)
    model = AutoModelForImageClassification.from_pretrained(
        _VIT,
        id2label=dict(enumerate(tags)),
        label2id={tag: index for index, tag in enumerate(tags)},
        problem_type="multi_label_classification",
        ignore_mismatched_sizes=True,
    ).eval()
    processor = AutoImageProcessor.from_pretrained(_VIT)
    features = _features(
        [miml / "miml_dataset/images" / name for name, *_ in rows],
        lambda image: model.vit(**processor(image, return_tensors="pt")).last_hidden_state[:, 0],
    )
    has_tag = torch.tensor([[float(cell) for cell in cells] for _, *cells in rows])
    model.classifier = _logistic_regression(features, has_tag)
    model.save_pretrained(out)
    processor.save_pretrained(out)


class _Scorer(nn.Module):
    def __init__(self, tower: nn.Module, directions: Sequence[Tensor]) -> None:
        super().__init__()
        self.tower = tower
        self.heads = nn.ModuleList(nn.Linear(len(item), 1, bias=False) for item in directions)
        for head, direction in zip(self.heads, directions, strict=True):
            head.weight = nn.Parameter(direction[None])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        embedding = functional.normalize(self.tower(images).pooler_output)
        return *(head(embedding) for head in self.heads), embedding


@torch.no_grad()
def make_curation(intel: Path, out: Path) -> None:
    """SigLIP's image tower as an ONNX file, with three raw scores and its embedding as outputs."""
    images = sorted(intel.glob("datasets/**/*.jpg"))
    chosen = random.Random(0).sample(images, _CURATION_TRAFFIC + _CURATION_TEST)
    for number, path in enumerate(chosen):
        folder = out / ("traffic" if number < _CURATION_TRAFFIC else "test")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{number:05}.jpg")

    model, tokenizer = AutoModel.from_pretrained(_SIGLIP), AutoTokenizer.from_pretrained(_SIGLIP)
    directions = []
    for prompts in _CURATION_HEADS.values():
        tokens = tokenizer([*prompts], padding="max_length", max_length=64, return_tensors="pt")
        texts = functional.normalize(model.get_text_features(**tokens).pooler_output)
        directions.append(texts[0] - texts[1:].sum(dim=0))
    exported = torch.onnx.export(
        _Scorer(model.vision_model, directions).eval(),
        (torch.zeros(2, 3, 224, 224),),
        output_names=[*_CURATION_HEADS, "embedding"],
        dynamic_shapes=[{0: "batch"}],
    )
    assert exported is not None
    # The exporter has also given the name `embedding` to the position embedding.
    NameFixPass()(exported.model)
    exported.save(out / "scorer.onnx", external_data=False)


def _copy(images: Sequence[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in images:
        shutil.copy(path, folder)


@torch.no_grad()
def _features(images: Sequence[Path], network: Callable[[Image.Image], Tensor]) -> Tensor:
    return torch.cat([network(Image.open(p).convert("RGB")) for p in track(images, "Scoring")])


def _resnet_features(images: Sequence[Path]) -> tuple[nn.Module, Tensor]:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
    prepare = create_transform(224, crop_pct=1, interpolation="bicubic")
    return model, _features(images, lambda image: model(prepare(image)[None]))


def save_fitted_resnet(labelled: dict[Path, str], out: Path) -> None:
    labels = sorted({*labelled.values()})
    model, features = _resnet_features([*labelled])
    wanted = torch.tensor([labels.index(label) for label in labelled.values()])
    head = _logistic_regression(features, functional.one_hot(wanted).float(), one_label=True)
    _save_onnx(nn.Sequential(model, head), labels, out)


def _save_onnx(model: nn.Module, labels: Sequence[str], out: Path) -> None:
    torch.onnx.export(
        model.eval(),
        (torch.zeros(2, 3, 224, 224),),
        out / "model.onnx",
        dynamic_shapes=[{0: "batch"}],
        external_data=False,
    )
    (out / "labels.txt").write_text("".join(f"{label}\n" for label in labels))


def _logistic_regression(features: Tensor, wanted: Tensor, one_label: bool = False) -> nn.Linear:
    """With scikit-learn's default penalty."""
    entropy = functional.cross_entropy if one_label else functional.binary_cross_entropy_with_logits
    head = nn.Linear(features.shape[1], wanted.shape[1])
    nn.init.zeros_(head.weight)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = entropy(head(features), wanted, reduction="sum")
        total = (total + head.weight.square().sum() / 2) / len(features)
        total.backward()
        return total

    optimiser.step(loss)
    return head.requires_grad_(False)


def make_jobs(
    data: Annotated[Path, typer.Option(help="The folder of jobs, which has scenes/.")],
    intel: Annotated[Path | None, typer.Option(help="A clone of Intel's images.")] = None,
    miml: Annotated[Path | None, typer.Option(help="A clone of Zhou and Zhang's images.")] = None,
    clothing: Annotated[Path | None, typer.Option(help="A clone of the clothing images.")] = None,
    clothing_head: Annotated[
        Path | None,
        typer.Option(
            help="An .npz file with the `weight`, `bias` and `labels` of a head for DINOv2, the "
            "images that it was `fitted_on`, and the `files` of the traffic."
        ),
    ] = None,
) -> None:
    """Build each job whose images are given."""
    torch.manual_seed(0)
    if (data / "scenes").exists():
        prompts = (f"{label}\t{prompt}\n" for label, prompt in _PROMPTS.items())
        (data / "scenes/prompts.txt").write_text("".join(prompts))
    if intel and not (data / "stream/model").exists():
        make_stream(intel, data / "scenes/model", data / "stream")
    if intel and not (data / "stream/labels.txt").exists():
        make_live_model(data / "stream")
    if intel and not (data / "rare/labels.txt").exists():
        make_rare(intel, data / "rare")
    if intel and not (data / "curation/scorer.onnx").exists():
        make_curation(intel, data / "curation")
    if miml and not (data / "scenes/tagger").exists():
        make_tagger(miml, data / "scenes/tagger")
    if clothing and not (data / "clothing-resnet/labels.txt").exists():
        make_clothing_resnet(clothing, data / "clothing-resnet")
    if clothing and clothing_head and not (data / "clothing/model").exists():
        make_clothing(clothing, clothing_head, data / "clothing")


if __name__ == "__main__":
    run_program(lambda: typer.run(make_jobs))
