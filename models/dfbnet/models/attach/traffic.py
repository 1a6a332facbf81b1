"""A folder of unlabelled images: some to learn from, and the rest left for `calibrate`."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.digests import digest
from dfbnet.engines.images.folders import find_images
from dfbnet.models.dataset import Images, readable_images

log = logging.getLogger(__name__)

MIN_IMAGES = 20
MAX_USED = 10_000
# Enough to prove a bound of 1%.
_ENOUGH_TO_CALIBRATE = 400


@dataclass(frozen=True)
class Traffic:
    # In random order.
    images: Images
    digests: tuple[int, ...]
    unused: int


def read_traffic(folder: Path, preprocessing: Preprocessing) -> Traffic:
    paths = find_images(folder)
    shuffled = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))]
    distinct: dict[int, Path] = {}
    unread = 0
    for path, pixels in readable_images(shuffled, preprocessing):
        distinct.setdefault(digest(pixels.tobytes()), path)
        if len(distinct) == 2 * MAX_USED:
            unread = len(paths) - 1 - shuffled.index(path)
            break
    count = len(distinct)
    if count < MIN_IMAGES:
        raise DfbnetError(
            f"{folder} holds {count} different readable images; it takes at least {MIN_IMAGES}, "
            "and about a thousand to do well"
        )
    left = min(count // 2, max(_ENOUGH_TO_CALIBRATE, count // 3))
    used = dict(list(distinct.items())[: min(MAX_USED, count - left)])
    files = (digest(path.read_bytes()) for path in used.values())
    unused = count - len(used) + unread
    log.info("Learning from %d images, and leaving %d unused for `calibrate`", len(used), unused)
    return Traffic(Images(list(used.values()), preprocessing), (*used, *files), unused)
