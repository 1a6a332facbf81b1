"""`dfbnet classify --out`: what it costs beside decoding, what it saves, and how it grows.

Every arm is a command of its own, and the arms take turns. `speedup` times the work, from the
first file to the last answer; the others time whole commands. Linux only.
"""

import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from typing import Annotated, Any

import typer

from dfbnet.engines.images.folders import find_images
from dfbnet.engines.terminal import run_program
from local_ray import local_ray
from photos import EnlargeOption, read_photos
from server_process import children_of

_DFBNET, _FREE = ("-m", "dfbnet.cli"), ("-m", "rivals.free_backend")
_RIVAL = ("-m", "rivals.batch_loops")
_DIFFERENT_PHOTOS = 2000

program = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Rounds = Annotated[int, typer.Option(min=1, max=20)]
Data = Annotated[Path, typer.Option(help="Photos.")]


def _start(*arguments: object, **environment: str) -> subprocess.Popen[str]:
    path = os.pathsep.join([str(Path(__file__).resolve().parent), *sys.path])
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
