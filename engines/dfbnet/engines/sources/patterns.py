"""The names that a pattern stands for: braces as in a shell or WebDataset, and wildcards."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath

from dfbnet.engines import storage
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.lookalikes import lookalike_or_snapshot

MAX_EXPANSIONS = 1_000_000


def expand_braces(pattern: str) -> list[str]:
    """Empty if there are none to expand."""
    if "{" not in pattern:
        return []
    import bracex

    try:
        names = bracex.expand(pattern, keep_escapes=True, limit=MAX_EXPANSIONS)
    except bracex.ExpansionLimitException:
        raise DfbnetError(
            f"{storage.redacted(pattern)} stands for over {MAX_EXPANSIONS:,} names, which is the "
            "limit; write them in a list"
        ) from None
    return [] if pattern in names else [*dict.fromkeys(names)]


def wildcard_matches(pattern: str) -> dict[str, storage.Details | None]:
    """By name, in order, with the details of those that are remote."""
    if "*" not in storage.without_query(pattern):
        return {}
    found: Mapping[str, storage.Details | None] = (
        storage.urls_matching(pattern)
        if storage.is_url(pattern)
        else dict.fromkeys(_paths_matching(pattern))
    )
    return {name: found[name] for name in _outermost(found)}


def matched_part(pattern: str, name: str) -> str:
    """The end of a matching name, from the first part that a wildcard stood for."""
    return name[re.split(r"[*?[]", pattern)[0].rfind("/") + 1 :]


def _outermost(names: Iterable[str]) -> list[str]:
    """`**` matches a folder and what it holds, which would then be listed twice."""
    by_path = {PurePath(name): name for name in names}
    return sorted(name for path, name in by_path.items() if by_path.keys().isdisjoint(path.parents))


def _paths_matching(pattern: str) -> list[str]:
    """glob silently skips a folder that it cannot read, so each folder is tried first."""
    for part in (Path(pattern), *Path(pattern).parents):
        for folder in map(Path, glob.glob(str(part.parent), recursive=True)):  # noqa: PTH207
            if (
                lookalike_or_snapshot(matched_part(pattern, f"{folder}/"))
                or folder.name == "lost+found"
            ):
                continue
            with suppress(FileNotFoundError, NotADirectoryError):
                if glob.has_magic(part.name):
                    os.scandir(folder).close()
                else:
                    (folder / part.name).lstat()
    return glob.glob(pattern, recursive=True)  # noqa: PTH207, as it may be absolute.
