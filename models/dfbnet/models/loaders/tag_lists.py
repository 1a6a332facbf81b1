"""A label file with a category for each tag, such as the `selected_tags.csv` of WD14's taggers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import Pretrained
from dfbnet.models.loaders.questions import Question
from dfbnet.models.loaders.text_files import read_text, readings

WD14_TAGS = "selected_tags.csv"

# Danbooru's categories, and the thresholds of WD14's own demo. That takes only the top rating.
_CATEGORIES = {"0": "general", "1": "artist", "3": "copyright", "4": "character", "5": "meta"}
_CATEGORIES |= {"9": "rating"}
_USUAL_THRESHOLDS = {"general": 0.35, "character": 0.85}
# The answers that a question about the preprocessing suggests.
_REPLACED = {"preprocessing", "squash"}


@dataclass(frozen=True)
class TagList:
    path: Path
    # By tag. Empty if the file has no such column.
    categories: Mapping[str, str]
    is_wd14: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        """A file that cannot be read has no categories. Reading its labels gives the reason."""
        try:
            header, *rows = next(readings(read_text(path)), ("", []))[1] or [[]]
        except DfbnetError:
            return cls(path, {})
        titles = [title.casefold() for title in header]
        if not {"name", "category"} <= {*titles}:
            return cls(path, {})
        is_wd14, cells = "tag_id" in titles, (dict(zip(titles, row, strict=False)) for row in rows)
        names = _CATEGORIES if is_wd14 else {}
        found = {row.get("name", ""): row.get("category", "").casefold() for row in cells}
        return cls(path, {tag: names.get(kind, kind) for tag, kind in found.items()}, is_wd14)

    def threshold_question(self) -> Question:
        kinds = dict.fromkeys(self.categories.values())
        usual = ",".join(f"{kind}={_USUAL_THRESHOLDS.get(kind, 0.5)}" for kind in kinds)
        return Question(
            f"Tag threshold: {self.path.name} has WD14's categories, which seldom use 0.5. Pass "
            "--tag-threshold with your code's value, or with one for each category",
            {"tag_threshold": usual},
        )

    def thresholds(self, text: str, labels: Sequence[str]) -> tuple[float, ...]:
        """From such as `general=0.35,character=0.85`, in the order of the labels."""
        given: dict[str, float] = {}
        for item in text.split(","):
            kind, _, number = (part.strip().casefold() for part in item.rpartition("="))
            kind = _CATEGORIES.get(kind, kind) if self.is_wd14 else kind
            if kind in given or not re.fullmatch(r"0?\.\d+|[01](\.0*)?", number):
                raise DfbnetError(
                    "--tag-threshold takes CATEGORY=P once for each category, with P from 0 to 1 "
                    f"and commas between them, not {item!r}"
                )
            given[kind] = float(number)
        if stray := next((label for label in labels if label not in self.categories), None):
            raise DfbnetError(f"{self.path} has no tag {stray!r}, so its category is not known")
        kinds = dict.fromkeys(self.categories[label] for label in labels)
        # Like WD14's, a command may well name a category that this model lacks.
        unknown = given.keys() - kinds.keys() - {*_CATEGORIES.values()}
        if odd := [*sorted(unknown), *(kind for kind in kinds if kind not in given)]:
            raise DfbnetError(
                f"--tag-threshold {'has' if unknown else 'lacks'} the category {odd[0]!r}, and "
                f"{self.path} has {', '.join(map(repr, kinds))}. Give each a threshold; 1 leaves "
                "its tags out"
            )
        return tuple(given[self.categories[label]] for label in labels)


def with_tags_beside(model: Pretrained, graph: Path) -> Pretrained:
    """A folder may hold other ONNX files too, so the tags must be as many as the outputs."""
    file, signature = graph.with_name(WD14_TAGS), model.onnx_signature
    tags = len(TagList.read(file).categories) if file.is_file() else None
    is_its_own = signature and math.prod(signature.output_shape) == tags
    return replace(model, tag_file=file) if is_its_own else model


def distrusting_config(model: Pretrained, options: PreprocessingOptions) -> Pretrained:
    """For a model with WD14's tags. Its config describes timm's usual crop, in RGB."""
    # The same config lies beside the ONNX file, which takes other values than it says.
    has_scale = model.onnx_signature is None or (options.mean and options.std)
    is_stated = options.states_a_cut and options.channels and has_scale
    if model.manifest or options.preprocessing or is_stated:
        return model
    is_for_bytes = model.onnx_signature is not None and model.onnx_signature.channels_last
    question = Question(
        "Preprocessing: WD14's taggers take BGR on a white square, which their files do not say. "
        "Pass --preprocessing wd14 for their ONNX files, or wd14-timm for their timm weights. If "
        "yours differs, pass --expect, or --channels, --mean and --std with --pad, --squash or "
        "--crop",
        {"preprocessing": "wd14" if is_for_bytes else "wd14-timm"},
        is_about_preprocessing=True,
    )
    others = (item for item in model.questions if not item.likeliest.keys() & _REPLACED)
    return replace(model, questions=(question, *others))
