"""Measures `dfbnet classify --out`: its speed-up, overhead and growth, and forecasts it on a GPU.

Each side of a comparison is a command of its own, and the sides are interleaved. Linux only.
"""

import io
import json
import os
import random
import subprocess
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic, sleep, time
from typing import Annotated, Any

import typer

from dfbnet.engines.images.folders import find_images
from dfbnet.engines.terminal import run_program
from support.collection_files import index_megabytes, write_collections
from support.image_files import EnlargeOption, read_images
from support.job_forecast import forecast
from support.local_ray import local_ray
from support.lost_node import lost_node
from support.server_process import children_of, cpu_seconds
from support.source_tree import THIS_TREE, AgainstOption, python_path, simulator_command
from support.timed_gpu import write_bundle

_DFBNET = sys.executable, "-m", "dfbnet.cli"
_FREE = sys.executable, "-m", "baselines.free_backend"
_BASELINE = sys.executable, "-m", "baselines.batch_loops"
_DISTINCT_IMAGES = 2000
_SHARD_RECORDS, _SHARDS_IN_THE_SMALL_JOB = 1000, 2

program = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)
RoundsOption = Annotated[int, typer.Option(min=1, max=20)]
DataOption = Annotated[Path, typer.Option(help="Real images.")]


def _start(*arguments: object, **environment: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [*map(str, arguments)],
        env=os.environ | {"PYTHONPATH": python_path(THIS_TREE)} | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def _timed(*arguments: object, **environment: str) -> tuple[Any, float]:
    """The JSON that the command printed, and its seconds."""
    started, process = monotonic(), _start(*arguments, **environment)
    printed, _ = process.communicate()
    assert process.returncode == 0, arguments
    return json.loads(printed), monotonic() - started


def _job(source: Path, bundle: Path, out: Path) -> tuple[object, ...]:
    return "classify", source, "--bundle", bundle, "--out", out, "--json"


def _listed(paths: Sequence[Path], file: Path) -> Path:
    file.write_text("".join(f"{path.absolute()}\n" for path in paths))
    return file


@contextmanager
def _scratch() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder)


def _fill(folder: Path, images: Sequence[bytes], count: int) -> list[Path]:
    """One flat folder, the hardest to list. The images repeat, as hard links."""
    folder.mkdir()
    paths = [folder / f"{number:07}.jpg" for number in range(count)]
    for path, image in zip(paths, images, strict=False):
        path.write_bytes(image)
    for path, original in zip(paths[len(images) :], cycle(paths[: len(images)]), strict=False):
        path.hardlink_to(original)
    return paths


@program.command()
def overhead(
    bundle: Path,
    data: DataOption,
    enlarge: EnlargeOption = False,
    files: Annotated[int, typer.Option(min=1)] = 100_000,
    rounds: RoundsOption = 3,
) -> None:
    """Time a job with a free back end, against a pool that only decodes and resizes."""
    ratios = []
    with _scratch() as work:
        images = read_images(data, _DISTINCT_IMAGES, enlarge)
        listed = _listed(_fill(folder := work / "images", images, files), work / "list.txt")
        for number in range(rounds):
            job = _job(folder, bundle, work / f"{number}.parquet")
            bare = files / _timed(*_BASELINE, "bare_pool", listed, bundle)[1]
            ours = files / _timed(*_FREE, *job, "--main-only")[1]
            ratios.append(ours / bare)
            print(f"The pool {bare:.0f} a second, dfbnet {ours:.0f}: {ratios[-1]:.2f}x", flush=True)
    print(f"The median is {median(ratios):.2f}x")


