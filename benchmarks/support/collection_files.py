"""The same images as tables and as a zip file."""

import csv
import json
import os
import zipfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path


def write_collections(paths: Sequence[Path], stem: Path) -> list[Path]:
    """CSV and JSON with paths, Parquet with the images in one row group, and last a zip file."""
    import pyarrow as pa
    from pyarrow import parquet

    files = [stem.with_suffix(suffix) for suffix in (".csv", ".json", ".parquet", ".zip")]
    rows = [
        {"id": number, "path": str(path), "caption": f"the caption of image number {number}"}
        for number, path in enumerate(paths)
    ]
    with files[0].open("w", newline="") as file:
        (table := csv.DictWriter(file, rows[0])).writeheader()
        table.writerows(rows)
    files[1].write_text(json.dumps(rows))
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    columns = pa.Table.from_pylist(rows).drop_columns("path").append_column("image", [images])
    parquet.write_table(columns, files[2], row_group_size=len(rows), use_dictionary=False)
    with zipfile.ZipFile(files[3], "w") as archive:
        for path in paths:
            archive.write(path, path.name)
    return files


def index_megabytes(archive: Path) -> int:
    """What a new process grows by when `zipfile` opens the archive."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_growth_on_opening, archive).result() // 10**6


def _growth_on_opening(archive: Path) -> int:
    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident()
    with zipfile.ZipFile(archive):
        return resident() - before
