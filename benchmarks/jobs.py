"""Runs `dfbnet optimize` on real jobs, as a user would, and prints the tables of docs/results.md.

`optimize` sees only a job's `traffic` folder. Its bundle is then timed on `test` against the full
model, in fp32 and in int8: at batch 1, from decoded pixels to answers, by the thread's CPU clock.
With `--costs`, the search plans for a GPU instead, and each exit's share of `test` is priced from
a table, which gives a forecast. Each finished step is cached in `--work`, so a stopped run resumes.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

import numpy as np
import typer

import gpu_forecast
from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.images.digests import digest
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.task import Decisions, Floats, Mask, Scores, Task
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.terminal import run_program, track
from dfbnet.export.optimizer.result import Optimized, early_exit_rate
from dfbnet.export.optimizer.work_folder import WorkFolder
from latency import TimedModel, load_images, time_in_blocks
from support.source_tree import DFBNET
from support.workloads import WORKLOADS, Workload

WARM_UP_RUNS = 5
_EFFORT = ("Exits", "Minutes", "Peak GB")
MEASURED_TABLES = (
    ("Against the full model", "Printed", "Against int8", "Early-exit rate"),
    ("Changed", "Changed by int8 alone", "Accuracy", "Recall"),
    _EFFORT,
)
FORECAST_TABLES = (("GPU forecast", "Printed", "Early-exit rate", "Changed", "Recall"), _EFFORT)


def cached(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    result: dict[str, Any] = json.loads(path.read_text())
    return result


@dataclass(frozen=True)
class Job:
    workload: Workload
    # Has `traffic/` and `test/`.
    folder: Path
    work: Path
    # The full models' scores, which all jobs share.
    scores: Path
    costs: str | None = None

    @classmethod
    def of(cls, name: str, workload: Workload, data: Path, work: Path, costs: str | None) -> "Job":
        own = work / (f"{name}-{Path(costs).stem}" if costs else name)
        own.mkdir(parents=True, exist_ok=True)
        return cls(workload, data / workload.folder, own, work / "scores", costs)

    def optimized(self) -> tuple[Optimized, dict[str, Any]]:
        """The result of `optimize`, and its time and peak memory."""
        run = cached(self.work / "optimize.json", partial(run_optimize, self))
        return Optimized.model_validate(run["result"]), run


def run_optimize(job: Job) -> dict[str, Any]:
    workload, command = job.workload, [str(DFBNET), "optimize", "--json"]
    if job.costs:
        command = [sys.executable, gpu_forecast.__file__, "--costs", job.costs]
        command += ["--network", workload.network]
    command += [
        option.format(job.folder) for option in (*workload.model_options, *workload.decision)
    ]
    command += ["--data", str(workload.traffic(job.folder, job.work)), "--device", "cpu"]
    command += ["--out", str(job.work / "bundle"), "--keep-scores", str(job.scores)]
    started = monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise DfbnetError(f"optimize failed on {workload.title}")
    cost = {"seconds": monotonic() - started, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
    return {"result": json.loads(printed), **cost}


def run_test(job: Job) -> dict[str, Any]:
    """The bundle's exit shares and changed answers on `test`, untimed."""
    model = Model.load(job.work / "bundle", device="cpu", threads=usable_cores())
    full, task, paths = model.load_full_model(), model.chain.task, find_images(job.folder / "test")
    # The model's own scores serve every bundle that is made of it.
    kept = WorkFolder(job.scores, job.work)
    key = (job.workload.folder, job.workload.model_options, model.resizing)

    def of_full(missing: list[Path]) -> Scores:
        return np.stack([row.answer() for row in full.run_files(missing, full.resolve(None))])

    taken, decisions, largest_gap = [], [], 0.0
    for path, row in zip(
        track(paths, "Testing"), model.run_files(paths, model.thresholds), strict=True
    ):
        taken.append(len(row.scores) - 1)
        wanted, is_flagged = row.scores[-1], bool(task.flags_of(row.answer()))
        if len(row.scores) < len(model.thresholds) or is_flagged:
            (wanted,) = kept.cached(key, {digest(path.read_bytes()): path}, of_full)
        if is_flagged:
            largest_gap = max(largest_gap, float(np.abs(row.answer() - wanted).max()))
        decisions.append(task.decide(np.array([row.answer(), wanted])))
    ours, theirs = np.array(decisions).T
    classes = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    weights = job.workload.weights(len(paths), classes)
    return {
        "exit_ratios": np.bincount(taken, weights, len(model.thresholds)).tolist(),
        "changed": weights @ task.differ(ours, theirs),
        "recalls": recalls(task, ours, theirs, weights),
        # Of a flagged or kept image's scores, from those of the full model alone.
        "largest_gap": largest_gap,
    }


