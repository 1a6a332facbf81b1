"""Knowing an image again, under any name.

An image is known by its pixels as the model gets them, which survives lossless conversion, and by
its file, which survives a change of decoder.
"""

import hashlib
from pathlib import Path

from safetensors import safe_open

# The checkpoint's tensor of digests: the images that shaped its branches.
SEEN = "seen_images"


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def seen_images(checkpoint: Path) -> frozenset[int]:
    with safe_open(checkpoint, "np") as file:
        return frozenset(file.get_tensor(SEEN).tolist() if SEEN in file.keys() else ())  # noqa: SIM118
