"""`dfbnet classify` without `--out`: an answer for each file, printed in the order given."""

import csv
import json
import logging
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePath
from tempfile import SpooledTemporaryFile
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace
from typer import echo

from dfbnet.engines import storage
from dfbnet.engines.budget.auditor import Auditor, route_of
from dfbnet.engines.errors import ImageError, ScoreError
from dfbnet.engines.images.folders import in_order
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.jobs.extra_columns import ExtraColumns
from dfbnet.engines.jobs.shard_readers import NothingToDecode
from dfbnet.engines.jobs.tables import FIRST_FRAME_ONLY, csv_cells, csv_header
from dfbnet.engines.model import Model
from dfbnet.engines.sources.archives import extra_names, members
from dfbnet.engines.sources.listing import SkippedFiles, Source
from dfbnet.engines.terminal import printable

log = logging.getLogger(__name__)

_COLUMNS = ("file", "label", "class_id", "confidence", "exit", "fused", "error")
# Rows that wait for a checksum go to a temporary file past this size.
_HELD_BYTES = 16 << 20

_Result: TypeAlias = dict[str, Any]


class Listing:
    """The sources' files. They are listed once at the start, for their columns and any fault."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        # A folder is held, to be sorted. A list or a table is read again, whatever its length.
        self._folders = {
            source: sorted(source.files(), key=lambda file: in_order(PurePath(file.name)))
            for source in sources
            if source.kind == "folder"
        }
        names: dict[str, object] = {}
        for source in sources:
            skipped, has_images = SkippedFiles(), source.kind in ("file", "table")
            for file in self.files_of(source):
                if file.kind == "other":
                    skipped.add(file.name, str(file.content))
                    continue
                has_images = True
                if file.kind == "archive":
                    names |= dict.fromkeys(extra_names(file))
                elif file.extra:
                    names |= msgspec.json.decode(file.extra)
            if not has_images:
                raise skipped.no_images_in(source.file)
        self.extras = ExtraColumns.named(names)

    def files_of(self, source: Source) -> Iterator[SourceFile]:
        return iter(self._folders[source]) if source.kind == "folder" else source.files()


def print_answers(
    listing: Listing, model: Model, auditor: Auditor | None, top_k: int, as_json: bool, as_csv: bool
) -> bool:
    """Returns whether every file got an answer."""
    kept, failed = [], False
    own_fields = model.bundle.manifest.task.answer_fields
    columns = (*_COLUMNS, *own_fields, "note", *listing.extras.names.values())
    table = csv.writer(sys.stdout, lineterminator="\n")
    if as_csv:
        table.writerow(csv_header(columns))
    for result in _verified(_results(model, auditor, listing, top_k)):
        if error := result.get("error", {}).get("message"):
            failed = True
            echo(printable(f"{storage.redacted(result['file'])}: {error}"), err=True)
        if as_json:
            kept.append(result)
        elif as_csv:
            table.writerow(csv_cells(result | {"error": error}, columns))
        elif not error:
            echo(_line(result))
    if as_json:
        echo(json.dumps({"results": kept}, indent=2))
    return not failed


def _results(
    model: Model, auditor: Auditor | None, listing: Listing, top_k: int
) -> Iterator[tuple[SourceFile, _Result | None]]:
    """Each file and its result. An archive follows its members, with a result only if it failed."""
    pending, skipped, has_rows = deque[SourceFile](), SkippedFiles(), False

    def inputs(source: Source) -> Iterator[SourceFile | ImageError]:
        for file in listing.files_of(source):
            is_archive = file.kind == "archive"
            try:
                for member in members(file, column=source.column) if is_archive else ():
                    pending.append(replace(member, content=None))
                    yield member
                last: SourceFile | ImageError = NothingToDecode() if is_archive else file
            except ImageError as error:
                last = error.bare()
            pending.append(file)
            yield last

    every = (item for source in listing.sources for item in inputs(source))
    for row in model.run_files(every, partial(route_of, model, auditor)):
        file = pending.popleft()
        if isinstance(row.result, NothingToDecode):
            yield file, None
        elif isinstance(row.result, Skipped):
            skipped.add(file.name, str(row.result))
        else:
            has_rows, result = True, {"file": file.name}
            try:
                answer = model.predict(row).to_dict(top_k)
                answer |= {"note": FIRST_FRAME_ONLY} if row.has_later_frames else {}
            except (ImageError, ScoreError) as error:
                answer = {"error": error.to_dict()}
            yield file, result | answer | listing.extras.cells(file.extra)
    if not has_rows:
        raise skipped.no_images_in(", ".join(str(source.file) for source in listing.sources[:5]))
    if skipped.counts:
        log.info("Skipped: %s", skipped)


def _verified(results: Iterator[tuple[SourceFile, _Result | None]]) -> Iterator[_Result]:
    """A compressed archive's rows wait for its end, and are dropped if it fails."""
    with SpooledTemporaryFile(_HELD_BYTES, "w+") as held:
        for file, result in results:
            if file.awaits_checksum:
                print(json.dumps(result), file=held)
                continue
            held.seek(0)
            yield from [result] if result else map(json.loads, held)
            held.seek(0)
            held.truncate()


def _line(result: _Result) -> str:
    route = "fused" if result["fused"] else f"exit {result['exit']}"
    cells = [result["file"], result["label"], f"{result['confidence']:.3f}", route]
    if "accepted" in result:
        cells.append("accepted" if result["accepted"] else "not accepted")
    for name, value in (result.get("outputs") or {}).items():
        cells.append(
            f"{name}: {len(value)} numbers" if isinstance(value, list) else f"{name}: {value:.4g}"
        )
    if "tags" in result:
        tags = (f"{tag['label']} {tag['probability']:.3f}" for tag in result["tags"])
        cells.append(f"tags: {', '.join(tags) or 'none'}")
    if "note" in result:
        cells.append(result["note"])
    return "\t".join(map(printable, cells))
