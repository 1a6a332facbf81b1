"""Finding the images to learn from, in a server's sample or in any other source."""

import os
from contextlib import suppress
from pathlib import Path

from dfbnet.engines import storage
from dfbnet.engines.bundle.files import cache_folder_for
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import find_images, may_be_image, walk
from dfbnet.engines.images.source_file import Skipped, SourceFile, kind_of
from dfbnet.engines.learning.traffic_folder import MODEL_PREFIX, TrafficFolder, sampled_at
from dfbnet.engines.sources.archives import members
from dfbnet.engines.sources.listing import SourceName, find_sources


def is_folder_of_images(data: str) -> bool:
    """Whether it is a server's folder, one that a server may yet make, or one with no archive."""
    if (path := Path(data)).is_dir():
        is_a_servers = path.name.startswith(MODEL_PREFIX) or any(
            path.glob(f"{MODEL_PREFIX}*/.dfbnet")
        )
        return is_a_servers or all(file.kind != "archive" for file in walk(path))
    is_a_pattern = "*" in data or "{" in data
    return not (storage.is_url(data) or path.exists() or is_a_pattern or kind_of(data) != "unknown")


def state_folder(bundle: Path) -> TrafficFolder:
    """For the lock and the status of a learner whose source has no place for them."""
    return TrafficFolder(cache_folder_for("learner-state", bundle))


def count_images(source: SourceName) -> int:
    """By their names, and so including any that a sample would skip for their content."""
    count = 0

    def counted(member: SourceFile) -> bool:
        nonlocal count
        count += member.kind in ("image", "unknown")
        return False

    for item in find_sources(source):
        for file in item.files():
            if file.kind == "archive":
                with suppress(Skipped):
                    list(members(file, counted, item.column))
            else:
                count += (file.kind == "unknown" and file.needs_fetching) or may_be_image(file)
    return count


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
