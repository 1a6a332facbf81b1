"""Grouping near-duplicates: the frames of a burst or a video, and copies of one image.

Near is relative. Product photos on white, or those of one fixed camera, all look alike, so two
images are linked only if they are far nearer to each other than to their other look-alikes. Frames
are named in sequence, so less is asked of files whose names are next to each other.
"""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dfbnet.engines.images.folders import in_order
from dfbnet.engines.images.pixels import Pixels, to_image
from dfbnet.engines.images.source_file import ImageFile

_Indices: TypeAlias = NDArray[np.intp]
_Floats: TypeAlias = NDArray[np.float32]

_SIDE = 8
# An image's scale is its squared distance to this neighbour, which lies beyond a usual burst.
_NEIGHBOUR = 64
# A small sample uses a nearer neighbour, or unrelated images would be linked by chance.
_NEIGHBOUR_SHARE = 1 / 8
# Two images are linked if distance < factor * min(their scales). The factor is larger for files
# that are within _PLACES of each other in order of name.
_NEAR, _NEAR_IN_SEQUENCE, _PLACES = 0.3, 0.8, 2
# As a share of the mean squared distance. This floor keeps a still scene of any length together.
_MIN_SCALE = 0.05
# All pairs are compared within each block of a few random projection trees.
_BLOCK, _TREES = 2048, 3
_CHROMA_GAIN, _COLOUR_WEIGHT = 4, 0.8


def thumbnail(pixels: Pixels) -> Pixels:
    """All that grouping needs of an image."""
    small = to_image(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    return np.asarray(small.convert("RGB"))


def group_files(paths: Sequence[ImageFile], thumbnails: Sequence[Pixels]) -> _Indices:
    """For each file, the index of the file in its group that comes first by name."""
    by_name = np.array(sorted(range(len(paths)), key=lambda n: in_order(PurePath(str(paths[n])))))
    groups = np.empty_like(by_name)
    groups[by_name] = by_name[group_sequence(np.stack(thumbnails)[by_name])]
    return groups


def group_sequence(thumbnails: Pixels) -> _Indices:
    """For each image, the index of the first image in its group."""
    # Imported here, since every command imports this module, and SciPy is slow to load.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    numbers: dict[bytes, int] = {}
    sequence = np.array([numbers.setdefault(item.tobytes(), len(numbers)) for item in thumbnails])
    features = _features(thumbnails[np.unique(sequence, return_index=True)[1]])
    starts, ends = _links(features, sequence)
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(len(numbers),) * 2)
    components = connected_components(graph, directed=False)[1][sequence]
    firsts: _Indices = np.unique(components, return_index=True)[1][components]
    return firsts


def _features(thumbnails: Pixels) -> _Floats:
    """Edges, each of bounded weight so that a moving subject cannot outweigh its background.

    Coarse colours follow, which survive a shift. In logarithms, exposure hardly alters an edge.
    """
    count, levels = len(thumbnails), np.log(thumbnails + np.float32(16))
    grey = levels.mean(axis=3, keepdims=True)
    levels = grey + _CHROMA_GAIN * (levels - grey)
    edges = np.hstack([np.diff(levels, axis=axis).reshape(count, -1) for axis in (1, 2)])
    edges = np.tanh(edges / (np.abs(edges).mean(axis=1, keepdims=True) + 1e-3))
    colours = sum(levels[:, y::2, x::2] for y, x in np.ndindex(2, 2)) * (_COLOUR_WEIGHT / 4)
    parts = edges, np.reshape(colours, (count, -1))
    features: _Floats = np.hstack([part / part.shape[1] ** 0.5 for part in parts])
    features -= features.mean(axis=0)
    return features


def _links(features: _Floats, sequence: _Indices) -> _Indices:
    """The linked pairs, of shape (2, links). `sequence` has each file's row in `features`."""
    norms, random = np.square(features).sum(axis=1), np.random.default_rng(0)
    floor = _MIN_SCALE * 2 * norms.mean()
    scales = np.full(len(features), np.inf, np.float32)
    # Each pair, and the scale that it needs to be a link. Scales only fall, so none is missed.
    pairs, needs = [], []
    for _ in range(_TREES if len(features) > _BLOCK else 1):
        for block in _blocks(features, np.arange(len(features)), random):
            own = features[block]
            distances = own @ (-2 * own.T)
            distances += norms[block]
            distances += norms[block, None]
            rank = min(_NEIGHBOUR, int(_NEIGHBOUR_SHARE * len(block)))
            scale = np.minimum(scales[block], np.partition(distances, rank)[:, rank])
            scales[block] = scale
            is_near = distances < _NEAR * scale[:, None]
            # One link each is enough for a still scene, whose pairs would fill the memory.
            is_near[np.arange(len(block)), (distances < _NEAR * floor).argmax(axis=1)] = True
            rows, columns = np.divmod(np.flatnonzero(is_near), len(block))
            pairs.append(block[np.array([rows, columns])])
            needs.append(distances[rows, columns] / _NEAR)
    for places in range(1, _PLACES + 1):
        pairs.append(pair := np.array([sequence[:-places], sequence[places:]]))
        needs.append(np.square(features[pair[0]] - features[pair[1]]).sum(1) / _NEAR_IN_SEQUENCE)
    found = np.hstack(pairs)
    links: _Indices = found[:, np.hstack(needs) < np.maximum(scales, floor)[found].min(axis=0)]
    return links


def _blocks(features: _Floats, rows: _Indices, random: np.random.Generator) -> Iterator[_Indices]:
    if len(rows) <= _BLOCK:
        yield rows
        return
    first, second = features[random.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(features[rows] @ (first - second))], 2):
        yield from _blocks(features, half, random)
