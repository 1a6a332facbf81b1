"""What a model's file says of itself, in its metadata or in the files that were saved beside it."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.models.loaders.label_files import lines_of, parse_literal
from dfbnet.models.loaders.named_preprocessing import FROM_0_TO_1, FROM_0_TO_255, FROM_MINUS_1_TO_1
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import Activation, Processor
from dfbnet.models.loaders.processors import load_processor
from dfbnet.models.loaders.text_files import read_text
from dfbnet.models.loaders.timm_models import timm_preprocessing
from dfbnet.models.loaders.transformers_configs import activations_of, labels_of

log = logging.getLogger(__name__)

_LABEL_KEYS = ("names", "id2label", "labels", "class_names", "classes")
# ONNX's own keys for images, which Custom Vision and Windows ML write. Case is ignored.
_PIXEL_FORMATS = {"rgb8": "rgb", "bgr8": "bgr", "gray8": "grey"}
_PIXEL_RANGES = {
    "nominalrange_0_255": FROM_0_TO_255,
    "normalized_0_1": FROM_0_TO_1,
    "normalized_1_1": FROM_MINUS_1_TO_1,
    "nominalrange_16_235": {"mean": (-16 / 219,) * 3, "std": (1 / 219,) * 3},
}


@dataclass(frozen=True)
class Declared:
    """The fields after the first are those of `Pretrained`."""

    # Any fields of a `Preprocessing`.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    no_labels_reason: str = ""
    activations: tuple[Activation, ...] = ()
    processor: Processor | None = None


def declared_by(path: Path, metadata: Mapping[str, Any], options: PreprocessingOptions) -> Declared:
    stated = {
        key.lower(): value for key, value in {**_beside_a_conversion(path), **metadata}.items()
    }
    if str(stated.get("author")).startswith("Ultralytics") or stated.keys() >= {"imgsz", "names"}:
        declared = Declared(_ultralytics_preprocessing(path, stated), activations=("softmax",))
    elif any(key.startswith(("image.", "customvision.")) for key in stated):
        declared = Declared(_custom_vision_preprocessing(stated))
        if (listed := path.with_name("labels.txt")).is_file():
            declared = replace(declared, labels=lines_of(read_text(listed)))
    else:
        declared = _beside_an_optimum_export(path, options)
    # YOLOv5 declares only its names, and uses other preprocessing than Ultralytics.
    lists = (key for key in _LABEL_KEYS if str(stated.get(key)).startswith(("[", "{")))
    if not declared.labels and (key := next(lists, None)):
        declared = _with_labels(declared, stated[key], f"the {key!r} in {path}")
    return declared


def _with_labels(declared: Declared, given: Any, place: object) -> Declared:
    try:
        labels = parse_literal(given if isinstance(given, str) else json.dumps(given))
    except ValueError as error:
        return replace(declared, no_labels_reason=f"{place} {error}")
    return replace(declared, labels=labels, no_labels_reason="")


def _beside_a_conversion(path: Path) -> dict[str, Any]:
    """Ultralytics writes this file beside formats that hold no metadata, such as TensorFlow's."""
    stated, _ = _read(path.with_name("metadata.yaml"), yaml.safe_load)
    return stated if "imgsz" in stated else {}


def _read(file: Path, parse: Callable[[str], Any]) -> tuple[dict[str, Any], str]:
    """The file's content, or nothing and why. It may be another program's, so nothing raises."""
    try:
        found = parse(read_text(file)) if file.is_file() else {}
    except (DfbnetError, ValueError, yaml.YAMLError) as error:
        return {}, f"{file} lies beside the model, but cannot be read: {first_line(error)}"
    return found if isinstance(found, dict) else {}, ""


def _ultralytics_preprocessing(path: Path, stated: Mapping[str, Any]) -> dict[str, Any]:
    if (task := stated.get("task", "classify")) != "classify":
        raise DfbnetError(f"{path} is a model for the task {task!r}, and dfbnet serves classifiers")
    preprocessing: dict[str, Any] = FROM_0_TO_1 | {"squash": False}
    if sides := [int(side) for side in re.findall(r"\d+", str(stated.get("imgsz")))]:
        # Ultralytics crops a square, and squashes to any other shape.
        preprocessing |= {"size": sides[0], "width": sides[-1], "squash": sides[0] != sides[-1]}
    return preprocessing | ({"channels": "grey"} if str(stated.get("channels")) == "1" else {})


def _custom_vision_preprocessing(stated: Mapping[str, Any]) -> dict[str, Any]:
    def value(key: str) -> str:
        return str(stated.get(key, "")).lower()

    preprocessing: dict[str, Any] = dict(_PIXEL_RANGES.get(value("image.nominalpixelrange"), {}))
    if channels := _PIXEL_FORMATS.get(value("image.bitmappixelformat")):
        preprocessing["channels"] = channels
    for own, theirs in {"size": "targetheight", "width": "targetwidth"}.items():
        if (side := value(f"customvision.preprocess.{theirs}")).isdecimal() and int(side):
            preprocessing[own] = int(side)
    if method := value("customvision.preprocess.resizemethod"):
        preprocessing["squash"] = method == "stretch"
    return preprocessing


def _beside_an_optimum_export(path: Path, options: PreprocessingOptions) -> Declared:
    """On the hub, the graphs lie a folder further down."""
    folder = path.absolute().parent
    if folder.name == "onnx" and not (folder / "config.json").exists():
        folder = folder.parent
    config, problem = _read(file := folder / "config.json", json.loads)
    declared = Declared(no_labels_reason=problem)
    if {"model_type", "pretrained_cfg"} & config.keys():
        log.info("Reading %s, which lies beside the model", file)
        preprocessing = (
            timm_preprocessing(config["pretrained_cfg"]) if "pretrained_cfg" in config else {}
        )
        activations = activations_of(config) if "model_type" in config else ()
        declared = Declared(preprocessing, *labels_of(config, file), activations)
    if (
        declared.preprocessing
        or options.is_whole
        or not (folder / "preprocessor_config.json").is_file()
    ):
        return declared
    processor = load_processor(folder, is_grey=config.get("num_channels") == 1)
    return replace(declared, preprocessing=processor.fields, processor=processor)
