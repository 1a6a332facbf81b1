"""The sample: unlabelled images, each once, without its unreadable files."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.digests import digest
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.sources.sampling import MAX_IMAGES, SourceName, shuffled_images
from dfbnet.models.dataset import Images, readable_images

MIN_IMAGES = 20


class TooFewImagesError(DfbnetError):
    pass


@dataclass(frozen=True)
class Sample:
    """In random order. The search takes images from the front; the proof gets all the others."""

    images: Images
    # Of each image's pixels.
    digests: tuple[int, ...]
    # For each file that was read, the number of its image.
    drawn: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.digests)

    def select(self, numbers: Iterable[int]) -> Images:
        return replace(self.images, paths=[self.images.paths[n] for n in numbers])

    def seen(self, count: int) -> tuple[int, ...]:
        """What a checkpoint stores of the images that shaped it."""
        files = (digest(path.read_bytes()) for path in self.images.paths[:count])
        return (*self.digests[:count], *files)


def read_sample(
    source: SourceName, preprocessing: Preprocessing, resizing: Resizing, most: int = MAX_IMAGES
) -> Sample:
    """Its images are resized as they will be served."""
    distinct: dict[int, ImageFile] = {}
    drawn = []
    for path, pixels in readable_images(shuffled_images(source, most), preprocessing):
        drawn.append(digest(pixels.tobytes()))
        distinct.setdefault(drawn[-1], path)
    if len(distinct) < MIN_IMAGES:
        raise TooFewImagesError(
            f"{source} holds {len(distinct)} different readable images; it takes at least "
            f"{MIN_IMAGES}, and about two thousand to do well"
        )
    numbers = {key: number for number, key in enumerate(distinct)}
    images = Images(list(distinct.values()), preprocessing, resizing)
    return Sample(images, tuple(distinct), tuple(numbers[key] for key in drawn))
