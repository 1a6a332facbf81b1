"""For latency.py: times whole batches, and each part of the chain."""

import os
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any
from unittest.mock import patch

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.interfaces import DeviceImage, Lane
from dfbnet.engines.runtime.row import ImageRow
from dfbnet.engines.runtime.thresholds import Thresholds

BATCHES = (1, 8, 32)
_SECONDS = 2.0
# The mix of exits repeats after about this many images.
_MIN_IMAGES = 96

ImageWithThresholds = tuple[Pixels, Thresholds]


def breakdown(
    model: Model, full: Model, jobs: Sequence[ImageWithThresholds]
) -> list[dict[str, Any]]:
    """A row for each batch size and, on a GPU, the same again without CUDA graphs."""
    device = model.chain.workspace.device
    has_graphs = isinstance(device, CudaDevice) and device.recorder.recorded_all
    rows = list(_rows(model, full, jobs, has_graphs))
    if has_graphs:
        with patch.dict(os.environ, DFBNET_CUDA_GRAPHS="0"):
            plain = Model.load(model.bundle.folder, backend=model.backend, device=device.gpu)
            plain_full = plain.load_full_model()
        with plain, plain_full:
            rows += _rows(plain, plain_full, jobs, has_graphs=False)
    return rows


def show_breakdown(rows: list[dict[str, Any]]) -> None:
    segments = [f"segment {number + 1}" for number in range(len(rows[0]["segment_ms"]))]
    names = ["batch", "graphs", "upload", *segments, "host", "cascade", "full", "speed-up"]
    print("\nMilliseconds per image, with each batch run to its end:")
    print("".join(f"{name:>10}" for name in names))
    for row in rows:
        times = [row["upload_ms"], *row["segment_ms"], row["host_ms"], row["ms"], row["main_ms"]]
        cells = "".join(f"{time:10.3f}" for time in times)
        graphs = "yes" if row["cuda_graphs"] else "no"
        print(f"{row['batch']:10}{graphs:>10}{cells}{row['main_ms'] / row['ms']:9.2f}x")


def _rows(
    model: Model, full: Model, jobs: Sequence[ImageWithThresholds], has_graphs: bool
) -> Iterator[dict[str, Any]]:
    workspace = model.chain.workspace
    upload, clock, spent = workspace._bring_in, workspace.device.clock, dict[str, float]()

    def timed_upload(rows: list[ImageRow], lane: Lane) -> list[DeviceImage]:
        started = clock()
        decoded = upload(rows, lane)
        # In service the copy is only queued, and its time would fall to the first segment.
        if isinstance(workspace.device, CudaDevice):
            workspace.device.synchronize()
        spent["upload_ms"] += clock() - started
        return decoded

    for size in (size for size in BATCHES if size <= workspace.max_batch):
        spent = dict.fromkeys(("upload_ms", "ms", "main_ms"), 0.0)
        with patch.object(workspace, "_bring_in", timed_upload):
            _seconds(model, [(pixels, (1.0,) * len(p)) for pixels, p in jobs[:1]] * size, size)
            spent["upload_ms"], busy = 0, list(workspace.busy_seconds)
            count, endless = 0, cycle(jobs)
            while count < _MIN_IMAGES or spent["ms"] + spent["main_ms"] < _SECONDS:
                block = list(islice(endless, max(BATCHES)))
                spent["ms"] += _seconds(model, block, size)
                spent["main_ms"] += _seconds(full, [(pixels, (0.0,)) for pixels, _ in block], size)
                count += len(block)
        row = {name: 1000 * seconds / count for name, seconds in spent.items()}
        segments = [
            1000 * (a - b) / count for a, b in zip(workspace.busy_seconds, busy, strict=True)
        ]
        host = row["ms"] - row["upload_ms"] - sum(segments)
        yield {
            "batch": size,
            "cuda_graphs": has_graphs,
            **row,
            "segment_ms": segments,
            "host_ms": host,
        }


def _seconds(model: Model, jobs: list[ImageWithThresholds], size: int) -> float:
    clock = model.chain.workspace.device.clock
    started = clock()
    for start in range(0, len(jobs), size):
        pixels, thresholds = zip(*jobs[start : start + size], strict=True)
        for row in model.chain.complete(pixels, thresholds):
            model.predict(row)
    return clock() - started
