"""Finds the images that `--expect` names, wherever `--data` keeps them."""

import itertools
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from dfbnet.engines.bundle.files import write_private
from dfbnet.engines.errors import DfbnetError, ImageError
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.sources.archives import members
from dfbnet.engines.sources.listing import SourceName, find_sources
from dfbnet.engines.sources.path_lists import as_on_disk


def locate_images(
    names: Collection[str], table: Path, data: SourceName | None, scratch: Path
) -> dict[str, Path]:
    """Looks in `data`, beside the table, then in the current folder.

    An image that is not at such a path, as one in an archive, is copied to `scratch`.
    """
    folders = (Path(data or table.parent), table.parent, Path())
    found = {}
    for name in names:
        paths = (as_on_disk(str(folder), name) for folder in folders)
        if path := next(filter(os.path.isfile, paths), None):
            found[name] = Path(path)
    origins, numbers = dict[str, str](), itertools.count()
    if data and (missing := set(names) - found.keys()):
        for name, file in _ending_in(missing, data):
            if origins.setdefault(name, file.name) != file.name:
                raise DfbnetError(
                    f"{table} names {name!r}, which may be {origins[name]} or {file}; write more "
                    "of its path"
                )
            # Of an archive's members with one name, the last counts.
            found[name] = scratch / str(next(numbers))
            try:
                write_private(found[name], file.read_bytes())
            except ImageError as error:
                raise DfbnetError(f"{table} names {name!r}: {error}") from error
    if lost := [name for name in names if name not in found]:
        raise DfbnetError(f"{table} names {lost[0]!r}, which is neither in --data nor beside it")
    return found


def _ending_in(names: set[str], data: SourceName) -> Iterator[tuple[str, SourceFile]]:
    def named(file: SourceFile) -> set[str]:
        parts = file.name.split("/")
        return names & {"/".join(parts[start:]) for start in range(len(parts))}

    for source in find_sources(data):
        for listed in source.files():
            try:
                is_archive = listed.kind == "archive"
                inside = members(listed, lambda file: bool(named(file)), source.column)
                for file in inside if is_archive else [listed]:
                    yield from ((name, file) for name in named(file))
            except Skipped:
                continue
            except ImageError as error:
                raise DfbnetError(
                    f"cannot look for the images of --expect in {listed}: {error}"
                ) from error
