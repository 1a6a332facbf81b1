"""Finding the photos to learn from, in a server's sample or in any folder of images."""

import os
from pathlib import Path

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.learning.traffic_folder import MODEL_PREFIX, TrafficFolder, kept_at


def locate_sample(data: Path, model: str) -> TrafficFolder | None:
    """`data` is that of `serve --learn`, or the photos' own folder. None until that shows."""
    own = TrafficFolder.within(data, model)
    for folder in (data, own.path):
        if folder.is_dir() and not os.access(folder, os.R_OK | os.X_OK):
            raise DfbnetError(f"{folder} is private; run `dfbnet learn` under the server's account")
    if own.path.is_dir():
        return own
    names = (path.name for path in data.iterdir()) if data.is_dir() else ()
    has_photos = any(not name.startswith((".", MODEL_PREFIX)) for name in names)
    return TrafficFolder(data) if has_photos or data.name == own.path.name else None


def recent_photos(folder: TrafficFolder, since: int) -> dict[Path, int]:
    """With the time that each was kept. One that no server wrote is never too old."""
    paths = find_images(folder.path)
    return {path: time for path in paths if (time := kept_at(path) or since) >= since}