@program.command()
def speedup(
    bundle: Path,
    data: DataOption,
    model: Annotated[Path, typer.Option(help="The bundle's model, as a transformers folder.")],
    rounds: RoundsOption = 4,
    few: Annotated[int, typer.Option(min=1, help="Images in a round, for the baselines.")] = 96,
) -> None:
    """Time the cascade from first file to last answer, against the full model and PyTorch."""
    images = find_images(data)
    random.Random(0).shuffle(images)
    totals = defaultdict[str, list[tuple[int, float, float]]](list)
    with _scratch() as work, local_ray() as environment:
        for number in range(rounds):
            share = _listed(images[number::rounds], work / "share.txt")
            some = _listed(images[number::rounds][:few], work / "some.txt")
            for side, job in {
                "dfbnet": _job(share, bundle, work / f"{number}.csv"),
                "--main-only": (*_job(some, bundle, work / f"main-{number}.csv"), "--main-only"),
            }.items():
                summary, whole = _timed(*_DFBNET, *job)
                totals[side].append((summary["rows"], summary["this_run"]["seconds"], whole))
                print(json.dumps(summary), file=sys.stderr)
            for side in ("data_loader", "ray_data"):
                count = len(images[number::rounds][:few])
                totals[side].append((count, *_timed(*_BASELINE, side, some, model, **environment)))
    rates = {
        side: sum(n for n, *_ in own) / sum(s for _, s, _ in own) for side, own in totals.items()
    }
    for side, own in totals.items():
        each = ", ".join(f"{count / seconds:.2f}" for count, seconds, _ in own)
        around = median(whole - seconds for _, seconds, whole in own)
        ratio = rates[side] / rates["--main-only"]
        print(
            f"{side:12}{rates[side]:7.2f} a second ({each}) {ratio:5.2f}x, "
            f"and {around:.0f} s to start and end"
        )


def _write_shard(path: Path, images: Sequence[bytes]) -> None:
    """As webdataset's writer does. Its times have fractions, so each member has a PAX header."""
    with tarfile.open(path, "w") as tar:
        for number, image in enumerate(islice(cycle(images), _SHARD_RECORDS)):
            details = json.dumps({"key": f"{number:09}", "width": 500, "height": 375}).encode()
            for suffix, content in {"cls": b"7", "jpg": image, "json": details}.items():
                header = tarfile.TarInfo(f"{number:09}.{suffix}")
                header.size, header.mtime, header.mode = len(content), time(), 0o444
                header.uname = header.gname = "bigdata"
                tar.addfile(header, io.BytesIO(content))


def _write_certified_bundle(folder: Path) -> None:
    write_bundle(folder)
    manifest = json.loads((path := folder / "manifest.json").read_text())
    claim = {"risk": "disagreement", "bound": 0.02, "confidence": 0.95, "observed": 0}
    claim |= {"sample_size": 1000, "tested": 1000}
    claim |= {"segments": [item["file"]["sha256"] for item in manifest["segments"]]}
    claim |= {key: manifest[key] for key in ("thresholds", "precision", "preprocessing", "gate")}
    path.write_text(json.dumps(manifest | {"certificate": claim}))


def _main_process_seconds(
    tree: Path, shard: Path, copies: int, bundle: Path | None, cascade: bool
) -> float:
    """The CPU time of the main process, without its children, in a job on copies of a shard."""
    with _scratch() as work:
        (folder := work / "shards").mkdir()
        for number in range(copies):
            (folder / f"shard-{number:06}.tar").hardlink_to(shard)
        if not bundle:
            _write_certified_bundle(work)
        job = _job(folder, bundle or work, work / "labels.parquet")
        job += () if cascade else ("--main-only",)
        command = simulator_command(tree, "free_backend" if bundle else "timed_gpu")
        with _start(*command, *job, PYTHONPATH=python_path(tree)) as process:
            assert process.stdout
            printed = process.stdout.read()
            # Until it is reaped, /proc has its own times apart from its children's.
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            seconds = cpu_seconds([process.pid])
    assert process.returncode == 0 and json.loads(printed)["rows"] == copies * _SHARD_RECORDS
    return seconds


