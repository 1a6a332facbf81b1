"""`dfbnet classify --out`: what it costs beside decoding, what it saves, and how it grows.

Every arm is a command of its own, and the arms take turns. `speedup` times the work, from the
first file to the last answer; `shards` counts CPU time; the others time whole commands. Linux only.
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
from processes import cpu_seconds
from support.local_ray import local_ray
from support.photos import EnlargeOption, read_photos
from support.server_process import children_of
from support.source_tree import PARTS, python_path
from support.timed_gpu import write_bundle

_DFBNET, _FREE = ("-m", "dfbnet.cli"), ("-m", "baselines.free_backend")
_TIMED, _RIVAL = ("-m", "support.timed_gpu"), ("-m", "baselines.batch_loops")
_DIFFERENT_PHOTOS = 2000
_SHARD_SAMPLES, _SHARDS_IN_THE_SMALL_JOB = 1000, 2

program = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Rounds = Annotated[int, typer.Option(min=1, max=20)]
Data = Annotated[Path, typer.Option(help="Photos.")]


def _start(*arguments: object, **environment: str) -> subprocess.Popen[str]:
    """A `PYTHONPATH` in `environment` goes before this process's own."""
    first = environment.get("PYTHONPATH", "").split(os.pathsep)
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), *first, *sys.path]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
    )


def _timed(*arguments: object, **environment: str) -> tuple[Any, float]:
    """What it printed, and the whole command's seconds."""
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


def _fill(folder: Path, photos: Sequence[bytes], count: int) -> list[Path]:
    """One flat folder, the hardest to list. The photos repeat, as hard links."""
    folder.mkdir()
    paths = [folder / f"{number:07}.jpg" for number in range(count)]
    for path, photo in zip(paths, photos, strict=False):
        path.write_bytes(photo)
    for path, original in zip(paths[len(photos) :], cycle(paths[: len(photos)]), strict=False):
        path.hardlink_to(original)
    return paths


@program.command()
def overhead(
    bundle: Path,
    data: Data,
    enlarge: EnlargeOption = False,
    files: Annotated[int, typer.Option(min=1)] = 100_000,
    rounds: Rounds = 3,
) -> None:
    """With a back end that costs nothing, against a pool that only decodes and resizes."""
    ratios = []
    with _scratch() as work:
        photos = read_photos(data, _DIFFERENT_PHOTOS, enlarge)
        listed = _listed(_fill(folder := work / "photos", photos, files), work / "list.txt")
        for number in range(rounds):
            job = _job(folder, bundle, work / f"{number}.parquet")
            bare = files / _timed(*_RIVAL, "bare_pool", listed, bundle)[1]
            ours = files / _timed(*_FREE, *job, "--main-only")[1]
            ratios.append(ours / bare)
            print(f"The pool {bare:.0f} a second, dfbnet {ours:.0f}: {ratios[-1]:.2f}x", flush=True)
    print(f"The median is {median(ratios):.2f}x")


@program.command()
def speedup(
    bundle: Path,
    data: Data,
    model: Annotated[Path, typer.Option(help="The bundle's model, as a transformers folder.")],
    rounds: Rounds = 4,
    few: Annotated[int, typer.Option(min=1, help="Photos in a round, for the slow arms.")] = 96,
) -> None:
    """The cascade on all the photos, against the model alone, for which all cost the same."""
    photos = find_images(data)
    random.Random(0).shuffle(photos)
    totals = defaultdict[str, list[tuple[int, float, float]]](list)
    with _scratch() as work, local_ray() as environment:
        for number in range(rounds):
            share = _listed(photos[number::rounds], work / "share.txt")
            some = _listed(photos[number::rounds][:few], work / "some.txt")
            for arm, job in {
                "dfbnet": _job(share, bundle, work / f"{number}.csv"),
                "--main-only": (*_job(some, bundle, work / f"main-{number}.csv"), "--main-only"),
            }.items():
                summary, whole = _timed(*_DFBNET, *job)
                totals[arm].append((summary["rows"], summary["this_run"]["seconds"], whole))
                print(json.dumps(summary), file=sys.stderr)
            for arm in ("data_loader", "ray_data"):
                count = len(photos[number::rounds][:few])
                totals[arm].append((count, *_timed(*_RIVAL, arm, some, model, **environment)))
    rates = {
        arm: sum(n for n, *_ in own) / sum(s for _, s, _ in own) for arm, own in totals.items()
    }
    for arm, own in totals.items():
        each = ", ".join(f"{count / seconds:.2f}" for count, seconds, _ in own)
        around = median(whole - seconds for _, seconds, whole in own)
        ratio = rates[arm] / rates["--main-only"]
        print(
            f"{arm:12}{rates[arm]:7.2f} a second ({each}) {ratio:5.2f}x, "
            f"and {around:.0f} s to start and end"
        )


