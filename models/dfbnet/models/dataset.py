"""Image files as batches. Only their paths stay in memory, so a data set may be of any size."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import DfbnetError, ImageError, UnreadableError
from dfbnet.engines.images.decoder_pool import decode_files
from dfbnet.engines.images.digests import digest
from dfbnet.engines.images.folders import left_out, require_few_skipped
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.sources.labelled import training_images
from dfbnet.engines.sources.listing import SourceName
from dfbnet.engines.storage import redacted
from dfbnet.engines.terminal import track

log = logging.getLogger(__name__)

# More would tell no more about thresholds, and their scores are all held in memory.
MAX_HELD_OUT = 20_000


@dataclass(frozen=True)
class Images(data.Dataset[Tensor]):
    paths: Sequence[ImageFile]
    preprocessing: Preprocessing
    resizing: Resizing = "exact"

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Sequence[int]) -> Tensor:
        """uint8 NHWC."""
        return torch.from_numpy(np.stack([self.pixels(row) for row in rows]))

    def pixels(self, row: int) -> Pixels:
        return to_pixels(self.paths[row], self.preprocessing, resize=RESIZERS[self.resizing])

    def batches(
        self, batches: Sequence[Tensor], decoders: int = 0, pinned: bool = False
    ) -> Iterator[Tensor]:
        """Pinning makes a context on PyTorch's current GPU."""
        loader = data.DataLoader(
            self,
            batch_size=None,
            sampler=[rows.tolist() for rows in batches],
            num_workers=decoders,
            pin_memory=pinned,
            # With its own generator, the loader leaves training's random numbers alone.
            generator=torch.Generator(),
        )
        return iter(loader)

    def select(self, rows: Tensor) -> Self:
        return replace(self, paths=[self.paths[row] for row in rows.tolist()])


@dataclass(frozen=True)
class Dataset:
    labels: tuple[str, ...]
    images: Images
    classes: Tensor
    # A digest of each image's pixels.
    digests: Tensor
    # A hash of all the pixels and classes, for telling one run's data from another's.
    fingerprint: str

    def __len__(self) -> int:
        return len(self.classes)

    def split(self, held_out_share: float, seed: int) -> tuple[Self, Self]:
        """The training part and the held-out part, each with the same mix of classes."""
        share = min(held_out_share, MAX_HELD_OUT / len(self))
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        shuffled = self.classes[order]
        held_out = torch.zeros(len(self), dtype=torch.bool)
        for class_id, label in enumerate(self.labels):
            members = order[shuffled == class_id]
            if len(members) < 2:
                raise DfbnetError(f"the class {label!r} needs at least 2 readable images")
            held_out[members[: max(1, int(len(members) * share))]] = True
        return self._select(~held_out), self._select(held_out)

    def _select(self, chosen: Tensor) -> Self:
        images = self.images.select(chosen.nonzero()[:, 0])
        return replace(
            self, images=images, classes=self.classes[chosen], digests=self.digests[chosen]
        )


def load_dataset(source: SourceName, preprocessing: Preprocessing) -> Dataset:
    paths, names = training_images(source)
    ids, name = (
        {label: n for n, label in enumerate(sorted({*(names or ())}))},
        redacted(str(source)),
    )
    if not names or len(ids) < 2:
        raise DfbnetError(
            f"{name} needs one folder of images per class, or a label column, and at least two "
            "classes"
        )
    name_of = dict[ImageFile, str](zip(paths, names, strict=True))
    readable = {
        path: digest(pixels.tobytes()) for path, pixels in readable_images(paths, preprocessing)
    }
    if not readable:
        raise DfbnetError(f"no image in {name} can be read")
    classes = torch.tensor([ids[name_of[path]] for path in readable])
    digests = torch.tensor(list(readable.values()))
    fingerprint = hashlib.sha256(torch.stack([digests, classes]).numpy().data)
    images = Images(list(readable), preprocessing)
    return Dataset(tuple(ids), images, classes, digests, fingerprint.hexdigest())


def readable_images(
    paths: Sequence[ImageFile], preprocessing: Preprocessing
) -> Iterator[tuple[ImageFile, Pixels]]:
    """Skips corrupted images now, not hours into a run. A file that cannot be read raises."""
    decoded, skipped = chain.from_iterable(decode_files(paths, preprocessing)), 0
    for path, result in zip(track(paths, "Reading images"), decoded, strict=True):
        if isinstance(result, UnreadableError):
            raise left_out(path, result)
        if isinstance(result, ImageError):
            log.warning("Skipped %s: %s", path, result)
            require_few_skipped(skipped := skipped + 1, len(paths))
        else:
            yield path, result