@program.command()
def shards(
    data: DataOption,
    bundle: Annotated[
        Path | None, typer.Argument(help="To run on the CPU. By default, a simulated GPU.")
    ] = None,
    against: AgainstOption = None,
    count: Annotated[int, typer.Option(min=1, help="Shards of 1,000 records to measure.")] = 40,
    rounds: RoundsOption = 5,
    cascade: Annotated[bool, typer.Option(help="A default job, and not --main-only.")] = False,
) -> None:
    """Measure the main process's CPU time for a WebDataset record, with a free back end.

    A record is a JPEG of 500 by 375, a .cls and a .json. To leave start-up out, a small job's time
    is subtracted from that of a job with `--count` more shards.
    """
    trees = {"this tree": THIS_TREE} | ({str(against): against} if against else {})
    micros = defaultdict[str, list[float]](list)
    with _scratch() as work:
        _write_shard(shard := work / "shard.tar", read_images(data, _SHARD_RECORDS, enlarge=True))
        for number in range(rounds):
            for name, tree in [*trees.items()][:: -1 if number % 2 else 1]:
                small, large = (
                    _main_process_seconds(
                        tree, shard, _SHARDS_IN_THE_SMALL_JOB + more, bundle, cascade
                    )
                    for more in (0, count)
                )
                micros[name].append(1e6 * (large - small) / (count * _SHARD_RECORDS))
                print(f"{name}: {micros[name][-1]:.0f} us a record", flush=True)
    for name, own in micros.items():
        print(f"The median of {name} is {median(own):.0f} us ({min(own):.0f} to {max(own):.0f})")
    if against:
        ours, theirs = map(median, micros.values())
        print(f"This tree takes {ours / theirs:.2f} times the other's time")


def _memory(pid: int) -> int:
    """In MB, with its children. Pages that they share count once."""
    total = 0
    with suppress(OSError):
        for member in (pid, *children_of(pid)):
            lines = Path(f"/proc/{member}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total * 1024 // 10**6


def _time_and_memory(source: Path, bundle: Path, rows: int) -> float:
    """Prints both, and returns the seconds."""
    job = (*_FREE, *_job(source, bundle, Path(f"{source}.out.parquet")), "--main-only")
    started, process, peak = monotonic(), _start(*job), 0
    while process.poll() is None:
        peak = max(peak, _memory(process.pid))
        sleep(0.2)
    seconds = monotonic() - started
    assert json.loads(process.communicate()[0])["rows"] == rows
    print(
        f"{source.name:>15}: {seconds:6.1f} s, {rows / seconds:.0f} a second, {peak} MB", flush=True
    )
    return seconds


@program.command()
def sources(
    bundle: Path, data: DataOption, files: Annotated[int, typer.Option(min=10)] = 500_000
) -> None:
    """Measure time and peak memory for tables and a zip, at a tenth of `--files` and at all."""
    images = read_images(data, _DISTINCT_IMAGES)
    for count in (files // 10, files):
        with _scratch() as work:
            paths = _fill(work / "images", images, count)
            for source in write_collections(paths, work / str(count)):
                _time_and_memory(source, bundle, count)
            print(f"Of that, the zip file's own index takes {index_megabytes(source)} MB")


@program.command()
def growth(
    bundle: Path, data: DataOption, files: Annotated[int, typer.Option(min=10)] = 500_000
) -> None:
    """Measure time and peak memory for a tenth of `--files` and for all, and the time to resume."""
    with _scratch() as work:
        images = read_images(data, _DISTINCT_IMAGES)
        for count in (files // 10, files):
            paths = _fill(folder := work / str(count), images, count)
            seconds = _time_and_memory(folder, bundle, count)

        job = (*_FREE, *_job(folder, bundle, work / "killed.parquet"), "--main-only")
        process = _start(*job)
        sleep(seconds / 2)
        process.kill()
        process.communicate()
        started, process = monotonic(), _start(*job)
        # A decoder starts with its first files.
        while not children_of(process.pid):
            sleep(0.02)
        waited, summary = monotonic() - started, json.loads(process.communicate()[0])
        assert summary["rows"] == files
        left = summary["this_run"]["files"]
        print(f"Killed, and resumed for the last {left:,}: working again after {waited:.1f} s")

        for path in paths[: files // 500]:
            path.with_stem(f"new-{path.stem}").hardlink_to(path)
        summary, seconds = _timed(*job)
        print(f"Again, with {summary['this_run']['files']:,} files added: {seconds:.1f} s in all")


program.command()(forecast)
program.command()(lost_node)

if __name__ == "__main__":
    run_program(program)
