"""Recognising the images that a checkpoint was fitted on."""

import pytest

from dfbnet.engines import ImageError
from dfbnet.engines.images.digests import are_among, digest
from helpers import PREPROCESSING, encode


def test_an_image_is_known_by_its_file_or_its_pixels_and_must_be_readable(pixels, tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(3)]
    for path, image in zip(paths, pixels, strict=False):
        path.write_bytes(encode(image))
    seen = frozenset(map(digest, (paths[0].read_bytes(), pixels[2].tobytes())))
    assert are_among(seen, paths * 100, PREPROCESSING) == [True, False, True] * 100
    paths[1].write_bytes(b"junk")
    with pytest.raises(ImageError, match="not an image"):
        are_among(seen, paths, PREPROCESSING)
