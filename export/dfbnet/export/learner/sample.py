"""Finding the images to learn from, in a server's sample or in any folder of images."""

import os
from pathlib import Path

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.learning.traffic_folder import MODEL_PREFIX, TrafficFolder, sampled_at


def locate_sample(data: Path, model: str) -> TrafficFolder | None:
    """`data` is the folder of `serve --learn`, or holds the images itself. None while unclear."""
    own = TrafficFolder.within(data, model)
    for folder in (data, own.path):
        if folder.is_dir() and not os.access(folder, os.R_OK | os.X_OK):
            raise DfbnetError(f"{folder} is private; run `dfbnet learn` under the server's user ID")
    if own.path.is_dir():
        return own
    names = (path.name for path in data.iterdir()) if data.is_dir() else ()
    has_images = any(not name.startswith((".", MODEL_PREFIX)) for name in names)
    return TrafficFolder(data) if has_images or data.name == own.path.name else None


def recent_images(folder: TrafficFolder, since: int) -> dict[Path, int]:
    """Each image, with when it was sampled. One that no server wrote is never too old."""
    paths = find_images(folder.path)
    return {path: time for path in paths if (time := sampled_at(path) or since) >= since}