def _write_shard(path: Path, photos: Sequence[bytes]) -> None:
    """As webdataset's writer does. Its times have fractions, so each member has a PAX header."""
    with tarfile.open(path, "w") as tar:
        for number, photo in enumerate(islice(cycle(photos), _SHARD_SAMPLES)):
            details = json.dumps({"key": f"{number:09}", "width": 500, "height": 375}).encode()
            for suffix, content in {"cls": b"7", "jpg": photo, "json": details}.items():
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
    """The CPU time of all its threads, and none of its children, in a job on copies of a shard."""
    with _scratch() as work:
        (folder := work / "shards").mkdir()
        for number in range(copies):
            (folder / f"shard-{number:06}.tar").hardlink_to(shard)
        path = python_path(tree)
        if not bundle:
            _write_certified_bundle(work)
        job = _job(folder, bundle or work, work / "labels.parquet")
        job += () if cascade else ("--main-only",)
        with _start(*(_FREE if bundle else _TIMED), *job, PYTHONPATH=path) as process:
            assert process.stdout
            printed = process.stdout.read()
            # Until it is reaped, /proc has its own times apart from its children's.
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            seconds = cpu_seconds([process.pid])
    assert process.returncode == 0 and json.loads(printed)["rows"] == copies * _SHARD_SAMPLES
    return seconds


@program.command()
def shards(
    data: Data,
    bundle: Annotated[
        Path | None, typer.Argument(help="To run on the CPU, and not on timed_gpu.py.")
    ] = None,
    against: Annotated[Path | None, typer.Option(help="Another source tree of dfbnet.")] = None,
    count: Annotated[int, typer.Option(min=1, help="Shards of 1,000 samples to measure.")] = 40,
    rounds: Rounds = 5,
    cascade: Annotated[bool, typer.Option(help="A default job, and not --main-only.")] = False,
) -> None:
    """The main process's CPU time for a WebDataset sample, with a back end that costs nothing.

    A sample is a JPEG of 500 by 375, a .cls and a .json. The time is that of a job with `count`
    more shards than a small one, less the small one's, so that start-up is left out.
    """
    trees = {"this tree": Path(__file__).resolve().parents[1]}
    if against:
        if not all((against / part / "dfbnet").is_dir() for part in PARTS):
            raise typer.BadParameter(f"{against} is not a source tree of dfbnet")
        trees[str(against)] = against
    micros = defaultdict[str, list[float]](list)
    with _scratch() as work:
        _write_shard(shard := work / "shard.tar", read_photos(data, _SHARD_SAMPLES, enlarge=True))
        for number in range(rounds):
            for name, tree in [*trees.items()][:: -1 if number % 2 else 1]:
                small, large = (
                    _main_process_seconds(
                        tree, shard, _SHARDS_IN_THE_SMALL_JOB + more, bundle, cascade
                    )
                    for more in (0, count)
                )
                micros[name].append(1e6 * (large - small) / (count * _SHARD_SAMPLES))
                print(f"{name}: {micros[name][-1]:.0f} us a sample", flush=True)
    for name, own in micros.items():
        print(f"The median of {name} is {median(own):.0f} us ({min(own):.0f} to {max(own):.0f})")
    if against:
        ours, theirs = map(median, micros.values())
        print(f"This tree takes 1/{theirs / ours:.1f} of the other's time")


def _memory(pid: int) -> int:
    """In MB, with its children. Pages that they share count once."""
    total = 0
    with suppress(OSError):
        for member in (pid, *children_of(pid)):
            lines = Path(f"/proc/{member}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total * 1024 // 10**6


@program.command()
def growth(bundle: Path, data: Data, files: Annotated[int, typer.Option(min=10)] = 500_000) -> None:
    """Time and peak memory for a tenth of `files` and for all, and then the time to resume."""
    with _scratch() as work:
        photos = read_photos(data, _DIFFERENT_PHOTOS)
        for count in (files // 10, files):
            paths = _fill(folder := work / str(count), photos, count)
            job = (*_FREE, *_job(folder, bundle, work / f"{count}.parquet"), "--main-only")
            started, process, peak = monotonic(), _start(*job), 0
            while process.poll() is None:
                peak = max(peak, _memory(process.pid))
                sleep(0.2)
            seconds = monotonic() - started
            assert json.loads(process.communicate()[0])["rows"] == count
            print(f"{count:9,} files: {seconds:6.1f} s, {count / seconds:.0f} a second, {peak} MB")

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
        print(f"Killed, and resumed for the last {left:,}: at work again after {waited:.1f} s")

        for path in paths[: files // 500]:
            path.with_stem(f"new-{path.stem}").hardlink_to(path)
        summary, seconds = _timed(*job)
        print(f"Again, with {summary['this_run']['files']:,} files added: {seconds:.1f} s in all")


if __name__ == "__main__":
    run_program(program)
