"""`dfbnet classify`."""

import csv
import json
import logging
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path, PurePath
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any, TypeAlias

from msgspec.structs import replace
from typer import Argument, BadParameter, Context, Exit, Option, echo

from dfbnet.engines import storage
from dfbnet.engines.budget.auditor import Auditor, route_of
from dfbnet.engines.cli import options
from dfbnet.engines.cli.batch_job import classify_into
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.images.folders import in_order
from dfbnet.engines.images.source_file import Skipped, SourceFile
from dfbnet.engines.jobs.labeller import AUDIT_RATE, LabelSettings
from dfbnet.engines.jobs.shard_readers import NothingToDecode
from dfbnet.engines.jobs.tables import csv_cells
from dfbnet.engines.model import Model
from dfbnet.engines.sources.archives import members
from dfbnet.engines.sources.listing import MissingSourceError, SkippedFiles, Source, find_sources
from dfbnet.engines.terminal import printable

log = logging.getLogger(__name__)

_COLUMNS = ("file", "label", "class_id", "confidence", "exit", "fused", "error")
# Rows that wait for a checksum go to a temporary file past this size.
_HELD_BYTES = 16 << 20

_Result: TypeAlias = dict[str, Any]


def classify(
    context: Context,
    images: Annotated[
        list[str],
        Argument(
            help="Images, folders, tar files or text files of paths, local or URLs such as s3://.",
            metavar="SOURCE",
        ),
    ],
    bundle: Annotated[Path | None, Option(help=options.BUNDLE_HELP)] = None,
    out: Annotated[
        str | None,
        Option(
            help="Run as a batch job, and write a row per image to this .csv, .jsonl or .parquet "
            "file or URL. The same command resumes an interrupted job.",
            metavar="FILE",
        ),
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the answers as JSON or, with --out, the job's summary.")
    ] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print a CSV row for each file.")] = False,
    top_k: Annotated[
        int, Option(min=1, help="How many of the likeliest classes to list, in --json and --out.")
    ] = 5,
    thresholds: options.ThresholdsOption = None,
    fixed_thresholds: options.FixedThresholdsOption = False,
    main_only: options.MainOnlyOption = False,
    max_failed: Annotated[
        float,
        Panel.BATCH_JOB.option(
            "The share of files that may fail while the exit status stays 0 (0.01 is 1%)."
        ),
    ] = 0,
    audit_rate: Annotated[
        float | None,
        Panel.BATCH_JOB.option(
            "The least share of early answers that are also run through the full model, to "
            f"compare the two. By default {AUDIT_RATE}; the bound audits more when it needs to."
        ),
    ] = None,
    decoders: Annotated[
        int | None,
        Panel.BATCH_JOB.option(
            "Processes that read and decode images. By default one per core, or two per core if a "
            "source is remote. Up to as many again read files for a GPU's decoder.",
            min=1,
            max=1024,
        ),
    ] = None,
    on_ray: Annotated[
        bool,
        Panel.BATCH_JOB.option(
            "Run the job on a Ray cluster, with one actor per GPU. It needs the ray extra.", "--ray"
        ),
    ] = False,
    backend: options.BackendOption = "auto",
    device: Annotated[
        str | None,
        Panel.HARDWARE.option(
            f"{options.DEVICE_HELP} With --out, 0,1 uses two GPUs.", metavar="N,...|cpu"
        ),
    ] = None,
    threads: Annotated[
        int | None, Panel.HARDWARE.option(f"{options.THREADS_HELP} With --out, all of them.", min=1)
    ] = None,
    decode_on: options.DecodeOnOption = "auto",
) -> None:
    """Classify image files, from a few on the terminal to millions in a resumable batch job.

    An image that cannot be read is reported, and the exit status is then 1.
    """
    devices = options.parse_devices(device)
    for name, share in {"--max-failed": max_failed, "--audit-rate": audit_rate or 0}.items():
        if not 0 <= share <= 1:
            raise DfbnetError(f"{name} is a share from 0 to 1 (0.01 is 1%), not {share:g}")
    if as_csv and (as_json or out is not None):
        raise DfbnetError(f"give one of {'--json' if as_json else '--out'} and --csv")
    if out is None and (max_failed or audit_rate or decoders or on_ray or len(devices) > 1):
        raise DfbnetError("the options of a batch job, and several devices, need --out")
    try:
        sources = [source for name in images for source in find_sources(name)]
    except MissingSourceError as error:
        raise BadParameter(printable(str(error))) from None
    loading = {"backend": backend, "threads": threads, "thresholds": thresholds}
    loading |= {"main_only": main_only, "decode_on": decode_on}
    is_fixed = fixed_thresholds or thresholds is not None

    if out is None:
        files = [file for source in sources for file in _files_in_order(source)]
        model = options.load_model(context, bundle, devices[0], **loading)
        auditor = None if is_fixed else Auditor.by_default(model, "local")
        with closing(auditor) if auditor else nullcontext(), model:
            if not _print(
                _verified(_results(model, auditor, files, top_k)), model, as_json, as_csv
            ):
                raise Exit(1)
        return
    rate = AUDIT_RATE if audit_rate is None else audit_rate
    settings = LabelSettings(top_k, rate, decoders, any(item.is_remote for item in sources))
    # Ray prints its warnings, which must not be taken for the summary.
    with redirect_stdout(sys.stderr):
        summary = classify_into(
            out, sources, context, bundle, devices, loading, settings, on_ray, is_fixed or main_only
        )
    echo(summary.model_dump_json(indent=2) if as_json else summary)
    if excess := summary.too_many_failed(max_failed):
        raise DfbnetError(f"{excess}, and --max-failed is {max_failed:g}")


