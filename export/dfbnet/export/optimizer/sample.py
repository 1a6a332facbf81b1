"""The sample: unlabelled images, in groups of near-duplicates, without its unreadable files."""

import logging
from collections.abc import Container, Iterable, Set
from dataclasses import dataclass, replace

import numpy as np

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.calibration.certify import there_are
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.digests import digest
from dfbnet.engines.images.groups import group_files, thumbnail
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.sources.listing import SourceName
from dfbnet.engines.sources.sampling import MAX_IMAGES, shuffled_images
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.models.dataset import Images, readable_images

log = logging.getLogger(__name__)

MIN_IMAGES = 20


class TooFewImagesError(DfbnetError):
    pass


@dataclass(frozen=True)
class Sample:
    """A sample's length is its number of groups, which are in random order.

    Image n stands for group n. The search takes those from the front, so no fold or held-out part
    of it can divide a group. The proof gets all the other groups, with all their images.
    """

    # Without exact duplicates: one for each group, and then the groups' other images.
    images: Images
    # For each image: the digest of its pixels, and its group.
    digests: tuple[int, ...]
    groups: tuple[int, ...]
    # For each file that was read, the number of its image.
    drawn: tuple[int, ...]

    def __len__(self) -> int:
        return max(self.groups) + 1

    def require_enough_to_search(self) -> None:
        if len(self) < MIN_IMAGES:
            raise NoGainError(
                f"choosing exits takes at least {MIN_IMAGES} different images, and "
                f"{there_are(len(self.drawn), len(self))}"
            )

    def select(self, numbers: Iterable[int]) -> Images:
        return replace(self.images, paths=[self.images.paths[n] for n in numbers])

    def digests_of(self, groups: Container[int]) -> tuple[int, ...]:
        """Both digests of each image in these groups, as a checkpoint records them."""
        numbers = [number for number, group in enumerate(self.groups) if group in groups]
        files = (digest(path.read_bytes()) for path in self.select(numbers).paths)
        return (*(self.digests[number] for number in numbers), *files)

    def groups_among(self, digests: Set[int]) -> set[int]:
        """The groups that have an image with one of these digests."""
        images = zip(self.groups, self.digests, self.images.paths, strict=True)
        return {
            group
            for group, of_pixels, path in images
            if of_pixels in digests or digest(path.read_bytes()) in digests
        }

    def starting_with(self, groups: Container[int]) -> "Sample":
        """The same sample, with these groups moved to the front."""
        order = sorted(range(len(self)), key=lambda group: group not in groups)
        order += range(len(self), len(self.digests))
        place = np.argsort(order).tolist()
        return Sample(
            self.select(order),
            tuple(self.digests[number] for number in order),
            tuple(place[self.groups[number]] for number in order),
            tuple(place[number] for number in self.drawn),
        )


def read_sample(
    source: SourceName, preprocessing: Preprocessing, resizing: Resizing, most: int = MAX_IMAGES
) -> Sample:
    """The images are resized as they will be in service."""
    paths: list[ImageFile] = []
    digests, thumbnails = [], []
    for path, pixels in readable_images(shuffled_images(source, most), preprocessing):
        paths.append(path)
        digests.append(digest(pixels.tobytes()))
        thumbnails.append(thumbnail(pixels))
    if (different := len(set(digests))) < MIN_IMAGES:
        raise TooFewImagesError(
            f"{source} holds {different} different readable images; it takes at least "
            f"{MIN_IMAGES}, and about 2,000 for good results"
        )
    # Each group is placed by one given file, so that a large group tends to come no earlier.
    groups = np.unique(group_files(paths, thumbnails), return_inverse=True)[1]
    shuffled = np.random.default_rng(0).permutation(len(paths))
    chosen = shuffled[np.unique(groups[shuffled], return_index=True)[1]].tolist()
    log.info("%s images, in %s groups of near-duplicates", f"{len(paths):,}", f"{len(chosen):,}")
    files: dict[int, int] = {}
    for file in (*chosen, *range(len(paths))):
        files.setdefault(digests[file], file)
    numbers = {key: number for number, key in enumerate(files)}
    return Sample(
        Images([paths[file] for file in files.values()], preprocessing, resizing),
        tuple(files),
        tuple(groups[list(files.values())].tolist()),
        tuple(numbers[key] for key in digests),
    )
