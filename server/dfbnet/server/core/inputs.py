"""The images of a request, in the forms in which clients send them."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.images.base64_text import decode_base64
from dfbnet.engines.images.jpeg import Prepared, prepare
from dfbnet.engines.images.pixels import ImageSource, Pixels, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.server.core.errors import TooLargeError
from dfbnet.server.settings import Limits, Settings

# Text is base64. It is decoded with the image, so that an error fails only that image.
Image: TypeAlias = bytes | str | Pixels


def check_image_count(count: int, limits: Limits) -> None:
    if count > limits.max_images:
        raise TooLargeError(f"a request takes at most {limits.max_images} images; split it up")


def decode_image(
    manifest: Manifest,
    settings: Settings,
    image: ImageSource,
    note_decoded: Callable[[int], None] | None = None,
) -> Pixels:
    resize = RESIZERS[manifest.served_resizing(settings.exact_resize)]
    return to_pixels(image, manifest.preprocessing, settings.max_pixels, note_decoded, resize)


def prepare_image(
    manifest: Manifest,
    settings: Settings,
    note_decoded: Callable[[int], None],
    image: Image,
    to_gpu: bool,
) -> Prepared:
    # Text must never reach `to_pixels`, which would take it for a path.
    source = decode_base64(image) if isinstance(image, str) else image
    decode = partial(decode_image, manifest, settings, note_decoded=note_decoded)
    return prepare(source, manifest.preprocessing, decode, to_gpu, settings.max_pixels)


def as_file(image: bytes | str) -> bytes:
    return decode_base64(image) if isinstance(image, str) else image
