"""Names for a pretrained model's classes."""

import logging
from collections import Counter
from pathlib import Path

from timm.data.imagenet_info import ImageNetInfo

from dfbnet.engines.errors import DfbnetError

log = logging.getLogger(__name__)

_IMAGENET_CLASSES = 1000


def choose_labels(
    classes: int, file: Path | None, published: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The labels, and their aliases."""
    if file:
        return read_labels(file, classes), ()
    if len(published) == classes:
        return published, ()
    if classes == _IMAGENET_CLASSES:
        log.info("The 1,000 classes are taken to be ImageNet's; if they are not, pass --labels")
        return imagenet_labels()
    log.warning("The %d classes are named by their numbers; --labels gives them names", classes)
    return tuple(map(str, range(classes))), ()


def read_labels(path: Path, classes: int) -> tuple[str, ...]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DfbnetError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise DfbnetError(f"{path} is not UTF-8 text; save it as UTF-8")
    # Text pasted from a page has no-break spaces, which no folder's name would match.
    labels = tuple(" ".join(words) for words in map(str.split, text.split("\n")) if words)
    if len(labels) != classes:
        raise DfbnetError(
            f"{path} has {len(labels)} labels, and the model has {classes} classes; "
            "write one label per line, in the order of the model's outputs"
        )
    return labels


def imagenet_labels() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Each class's usual name, and its WordNet id."""
    info = ImageNetInfo()
    ids = tuple(info.label_names())
    names = [info.label_name_to_description(item).partition(",")[0] for item in ids]
    # A crane is a bird and a machine.
    uses = Counter(names)
    labels = (n if uses[n] == 1 else f"{n} ({item})" for n, item in zip(names, ids, strict=True))
    return tuple(labels), ids