def run_forecast(job: Job) -> tuple[float, dict[str, Any]]:
    assert job.costs
    table = gpu_forecast.read_costs(job.costs, job.workload.network)
    profiles = job.optimized()[0].exit_profiles
    tested = cached(job.work / "test.json", partial(run_test, job))
    return gpu_forecast.forecast(table, profiles, tested["exit_ratios"]), tested


@contextmanager
def model_in_int8(bundle: Bundle, traffic: Path) -> Iterator[Chain]:
    """The model alone, quantised as a whole: what a user could do without any exit."""
    import torch

    from dfbnet.export.int8.sample import Int8Sample
    from dfbnet.export.target import ServingTarget
    from dfbnet.export.trial_graphs import TrialGraphs
    from dfbnet.models.checkpoint import Checkpoint
    from dfbnet.models.segments import cut

    manifest = bundle.manifest
    task = task_of(manifest)
    _, full = cut(Checkpoint.load(bundle.path(manifest.checkpoint)).network, task, "fp32")
    sample = Int8Sample.of(traffic, manifest.preprocessing, after_a_search=True)
    ranges = torch.from_numpy(sample.for_ranges)
    shapes = [torch.Size([manifest.score_count])]
    with tempfile.TemporaryDirectory() as scratch:
        graphs = TrialGraphs(ServingTarget.choices("onnxruntime", "cpu")[0], Path(scratch))
        graph = graphs.prepare("the model in int8", full, ranges[:2], shapes, ranges)
        del full
        with graphs.opened([graph], [1]) as workspace:
            yield Chain(workspace, task=task)


def run_benchmark(workload: Workload, folder: Path, bundle: Path) -> dict[str, Any]:
    model = Model.load(bundle, device="cpu")
    images, truth = load_images(folder / "test", model.bundle.manifest, no_labels=False)
    full, task = model.load_full_model(), model.chain.task
    weights = workload.weights(len(images), truth)
    taken, names = np.zeros(len(images), np.intp), ("full", "int8", "cascade")
    ms = dict.fromkeys(names, 0.0)
    answers = {name: np.zeros_like(taken, task.dtype) for name in names}
    with model_in_int8(model.bundle, folder / "traffic") as int8:
        # Images of one weight are timed together, since a model's clock gives only a total.
        groups = [np.flatnonzero(weights == weight) for weight in np.unique(weights)]
        # All at once, since a `TimedModel` closes its model when it is collected.
        trios = [
            (TimedModel(full), TimedModel(replace(full, chain=int8)), TimedModel(model))
            for _ in groups
        ]
        for rows, sides in zip(groups, trios, strict=True):
            time_in_blocks(sides, [images[row] for row in rows], WARM_UP_RUNS)
            for name, side in zip(names, sides, strict=True):
                ms[name] += weights[rows].sum() * 1000 * side.own_seconds / len(side.seconds)
                answers[name][rows] = side.decisions(len(rows))
            taken[rows] = sides[-1].outcomes[: len(rows)]
    return {"exit_ratios": np.bincount(taken, weights, len(model.thresholds)).tolist()} | {
        name: {
            "ms": ms[name],
            "changed": weights @ task.differ(own, answers["full"]),
            "accuracy": None if truth is None else weights @ (task.top(own) == truth),
            "recalls": recalls(task, own, answers["full"], weights),
        }
        for name, own in answers.items()
    }


def recalls(
    task: Task, ours: Decisions, theirs: Decisions, weights: Floats
) -> list[tuple[float, float]]:
    pairs = zip(task.flagged(ours).T, task.flagged(theirs).T, strict=True)
    return [weighted_share(raised[wanted], weights[wanted]) for raised, wanted in pairs]


