"""A folder of class folders, decoded into memory and split for training."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dfbnet.engines.errors import DfbnetError, ImageError
from dfbnet.engines.folders import class_folders, find_images
from dfbnet.engines.images import to_pixels
from dfbnet.engines.schema import Preprocessing
from dfbnet.engines.terminal import track

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    labels: tuple[str, ...]
    pixels: Tensor
    classes: Tensor

    def __len__(self) -> int:
        return len(self.classes)

    def split(self, held_out_share: float, seed: int) -> tuple["Dataset", "Dataset"]:
        """The training part and the held-out part, each with the same mix of classes."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        held_out = torch.zeros(len(self), dtype=torch.bool)
        for class_id, label in enumerate(self.labels):
            members = order[self.classes[order] == class_id]
            if len(members) < 2:
                raise DfbnetError(f"the class {label!r} needs at least 2 readable images")
            held_out[members[: max(1, int(len(members) * held_out_share))]] = True
        return self._select(~held_out), self._select(held_out)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.pixels.numpy().data)
        digest.update(self.classes.numpy().data)
        return digest.hexdigest()

    def _select(self, rows: Tensor) -> "Dataset":
        return Dataset(self.labels, self.pixels[rows], self.classes[rows])


def load_dataset(folder: Path, preprocessing: Preprocessing) -> Dataset:
    if (folder / "train").is_dir() and not _is_class_folder(folder / "train"):
        folder /= "train"
    paths = find_images(folder)
    names = class_folders(folder, paths) or []
    ids = {label: index for index, label in enumerate(sorted(set(names)))}
    if len(ids) < 2:
        raise DfbnetError(f"{folder} needs one folder of images per class, and at least two")

    pixels = np.empty((len(paths), *preprocessing.shape), np.uint8)
    classes: list[int] = []
    for path, name in track(list(zip(paths, names, strict=True)), "Reading images"):
        try:
            pixels[len(classes)] = to_pixels(path, preprocessing)
        except ImageError as error:
            log.warning("Skipped %s: %s", path, error)
        else:
            classes.append(ids[name])
    return Dataset(tuple(ids), torch.from_numpy(pixels[: len(classes)]), torch.tensor(classes))


def _is_class_folder(folder: Path) -> bool:
    """Tells the class "train", as in railways, from the training part of a data set."""
    return class_folders(folder, find_images(folder)) is None
