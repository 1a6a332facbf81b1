"""`dfbnet classify`."""

import csv
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, echo

from dfbnet.engines.cli.options import (
    BackendOption,
    DeviceOption,
    JsonOption,
    ThreadsOption,
    ThresholdsOption,
    load_model,
    parse_device,
)
from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.model import Model
from dfbnet.engines.terminal import printable

_COLUMNS = ("file", "label", "class_id", "confidence", "exit", "fused", "error")


def classify(
    context: Context,
    images: Annotated[list[Path], Argument(help="Images, or folders of them.", exists=True)],
    bundle: Annotated[Path | None, Option(help="By default, the bundled CIFAR-10 model.")] = None,
    thresholds: ThresholdsOption = None,
    top_k: Annotated[int, Option(min=1, help="How many classes the JSON lists.")] = 5,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, Option("--csv", help="Print a row for each file.")] = False,
    backend: BackendOption = "auto",
    device: DeviceOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Classify images. One that cannot be read is reported, and the exit status is then 1."""
    if as_json and as_csv:
        raise DfbnetError("give one of --json and --csv")
    paths = [path for item in images for path in (find_images(item) if item.is_dir() else [item])]
    model = load_model(
        context,
        bundle,
        parse_device(device),
        backend=backend,
        threads=threads,
        thresholds=thresholds,
    )
    results, failed = [], False
    columns = (*_COLUMNS, "tags") if model.bundle.manifest.task.has_tags else _COLUMNS
    table = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
    if as_csv:
        table.writeheader()
    with closing(model.chain):
        for result in _results(model, paths, top_k):
            if "error" in result:
                failed = True
                echo(printable(f"{result['file']}: {result['error']['message']}"), err=True)
            if as_json:
                results.append(result)
            elif as_csv:
                table.writerow(_cells(result))
            elif "error" not in result:
                echo(_line(result))
    if as_json:
        echo(json.dumps({"results": results}, indent=2))
    if failed:
        raise Exit(1)


def _results(model: Model, paths: Sequence[Path], top_k: int) -> Iterator[dict[str, Any]]:
    for path, row in zip(paths, model.run_files(paths, model.thresholds), strict=True):
        try:
            yield {"file": str(path), **model.predict(row).to_dict(top_k)}
        except (ImageError, ScoreError) as error:
            yield {"file": str(path), "error": error.to_dict()}


def _cells(result: dict[str, Any]) -> dict[str, Any]:
    result = result | {"error": result.get("error", {}).get("message", "")}
    if "tags" in result:
        # As JSON, since a label may hold any separator.
        result["tags"] = json.dumps([tag["label"] for tag in result["tags"]], ensure_ascii=False)
    texts = {name: printable(value) for name, value in result.items() if isinstance(value, str)}
    # A spreadsheet would run these as formulas.
    return result | {
        name: f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
        for name, text in texts.items()
    }


def _line(result: dict[str, Any]) -> str:
    way = "fused" if result["fused"] else f"exit {result['exit']}"
    cells = [result["file"], result["label"], f"{result['confidence']:.3f}", way]
    if "tags" in result:
        tags = (f"{tag['label']} {tag['probability']:.3f}" for tag in result["tags"])
        cells.append(f"tags: {', '.join(tags) or 'none'}")
    return "\t".join(map(printable, cells))
