"""A source's images with their true classes, from a table's labels or from class folders."""

import logging
import os
import sys
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines import storage
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import class_folders, match_labels
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.sources.listing import SourceName, WithColumn, column_of
from dfbnet.engines.sources.sampling import MAX_IMAGES, Drawn, Sampler
from dfbnet.engines.sources.splits import is_not_held_out, training_parts

log = logging.getLogger(__name__)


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
    """All the images, or those of the training split, and the name of each one's class."""
    # Without folders of its own, `train` is a class, as in railways.
    if any(path.is_dir() for path in Path(source, "train").glob("[!.@#]*")):
        source = WithColumn(str(Path(source, "train")), column_of(source))
    sampler = Sampler(source, sys.maxsize, is_not_held_out)
    # A table of paths is a split by its own name, whatever its images are called.
    lists = (item.file.name for item in sampler.sources if item.kind in ("table", "list"))
    if tables := training_parts(PurePath(name).name for name in lists):
        sampler.sources = [i for i in sampler.sources if PurePath(i.file.name).name in tables]
        log.info("Training only on the training split, such as %s", sampler.sources[0].file)
    every = sampler.draw()
    drawn = _training_split(every)
    if len(drawn) < len(every):
        log.info("Leaving out %s images that are not for training", f"{len(every) - len(drawn):,}")
    has_labels = any(item.file.label for item in drawn)
    if has_labels:
        names: list[str] | None = _stated_labels(sampler, drawn)
    else:
        names = _folder_classes(sampler, drawn, is_whole=len(drawn) == len(every))
    if names:
        origin, classes = "labels" if has_labels else "folders", sorted({*names})
        log.info("%d classes, by the %s: %s", len(classes), origin, ", ".join(classes[:5]))
    return [item.image for item in drawn], names


def _training_split(drawn: list[Drawn]) -> list[Drawn]:
    """Splits are the first folders or archives in which the paths differ, if they are named so."""
    places = [PurePath("/", _absolute(item.file.name)) for item in drawn]
    depth = len(_common_folder(places).parts)
    parts = [place.parts[depth] if len(place.parts) > depth + 1 else "" for place in places]
    chosen = training_parts(parts)
    if any(place.parts[depth] == "train" and len(place.parts) > depth + 2 for place in places):
        chosen.add("train")
    return [item for item, part in zip(drawn, parts, strict=True) if part in chosen] or drawn


def _class_ids(
    sampler: Sampler, drawn: list[Drawn], metadata: ModelMetadata
) -> NDArray[np.intp] | None:
    stated = {item.file.label for item in drawn if item.file.label}
    if all(label.lstrip("-").isdecimal() for label in stated) and stated - {*metadata.labels}:
        # Nothing says that they are in the order of the model's outputs.
        log.info("The labels in %s are numbers with no names, so they are not used", sampler.name)
        stated.clear()
    names = _stated_labels(sampler, drawn) if stated else _folder_classes(sampler, drawn)
    if not names:
        return None
    kind = "label" if stated else "folder"
    return np.array(match_labels(names, metadata.labels, metadata.aliases, kind), np.intp)


def _stated_labels(sampler: Sampler, drawn: list[Drawn]) -> list[str]:
    if sampler.with_two_labels:
        raise DfbnetError(f"{sampler.with_two_labels} has more than one label in {sampler.name}")
    if lacking := next((item.file for item in drawn if not item.file.label), None):
        raise DfbnetError(f"{lacking} has no label, and other images have theirs")
    return [str(item.file.label) for item in drawn]


def _folder_classes(
    sampler: Sampler, drawn: list[Drawn], is_whole: bool = True
) -> list[str] | None:
    """`is_whole` is false once other splits have been left out."""
    loose = [item for item in drawn if item.unpacked is None]
    if loose and is_whole and [source.kind for source in sampler.sources] == ["folder"]:
        places = [PurePath(item.file.name) for item in loose]
        names = class_folders(PurePath(sampler.sources[0].file.name), places)
    else:
        places = [PurePath("/", i.unpacked or _absolute(i.file.name)) for i in loose or drawn]
        names = class_folders(_common_folder(places), places)
    if names and 0 < len(loose) < len(drawn):
        member = next(item for item in drawn if item.unpacked is not None)
        raise DfbnetError(
            f"{sampler.name} has both class folders and archives, with images such as "
            f"{member.file}. Unpack them into the class folders, or move them out"
        )
    return names


def _common_folder(places: list[PurePath]) -> PurePath:
    return PurePath(os.path.commonpath({place.parent for place in places}))


def _absolute(name: str) -> str:
    return name if storage.is_url(name) else str(Path(name).absolute())
