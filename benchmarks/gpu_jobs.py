"""Times the real jobs' cascades on a GPU, with the `torch` back end and random weights.

Each replica has a job's networks. Its thresholds are set so that each exit answers the share of the
synthetic JPEGs that it answered of the real images. So it shows time, and nothing of accuracy.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
import typer

from dfbnet.engines.bundle.bundle import MANIFEST, Bundle, read_manifest
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.evaluation.full_queue import mixed_exits
from dfbnet.engines.evaluation.timing import Effort, Load, time_interleaved
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.jobs.end_to_end import evenly_mixed, measure_end_to_end
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at
from dfbnet.engines.terminal import run_program
from dfbnet.export.doctor.images import synthetic_images
from dfbnet.export.doctor.networks import at_its_size
from dfbnet.export.doctor.steps.server import connections_for, load_both
from dfbnet.export.doctor.steps.subject import imposed
from dfbnet.export.doctor.workloads import PREPROCESSING
from dfbnet.export.target import MAX_BATCH
from support.replicas import REPLICAS, Replica, write_bundle

app = typer.Typer(help=__doc__, add_completion=False)

Job = Annotated[str, typer.Argument(help=f"One of {', '.join(REPLICAS)}.")]
Work = Annotated[Path, typer.Option(help="Where the replicas are kept.")]
Batch = Annotated[int, typer.Option(help="The bundle's --max-batch.")]

_IMAGES, _SMALL, _COMPILED_BATCH = 256, (500, 375), 256
_FROM_PIXELS, _FROM_JPEGS = Effort(seconds=1.5, rounds=3), Effort(seconds=6, rounds=2)


def load(folder: Path, max_batch: int, decode_on: DecodeOn = "cpu") -> Model:
    manifest = read_manifest(folder / MANIFEST)
    Bundle(folder, manifest.model_copy(update={"max_batch": max_batch})).write_manifest()
    # As a job resizes for a bundle from `optimize`.
    options: dict[str, Any] = {"resizing": "quick", "threads": usable_cores()}
    return Model.load(folder, backend="torch", decode_on=decode_on, **options)


def impose(
    model: Model, files: Sequence[Path], exit_ratios: Sequence[float]
) -> tuple[Thresholds, list[Path]]:
    """Thresholds that give these ratios, and the files in an order that spreads each exit's."""
    count, on_cpu = len(exit_ratios), replace(model, decode_on="cpu")
    gates = [
        [row.gate for row in on_cpu.run_files(files, leaving_at(index, count))]
        for index in range(count - 1)
    ]
    thresholds, exits = imposed(gates, exit_ratios[:-1], count)
    return thresholds, cast(list[Path], evenly_mixed(files, np.array(exits)))


def compiled(replica: Replica, gpu: int | None) -> Load:
    """PyTorch alone: compiled, in large batches that are on the GPU already."""
    place, batch = ("cpu", 2) if gpu is None else (f"cuda:{gpu}", _COMPILED_BATCH)
    network: Any = at_its_size(replica.model, replica.classes).eval().requires_grad_(False)
    size = (replica.model.size, replica.model.size)
    layout: dict[str, Any] = {"memory_format": torch.channels_last}
    dtype = torch.float32 if gpu is None else torch.float16
    run = torch.compile(network.to(place, dtype, **layout))
    images = torch.randn(batch, 3, *size).to(place, dtype, **layout)
    # The first batches are launched while the GPU is idle, so more must dilute them.
    repeats = 1 if gpu is None else 4
    result = Load(lambda: [run(images) for _ in range(repeats)][-1].cpu(), batch * repeats)
    result.run()
    return result


@app.command()
def make(job: Job, work: Work, precision: Literal["fp16", "fp32"] = "fp16") -> None:
    """Write a job's replica. This needs no GPU."""
    write_bundle(REPLICAS[job], work / job, precision)


@app.command()
def pixels(job: Job, work: Work, batch: Annotated[list[int] | None, typer.Option()] = None) -> None:
    """From decoded pixels, with a full queue: against the full model, and against it compiled."""
    replica, peer = REPLICAS[job], None
    with tempfile.TemporaryDirectory() as folder:
        files = synthetic_images(_SMALL, _IMAGES, Path(folder)).files
        images = [to_pixels(file, PREPROCESSING) for file in files]
    for size in batch or [MAX_BATCH]:
        with load(work / job, size) as model, model.load_full_model() as full:
            peer = peer or compiled(replica, model.gpu)
            exits = mixed_exits(replica.exit_ratios, size, on_cpu=model.gpu is None)
            loads = [
                Load.through(model.chain, images, exits, len(exits)),
                peer,
                Load.through(full.chain, images, [0] * (len(exits) // 2), len(exits)),
            ]
            device = model.chain.workspace.device
            ours, best, plain = time_interleaved(device, loads, effort=_FROM_PIXELS).ms
        print(
            f"{job}, batch {size}: {1000 / ours:,.0f}/s. The full model {1000 / plain:,.0f}/s "
            f"({plain / ours:.2f}x), and compiled {1000 / best:,.0f}/s ({best / ours:.2f}x)",
            flush=True,
        )


@app.command()
def jpegs(
    job: Job,
    work: Work,
    size: Annotated[list[str], typer.Option(help="Such as 500x375. Repeat it for more.")],
    batch: Batch = MAX_BATCH,
    decode_on: Literal["auto", "cpu", "gpu"] = "auto",
) -> None:
    """From JPEG files to answers, as a batch job does it, against the same with no exits."""
    for text in size:
        width, height = map(int, text.split("x"))
        with tempfile.TemporaryDirectory() as folder:
            files = synthetic_images((width, height), _IMAGES, Path(folder)).files
            model = load(work / job, batch, decode_on)
            thresholds, files = impose(model, files, REPLICAS[job].exit_ratios)
            model = replace(model, thresholds=thresholds)
            timed = measure_end_to_end(model, files, float("inf"), _FROM_JPEGS)
        workspace = model.chain.workspace
        early = 1 - workspace.rows_run(workspace.segments - 1) / workspace.rows_run(0)
        after, before = (
            f"{side.images_per_second:,.0f}/s ({side.gpu_decoded:.0%} decoded on the GPU)"
            for side in (timed.after, timed.before)
        )
        print(
            f"{job}, {text}, batch {batch}, --decode-on {model.decode_on}: {timed.speedup:.2f}x, "
            f"{after} against {before}; {early:.0%} early; {timed.decode_ms:.1f} ms to decode",
            flush=True,
        )


@app.command()
def server(job: Job, work: Work, batch: Batch = MAX_BATCH) -> None:
    """`dfbnet serve` with one JPEG of 500x375 in each request, against `--main-only`."""
    with tempfile.TemporaryDirectory() as folder:
        files = synthetic_images(_SMALL, _IMAGES, Path(folder)).files
        with load(work / job, batch) as model:
            thresholds, files = impose(model, files, REPLICAS[job].exit_ratios)
        model, images = replace(model, thresholds=thresholds), [*map(Path.read_bytes, files)]
        rounds = load_both(model, images, connections_for(model, images), Path(folder))
        for count, served in enumerate(rounds, 1):
            speedup = served["cascade"].per_second / served["full_model"].per_second
            print(f"{job}, batch {batch}, after round {count}: {speedup:.2f}x", flush=True)
    for name, figures in served.items():
        print(f"{name}: {figures}")


if __name__ == "__main__":
    run_program(app)