def _files_in_order(source: Source) -> list[SourceFile]:
    files = list(source.files())
    if all(file.kind == "other" for file in files):
        raise DfbnetError(f"{source.file} holds no images")
    if source.kind == "folder":
        files.sort(key=lambda file: in_order(PurePath(file.name)))
    return files


def _results(
    model: Model, auditor: Auditor | None, files: Sequence[SourceFile], top_k: int
) -> Iterator[tuple[SourceFile, _Result | None]]:
    """Each file and its result. An archive follows its members, with a result only if it failed."""
    pending, skipped, has_rows = deque[SourceFile](), SkippedFiles(), False

    def inputs() -> Iterator[SourceFile | ImageError]:
        for file in files:
            try:
                for member in members(file) if file.kind == "archive" else ():
                    pending.append(replace(member, content=None))
                    yield member
                last: SourceFile | ImageError = (
                    NothingToDecode() if file.kind == "archive" else file
                )
            except ImageError as error:
                last = error.bare()
            pending.append(file)
            yield last

    for row in model.run_files(inputs(), partial(route_of, model, auditor)):
        file = pending.popleft()
        if isinstance(row.result, NothingToDecode):
            yield file, None
        elif isinstance(row.result, Skipped):
            skipped.add(file.name, str(row.result))
        else:
            has_rows = True
            try:
                yield file, {"file": file.name, **model.predict(row).to_dict(top_k)}
            except (ImageError, ScoreError) as error:
                yield file, {"file": file.name, "error": error.to_dict()}
    if skipped.counts:
        log.info("Skipped: %s", skipped)
    if not has_rows:
        raise DfbnetError("there are no images among these files")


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


def _print(results: Iterator[_Result], model: Model, as_json: bool, as_csv: bool) -> bool:
    """Returns whether every file got an answer."""
    kept, failed = [], False
    columns = (*_COLUMNS, *model.bundle.manifest.task.answer_fields)
    table = csv.writer(sys.stdout, lineterminator="\n")
    if as_csv:
        table.writerow(columns)
    for result in results:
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
    return "\t".join(map(printable, cells))
