"""`dfbnet evaluate`. SciPy is imported only once it runs, and Matplotlib only for a report."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, echo

from dfbnet.engines.bundle.files import require_writable, write_atomically
from dfbnet.engines.cli import options
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import as_served, check_batch_size, measure_costs
from dfbnet.engines.evaluation.scored_images import ScoredImages, score_images
from dfbnet.engines.evaluation.table import Table, default_sweep
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import format_thresholds
from dfbnet.engines.sources.labelled import labelled_images
from dfbnet.engines.sources.listing import WithColumn
from dfbnet.engines.sources.sampling import MAX_IMAGES

log = logging.getLogger(__name__)

DataOption = Annotated[
    str,
    Option(
        help="A random sample of your traffic that the model was not trained on; for labels, one "
        f"subfolder per class, or a label column. {options.SOURCE_HELP}",
        metavar="SOURCE",
    ),
]
BatchOption = Annotated[
    int,
    Panel.HARDWARE.option(
        "The batch size at which the model is timed, up to the bundle's --max-batch.", min=1
    ),
]


def evaluate(
    context: Context,
    data: DataOption,
    bundle: Annotated[Path | None, Argument(help=options.BUNDLE_HELP)] = None,
    thresholds: Annotated[
        list[str] | None,
        Option(
            help="The thresholds for one row of the table, one per exit, such as 0.99,0.99,0.75. "
            "Repeat it for more rows. By default, the bundle's own and a sweep.",
            metavar="T",
        ),
    ] = None,
    report: Annotated[
        Path | None,
        Option(help="Also write an HTML report on the first row to this file.", dir_okay=False),
    ] = None,
    column: options.ColumnOption = None,
    no_labels: options.NoLabelsOption = False,
    max_images: options.MaxImagesOption = MAX_IMAGES,
    as_json: options.JsonOption = False,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    batch_size: BatchOption = 1,
    threads: options.ThreadsOption = None,
) -> None:
    """Measure a bundle's speed-up, changed answers and error on your images.

    The exit status is 1 if the images contradict the bundle's certificate.
    """
    from dfbnet.engines.calibration.contradictions import (
        INTERVAL_CONFIDENCE,
        contradictions,
        disagreement_interval,
    )

    if report:
        require_writable(report)
    choice = options.parse_device(device)
    with options.load_model(context, bundle, choice, backend=backend, threads=threads) as model:
        sets = list(map(model.resolve, thresholds or [])) or default_sweep(model.thresholds)
        check_batch_size(model, batch_size)
        source = WithColumn(data, column)
        paths, truth = labelled_images(source, model.bundle.manifest, no_labels, max_images)
        sample = score_images(model, paths, truth)
        with model.load_full_model() as full:
            costs = measure_costs(model, full, batch_size)
            costs = as_served(costs, sample.answers.replay(sets[0])[0], model, full, batch_size)

    table = Table.of(sets, sample, costs)
    setting = describe_run(model, table.sample, batch_size)
    certificate = model.certificate
    is_covered = certificate and certificate.thresholds in sets
    found = list(contradictions(certificate, sample)) if certificate and is_covered else []
    if as_json:
        document = table.to_dict()
        document["contradictions"] = found
        for row in document["rows"]:
            row["disagreement_interval"] = disagreement_interval(row["thresholds"], sample)
        echo(json.dumps(document, indent=2))
    else:
        low, high = disagreement_interval(sets[0], sample)
        echo(f"{setting}\n\n{table}\n")
        echo(
            f"At {format_thresholds(sets[0])}, {table.results[0].disagreement:.2%} of answers "
            f"change ({INTERVAL_CONFIDENCE:.0%} interval: {low:.2%} to {high:.2%})."
        )
    if report:
        from dfbnet.engines.evaluation.report import render_report

        page = render_report(table, model.bundle.manifest, certificate, setting, bundle)
        write_atomically(report, page.encode())
        log.info("Wrote %s", report)
    if found:
        raise DfbnetError(
            f"these images contradict the certificate: {'; and '.join(found)}. If they are your "
            "traffic, run `dfbnet calibrate` or `dfbnet optimize` on them"
        )


def describe_run(model: Model, sample: ScoredImages, batch_size: int) -> str:
    manifest = model.bundle.manifest
    kind = "unlabelled" if sample.truth is None else "labelled"
    return (
        f"{manifest.name} on {len(sample.paths)} {kind} images, in {sample.group_count} groups of "
        f"near-duplicates; timed with {model.backend} on {model.device}, in {manifest.precision}, "
        f"at batch {batch_size}"
    )
