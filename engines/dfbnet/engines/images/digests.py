"""Recognising an image under any name.

An image has two digests: one of its pixels at the model's size, which survives lossless conversion,
and one of its file, which survives a change of decoder.
"""

import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from safetensors import safe_open

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.decoder_pool import decode_chunks
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.source_file import ImageFile

# A checkpoint's tensors of digests: the images that its added exits were fitted on, and `train`'s.
SEEN, TRAINED_ON = "seen_images", "training_images"


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def seen_images(checkpoint: Path) -> frozenset[int]:
    with safe_open(checkpoint, "np") as file:
        stored = {SEEN, TRAINED_ON}.intersection(file.keys())
        return frozenset(item for name in stored for item in file.get_tensor(name).tolist())


def are_among(
    seen: frozenset[int], paths: Sequence[ImageFile], preprocessing: Preprocessing
) -> list[bool]:
    if not seen:
        return [False] * len(paths)
    is_seen, found = partial(is_among, seen, preprocessing=preprocessing), []
    for outcome in chain.from_iterable(decode_chunks(is_seen, paths)):
        if isinstance(outcome, ImageError):
            raise outcome
        found.append(outcome)
    return found


def is_among(seen: frozenset[int], path: ImageFile, preprocessing: Preprocessing) -> bool:
    """Stored digests come from exact resizing, whichever resizing the model is served with."""
    file = path.read_bytes()
    return digest(file) in seen or digest(to_pixels(file, preprocessing).tobytes()) in seen
