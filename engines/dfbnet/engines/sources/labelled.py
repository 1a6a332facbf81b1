"""A source's images with their true classes, from a table's labels or from class folders."""

import logging
import os
import re
import sys
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines import storage
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import class_folders, match_labels
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.sources.listing import SourceName
from dfbnet.engines.sources.sampling import MAX_IMAGES, Drawn, Sampler

log = logging.getLogger(__name__)

# A folder or a shard, such as `train-00000-of-00002.parquet`.
_TRAINING_PART = re.compile(r"train(?![a-z])")


def labelled_images(
    source: SourceName,
    metadata: ModelMetadata,
    no_labels: bool = False,
    max_images: int = MAX_IMAGES,
) -> tuple[list[ImageFile], NDArray[np.intp] | None]:
    """A sample of the images and, if the source has labels, their class ids."""
    drawn, truth = (sampler := Sampler(source, max_images)).draw(), None
    # One label cannot say which tags an image has, and a filter has no classes of its own.
    if not (no_labels or metadata.task.is_multi_label or metadata.task.is_raw):
        try:
            truth = _class_ids(sampler, drawn, metadata)
        except DfbnetError as error:
            raise DfbnetError(f"{error}. If they are not classes, pass --no-labels") from error
    return [item.image for item in drawn], truth


def training_images(source: SourceName) -> tuple[list[ImageFile], list[str] | None]:
    """All the images, or those of the part called `train`, and the name of each one's class."""
    drawn = (sampler := Sampler(source, sys.maxsize)).draw()
    if any(item.file.label for item in drawn):
        places = [PurePath("/", _absolute(item.file.name)) for item in drawn]
        depth = len(_common_folder(places).parts)
        # An archive's members are under its name, and a class folder may be called `train` too.
        training = [
            item
            for item, place in zip(drawn, places, strict=True)
            if _TRAINING_PART.match(place.parts[depth]) and item.file.label != place.parts[depth]
        ]
        drawn = training if all(item.file.label for item in training) and training else drawn
        return [item.image for item in drawn], _stated_labels(drawn)
    root, places = _places(sampler, drawn)
    inside = [n for n, place in enumerate(places) if place.is_relative_to(root / "train")]
    # Without folders of its own, `train` is a class, as in railways.
    if inside and (names := class_folders(root / "train", [places[n] for n in inside])):
        return [drawn[n].image for n in inside], names
    return [item.image for item in drawn], _folder_classes(sampler, drawn)


def _class_ids(
    sampler: Sampler, drawn: list[Drawn], metadata: ModelMetadata
) -> NDArray[np.intp] | None:
    stated = {item.file.label for item in drawn if item.file.label}
    if all(label.lstrip("-").isdecimal() for label in stated) and stated - {*metadata.labels}:
        # Nothing says that they are in the order of the model's outputs.
        log.info("The labels in %s are numbers with no names, so they are not used", sampler.name)
        stated.clear()
    names = _stated_labels(drawn) if stated else _folder_classes(sampler, drawn)
    if not names:
        return None
    kind = "label" if stated else "folder"
    return np.array(match_labels(names, metadata.labels, metadata.aliases, kind), np.intp)


def _stated_labels(drawn: list[Drawn]) -> list[str]:
    if lacking := next((item.file for item in drawn if not item.file.label), None):
        raise DfbnetError(f"{lacking} has no label, and other images have theirs")
    return [str(item.file.label) for item in drawn]


def _folder_classes(sampler: Sampler, drawn: list[Drawn]) -> list[str] | None:
    loose = [item for item in drawn if item.unpacked is None]
    names = class_folders(*_places(sampler, loose or drawn))
    if names and 0 < len(loose) < len(drawn):
        member = next(item for item in drawn if item.unpacked is not None)
        raise DfbnetError(
            f"{sampler.name} has both class folders and archives, with images such as "
            f"{member.file}. Unpack them into the class folders, or move them out"
        )
    return names


def _places(sampler: Sampler, drawn: list[Drawn]) -> tuple[PurePath, list[PurePath]]:
    """The folder that would hold the class folders, and each image's path."""
    is_one_folder = [source.kind for source in sampler.sources] == ["folder"]
    if is_one_folder and all(item.unpacked is None for item in drawn):
        return PurePath(sampler.sources[0].file.name), [PurePath(i.file.name) for i in drawn]
    places = [PurePath("/", item.unpacked or _absolute(item.file.name)) for item in drawn]
    return _common_folder(places), places


def _common_folder(places: list[PurePath]) -> PurePath:
    return PurePath(os.path.commonpath({place.parent for place in places}))


def _absolute(name: str) -> str:
    return name if storage.is_url(name) else str(Path(name).absolute())
