"""The real jobs: a model, its options, and a folder with `traffic/` and `test/`."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dfbnet.engines.images.folders import find_images
from dfbnet.engines.runtime.task import Classes, Floats


@dataclass(frozen=True)
class Workload:
    folder: str
    title: str
    # The model's name in timm's table.
    network: str
    # `{}` stands for the folder.
    model_options: tuple[str, ...]
    # Each class's share of the traffic, where `test` has other shares.
    class_shares: tuple[float, ...] = ()
    # Use only this many images from the start of the traffic.
    images: int | None = None
    # The seed of a new order for the traffic. 0 keeps its order.
    reshuffle: int = 0
    # Options that change no score of the model, so that jobs can share those.
    decision: tuple[str, ...] = ()

    def traffic(self, folder: Path, work: Path) -> Path:
        if self.images is None and not self.reshuffle:
            return folder / "traffic"
        shutil.rmtree(links := work / "traffic", ignore_errors=True)
        links.mkdir()
        paths = find_images(folder / "traffic")[: self.images]
        if self.reshuffle:
            random.Random(self.reshuffle).shuffle(paths)
        # The order of the names decides which images the search gets, and which the proof.
        for number, path in enumerate(paths):
            (links / f"{number:06}{path.suffix}").symlink_to(path.resolve())
        return links

    def weights(self, count: int, truth: Classes | None) -> Floats:
        """Each test image's share of the traffic."""
        if not self.class_shares:
            return np.full(count, 1 / count)
        assert truth is not None
        return np.asarray((self.class_shares / np.bincount(truth))[truth])


_VIT, _VIT_LARGE = "vit_base_patch16_224", "vit_large_patch14_clip_224"
_CUT = ("--resize", "224")
# The jobs' ONNX files have no metadata.
ONNX_OPTIONS = ("--preprocessing", "imagenet", *_CUT, "--one-label")
_NO_INT8 = ("--precision", "fp32")
_SCORER = (
    *("{}/scorer.onnx", "--preprocessing", "siglip", "--also-return", "embedding"),
    *("--exact-resize", *_NO_INT8),
)
WORKLOADS = {
    "scenes": Workload("scenes", "ViT-B/16, a transformers folder", _VIT, ("{}/model",)),
    "resnet": Workload("imagenet", "ResNet-50", "resnet50", ("timm/resnet50.a1_in1k", *_CUT)),
    "vit": Workload("imagenet", "ViT-B/16", _VIT, ("google/vit-base-patch16-224",)),
    "grocery": Workload(
        "grocery",
        "ResNet-50, an ONNX file",
        "resnet50",
        ("{}/model.onnx", "--labels", "{}/labels.txt", *ONNX_OPTIONS),
    ),
    "densenet": Workload(
        "imagenet", "DenseNet-121", "densenet121", ("timm/densenet121.ra_in1k", *_CUT)
    ),
    # `make_jobs.py` builds these.
    "stream": Workload("stream", "ViT-B/16", _VIT, ("{}/model",), images=14_000),
    # A what-if, for `--costs` alone.
    "stream-as-large": Workload(
        "stream", "ViT-B/16, priced as ViT-L/14", _VIT_LARGE, ("{}/model",), images=14_000
    ),
    "clothing": Workload("clothing", "DINOv2-large", _VIT_LARGE, ("{}/model",)),
    "rare": Workload(
        "rare",
        "ResNet-50, with a flag",
        "resnet50",
        (
            "{}/model.onnx",
            "--labels",
            "{}/labels.txt",
            "--flag",
            "street=0.2",
            *ONNX_OPTIONS,
            *_NO_INT8,
        ),
        class_shares=(0.98, 0.02),
    ),
    "zero-shot": Workload(
        "scenes",
        "SigLIP, with six prompts",
        _VIT,
        ("google/siglip-base-patch16-224", "--prompts", "{}/prompts.txt", *_NO_INT8),
    ),
    "scenes-cut": Workload(
        "scenes", "ViT-B/16, with a cut", _VIT, ("{}/model",), decision=("--accept-above", "0.8")
    ),
    # The rules' numbers are the traffic's quantiles: 98% for `boat`, 95% and 90% for the others.
    "content": Workload(
        "curation", "SigLIP, by content", _VIT, _SCORER, decision=("--keep-if", "boat>0.0586")
    ),
    "beauty": Workload(
        "curation",
        "SigLIP, by beauty",
        _VIT,
        _SCORER,
        decision=("--keep-if", "beauty>0.042", "--keep-if", "watermark<-0.01345"),
    ),
    "tags": Workload("scenes", "ViT-B/16, with five tags", _VIT, ("{}/tagger", *_NO_INT8)),
}
