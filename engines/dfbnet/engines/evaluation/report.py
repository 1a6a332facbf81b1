"""An evaluation as one HTML page that needs no other file."""

import base64
import io
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.errors import ImageError
from dfbnet.engines.evaluation.claims import bound_claim, breaches, certificate_facts
from dfbnet.engines.evaluation.class_losses import ClassLosses
from dfbnet.engines.evaluation.costs import TOO_BUSY
from dfbnet.engines.evaluation.table import Table, ThresholdResult, default_sweep
from dfbnet.engines.images.pixels import to_image, to_pixels
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.runtime.thresholds import format_thresholds
from dfbnet.engines.terminal import printable

_TEMPLATE = Path(__file__).with_name("report.html")
_MAX_CLASSES = 10
_MAX_THUMBNAILS = 60
_THUMBNAIL_SIZE = 96


def render_report(
    table: Table,
    metadata: ModelMetadata,
    certificate: Certificate | None,
    setting: str,
    bundle: Path | None,
    facts: Mapping[str, str] = {},
    *,
    is_the_proof: bool = False,
    is_forecast: bool = False,
) -> str:
    """The report is about the table's first row, which the bundle's `certificate` need not cover.

    `facts` are shown below the opening summary.
    """
    chosen = table.results[0]
    covering = certificate if certificate and certificate.thresholds == chosen.thresholds else None
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters.update(
        percent="{:.2%}".format,
        printable=lambda x: printable(str(x)),
        as_option=format_thresholds,
        claim=bound_claim,
    )
    return environment.from_string(_TEMPLATE.read_text("utf-8")).render(
        name=metadata.name,
        setting=setting,
        has_exits=metadata.exits > 1,
        task=metadata.task,
        certificate=certificate,
        proved=certificate_facts(covering, is_the_proof) if covering else {},
        breaches=breaches(covering, table) if covering else [],
        is_forecast=is_forecast,
        doubt="" if table.costs.is_steady else TOO_BUSY,
        facts=facts,
        table=table,
        chosen=chosen,
        role="the bundle's defaults" if chosen.thresholds == metadata.thresholds else "as given",
        better=[result.beats(chosen) for result in table.results],
        bundle=shlex.quote(str(bundle)) if bundle else "",
        plot=_plot(table) if metadata.exits > 1 else "",
        shares=zip(table.outcome_names, chosen.exit_ratios, strict=True),
        classes=_classes_that_lose(table, metadata.labels),
        changed=_changed_answers(table, metadata),
    )


def _plot(table: Table) -> str:
    chosen = table.results[0]
    sweep = [
        ThresholdResult.of(item, table.sample, table.costs)
        for item in default_sweep(chosen.thresholds)
    ]
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for fusion, label, style in ((False, "without fusion", "o-"), (True, "with fusion", "s--")):
        results = (r for r in (*sweep, *table.results) if bool(r.thresholds[-1]) == fusion)
        points = np.array(sorted({(result.speedup, result.wrong) for result in results}))
        axes.plot(*points.T, style, label=label, markersize=4, linewidth=1)
    axes.plot(1, table.full_wrong, "kD", label="full model alone")
    axes.plot(
        chosen.speedup,
        chosen.wrong,
        "r*",
        markersize=15,
        label=format_thresholds(chosen.thresholds),
    )
    axes.set(xlabel="speed-up over the full model alone", ylabel=table.measure)
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.grid(alpha=0.3)
    axes.legend()
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return _data_url("image/svg+xml", file)


def _classes_that_lose(table: Table, labels: Sequence[str]) -> list[dict[str, Any]]:
    answers, truth, thresholds = (
        table.sample.answers,
        table.sample.truth,
        table.results[0].thresholds,
    )
    if truth is None:
        return [
            {"label": item.label, "images": item.answers, "cascade": item.lost / item.answers}
            for item in ClassLosses(answers).worst(thresholds, labels, count=_MAX_CLASSES)
        ]
    _, given = answers.replay(thresholds)
    images, full, cascade = (
        np.bincount(classes, minlength=len(labels))
        for classes in (
            truth,
            truth[table.sample.is_wrong(answers.full_answers)],
            truth[table.sample.is_wrong(given)],
        )
    )
    lost = (cascade - full) / np.maximum(images, 1)
    return [
        {
            "label": labels[index],
            "images": images[index],
            "full": full[index] / images[index],
            "cascade": cascade[index] / images[index],
        }
        for index in np.argsort(-lost, kind="stable")[:_MAX_CLASSES]
        if lost[index] > 0
    ]


def _changed_answers(table: Table, metadata: ModelMetadata) -> dict[str, Any]:
    sample, task = table.sample, table.sample.answers.task
    taken, given = sample.answers.replay(table.results[0].thresholds)
    changed = np.flatnonzero(sample.answers.changed(given))
    # Spread over the folder, which is sorted by class.
    shown = changed[
        np.linspace(0, len(changed), min(len(changed), _MAX_THUMBNAILS), False, dtype=int)
    ]
    # An answer may change in its flags, or its side of a cut, and keep its class.
    is_right, was_right = ~sample.is_wrong(given), ~sample.is_wrong(sample.answers.full_answers)
    better, worse = is_right & ~was_right, was_right & ~is_right
    items = [
        {
            "path": sample.paths[index],
            "thumbnail": _thumbnail(sample.paths[index], metadata),
            "outcome": table.outcome_names[taken[index]],
            "answer": task.describe(given[index], metadata.labels),
            "full": task.describe(sample.answers.full_answers[index], metadata.labels),
            "truth": None if sample.truth is None else metadata.labels[sample.truth[index]],
            "better": better[index],
            "worse": worse[index],
            "is_right": is_right[index],
        }
        for index in shown
    ]
    counts = {"better": int(better[changed].sum()), "worse": int(worse[changed].sum())}
    return {"count": len(changed), **counts, "shown": items}


def _thumbnail(path: ImageFile, metadata: ModelMetadata) -> str:
    """What the model saw."""
    try:
        image = to_image(to_pixels(path, metadata.preprocessing))
    except ImageError:
        return ""  # The file has gone since it was scored. Its caption is still shown.
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    file = io.BytesIO()
    image.save(file, "PNG")
    return _data_url("image/png", file)


def _data_url(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
