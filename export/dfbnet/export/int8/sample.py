"""The images that set the ranges of int8, and the others that check the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from typing import Self

import numpy as np

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.sources.listing import SourceName
from dfbnet.engines.sources.sampling import shuffled_images
from dfbnet.models.dataset import readable_images

BATCH = 4
_MIN_IMAGES = 20
# Ranges settle on few images; the others are better spent on the check.
_FOR_RANGES, _IMAGES = 200, 1000
# For exits that a search has evaluated already. These are the search's first images.
_FOR_RANGES_AFTER_A_SEARCH, IMAGES_AFTER_A_SEARCH = 64, 72


@dataclass(frozen=True)
class Int8Sample:
    for_ranges: Pixels
    for_checking: Pixels

    @classmethod
    def of(
        cls,
        data: SourceName | Sequence[ImageFile],
        preprocessing: Preprocessing,
        after_a_search: bool,
    ) -> Self:
        paths = shuffled_images(data) if isinstance(data, str | PathLike) else data
        ranging = _FOR_RANGES_AFTER_A_SEARCH if after_a_search else _FOR_RANGES
        most = IMAGES_AFTER_A_SEARCH if after_a_search else _IMAGES
        chosen = [pixels for _, pixels in islice(readable_images(paths, preprocessing), most)]
        if len(chosen) < _MIN_IMAGES:
            raise DfbnetError(
                f"int8 needs {_MIN_IMAGES} readable images, and {data} has {len(chosen)}"
            )
        ranging = ranging if len(chosen) == most else min(ranging, len(chosen) // 2)
        return cls(np.stack(chosen[:ranging]), np.stack(chosen[ranging:]))
