"""`dfbnet classify`."""

import sys
from contextlib import closing, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Exit, Option, echo

from dfbnet.engines.budget.auditor import Auditor
from dfbnet.engines.cli import options
from dfbnet.engines.cli.batch_job import classify_into
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.cli.printed_answers import Listing, print_answers
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.jobs.labeller import AUDIT_RATE, LabelSettings
from dfbnet.engines.sources.listing import MissingSourceError, WithColumn, find_sources
from dfbnet.engines.terminal import printable


def classify(
    context: Context,
    images: Annotated[
        list[str],
        Argument(
            help="Images, folders, tar or zip files, tables, or text files of paths; local, or "
            "URLs such as s3://.",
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
    column: options.ColumnOption = None,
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
        sources = [source for name in images for source in find_sources(WithColumn(name, column))]
    except MissingSourceError as error:
        raise BadParameter(printable(str(error))) from None
    loading = {"backend": backend, "threads": threads, "thresholds": thresholds}
    loading |= {"main_only": main_only, "decode_on": decode_on}
    is_fixed = fixed_thresholds or thresholds is not None

    if out is None:
        listing = Listing(sources)
        model = options.load_model(context, bundle, devices[0], **loading)
        auditor = None if is_fixed else Auditor.by_default(model, "local")
        with closing(auditor) if auditor else nullcontext(), model:
            if not print_answers(listing, model, auditor, top_k, as_json, as_csv):
                raise Exit(1)
        return
    rate = AUDIT_RATE if audit_rate is None else audit_rate
    is_remote = any(item.is_remote for item in sources)
    settings = LabelSettings(top_k, rate, decoders, is_remote, column)
    # Ray prints its warnings, which must not be taken for the summary.
    with redirect_stdout(sys.stderr):
        summary = classify_into(
            out, sources, context, bundle, devices, loading, settings, on_ray, is_fixed or main_only
        )
    echo(summary.model_dump_json(indent=2) if as_json else summary)
    if excess := summary.too_many_failed(max_failed):
        raise DfbnetError(f"{excess}, and --max-failed is {max_failed:g}")