def with_errors(shares: Sequence[tuple[float, float]]) -> str:
    return ", ".join(f"{mean:.1%} ± {error:.1%}" for mean, error in shares)


def weighted_share(is_counted: Mask, weights: Floats) -> tuple[float, float]:
    """The share and its standard error."""
    share = float(np.average(is_counted, weights=weights))
    return share, float(np.linalg.norm(weights * (is_counted - share)) / weights.sum())


def measure(job: Job) -> list[str]:
    """The job's row in each of the tables."""
    workload, (made, run) = job.workload, job.optimized()
    if job.costs:
        speedup, found = run_forecast(job)
        early = early_exit_rate(made.exit_profiles, found["exit_ratios"])
        recall = with_errors(found.get("recalls", ()))
        recall += f", scores within {found['largest_gap']:.0e}" if recall else ""
        changed = f"{found['changed']:.1%} | {recall}"
        rows = [f"{speedup:.2f}x | {made.speedup:.2f}x | {early:.0%} | {changed}"]
    else:
        benchmark = partial(run_benchmark, workload, job.folder, job.work / "bundle")
        rows = measured_rows(made, found := cached(job.work / "measured.json", benchmark))
    shares = zip(made.exits, found["exit_ratios"], strict=False)
    exits = "; ".join(f"{name} ({share:.0%})" for name, share in shares) or made.obstacle
    rows.append(f"{exits} | {run['seconds'] / 60:.1f} | {run['peak_gb']:.1f}")
    size = f", {workload.images:,} images" if workload.images else ""
    return [f"| `{workload.folder}`{size} | {workload.title} | {row} |" for row in rows]


def measured_rows(made: Optimized, timed: dict[str, Any]) -> list[str]:
    full, int8, cascade, ratios = (timed[key] for key in ("full", "int8", "cascade", "exit_ratios"))
    accuracy = f"{full['accuracy']:.1%} to {cascade['accuracy']:.1%}" if full["accuracy"] else ""
    recall = with_errors(cascade.get("recalls", ()))
    return [
        f"{full['ms'] / cascade['ms']:.2f}x | {made.speedup:.2f}x "
        f"| {int8['ms'] / cascade['ms']:.2f}x | {early_exit_rate(made.exit_profiles, ratios):.0%}",
        f"{cascade['changed']:.1%} | {int8['changed']:.1%} | {accuracy} | {recall}",
    ]


def show(headings: tuple[str, ...], rows: Sequence[str]) -> None:
    print("| Job | Model |", " | ".join(headings), "|")
    print("| --- " * (len(headings) + 2) + "|", *rows, "", sep="\n")


def jobs(
    data: Annotated[Path, typer.Option(help="A folder for each job, with traffic/ and test/.")],
    work: Annotated[Path, typer.Option(help="Where bundles and results are kept.")],
    only: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(WORKLOADS)}.")] = None,
    costs: Annotated[str | None, typer.Option(help=gpu_forecast.COSTS_HELP)] = None,
    images: Annotated[
        list[int] | None,
        typer.Option(min=300, help="Optimize on only so many images. Repeat it to compare sizes."),
    ] = None,
    reshuffles: Annotated[
        int, typer.Option(min=1, help="Run each job on so many orders of its traffic.")
    ] = 1,
) -> None:
    """Optimize each job's model on its traffic, and measure the bundle on its test images."""
    if unknown := set(only or ()) - set(WORKLOADS):
        raise DfbnetError(f"there is no job {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    chosen = {name: WORKLOADS[name] for name in only or WORKLOADS}
    if images:
        chosen = {
            name if count == whole.images else f"{name}-{count}": replace(whole, images=count)
            for name, whole in chosen.items()
            for count in images
        }
    chosen = {
        f"{name}-reshuffle-{seed}" if seed else name: replace(item, reshuffle=seed)
        for name, item in chosen.items()
        for seed in range(reshuffles)
    }
    rows = [measure(Job.of(name, item, data, work, costs)) for name, item in chosen.items()]
    for headings, table in zip(
        FORECAST_TABLES if costs else MEASURED_TABLES, zip(*rows, strict=True), strict=True
    ):
        show(headings, table)


if __name__ == "__main__":
    run_program(lambda: typer.run(jobs))
