"""Names for a pretrained model's classes."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from timm.data.imagenet_info import ImageNetInfo

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.loaders.label_files import read_labels
from dfbnet.models.loaders.pretrained import Pretrained
from dfbnet.models.loaders.questions import Question

log = logging.getLogger(__name__)

IMAGENET_CLASSES = 1000


class Labels(NamedTuple):
    names: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    questions: tuple[Question, ...] = ()


def choose_labels(classes: int, given: Path | Sequence[str] | None, model: Pretrained) -> Labels:
    numbers = tuple(map(str, range(classes)))
    given = given and spelt_out(given, classes)
    if isinstance(given, Path):
        try:
            names = read_labels(given, classes)
        except DfbnetError as error:
            return Labels(numbers, questions=(Question(f"Labels: {error}"),))
    elif given is not None:
        if len(names := tuple(given)) != classes:
            raise DfbnetError(f"there are {len(given)} labels, and the model has {classes} classes")
    elif len(names := model.labels) == 1 and classes == 2:
        names = (f"not {names[0]}", names[0])
    if len(names) != classes:
        return Labels(numbers, questions=_questions(classes, model))
    _warn_of_duplicates(names)
    is_imagenet = classes == IMAGENET_CLASSES and names[0].startswith("tench")
    return Labels(names, imagenet_labels()[1] if is_imagenet else ())


def spelt_out(given: Path | Sequence[str], classes: int) -> Path | Sequence[str]:
    """Instead of a file, `--labels` may be the word `imagenet` or `numbers`."""
    if not isinstance(given, Path) or given.is_file():
        return given
    if given == Path("imagenet"):
        return imagenet_labels()[0]
    return tuple(map(str, range(classes))) if given == Path("numbers") else given


def _questions(classes: int, model: Pretrained) -> tuple[Question, ...]:
    ways, likeliest = "--labels FILE, or --labels numbers", "numbers"
    if model.no_labels_reason:
        problem = model.no_labels_reason
    elif model.labels:
        problem = f"the model has {classes} classes, but names {len(model.labels)}"
    elif classes == IMAGENET_CLASSES:
        problem = "the model has 1,000 classes, which may be ImageNet's or your own"
        ways = f"--labels imagenet, {ways}"
        likeliest = "numbers" if model.is_fine_tuned else "imagenet"
    else:
        log.info("The %d classes are named by their numbers; --labels gives them names", classes)
        return ()
    return (Question(f"Labels: {problem}. Pass {ways}", {"labels": likeliest}),)


def _warn_of_duplicates(labels: tuple[str, ...]) -> None:
    if repeated := [label for label, uses in Counter(labels).items() if uses > 1]:
        log.warning(
            "%d labels name more than one class, such as %r for the classes %s. Only class_id "
            "tells those answers apart; to change that, give each its own name in --labels",
            len(repeated),
            repeated[0],
            " and ".join(str(index) for index, name in enumerate(labels) if name == repeated[0]),
        )


@cache
def imagenet_labels() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Each class's usual name, and its WordNet id."""
    info = ImageNetInfo()
    ids = tuple(info.label_names())
    names = [info.label_name_to_description(item).partition(",")[0] for item in ids]
    # A crane is a bird and a machine.
    uses = Counter(names)
    labels = (n if uses[n] == 1 else f"{n} ({item})" for n, item in zip(names, ids, strict=True))
    return tuple(labels), ids
