"""Many image files to pixels, on every core and in bounded memory."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.resizing import Resize, resize_exactly

# Images decoded ahead of the chain: enough to fill the deeper batches, in bounded memory.
CHUNK = 256


def decode_files(
    paths: Sequence[Path], preprocessing: Preprocessing, resize: Resize = resize_exactly
) -> Iterator[list[Pixels | ImageError]]:
    """Chunk by chunk, in order. An error takes the place of a file that cannot be read."""

    def decode(path: Path) -> Pixels | ImageError:
        try:
            return to_pixels(path, preprocessing, resize=resize)
        except ImageError as error:
            return error.bare()

    with ThreadPoolExecutor(usable_cores()) as decoders:
        for start in range(0, len(paths), CHUNK):
            yield list(decoders.map(decode, paths[start : start + CHUNK]))
