"""Sends the `stream` job through a server that starts with no sample, and then other images.

One client sends each image once: the stream's traffic; its test images, except those that the
model's head was fitted on; and then all of `grocery` and `imagenet`, shuffled together. Images
arrive at `--rate` while the learner works, and without a pause while it is idle. The last 1,500
wait for any round to end, so that its result is seen. Every answer is compared with the full
model's, which is computed separately.

The baseline is a bundle that `optimize` makes from all of the stream's traffic, at its certified
thresholds and with no audits. On the test images, the rows that each segment ran are counted for
both bundles, and priced by one interleaved timing. Each finished step is cached in `--work`.
"""

import os
import random
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.request import ProxyHandler, build_opener

import numpy as np
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter
from prometheus_client.parser import text_string_to_metric_families

from dfbnet.engines import DfbnetError
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.evaluation.timing import Effort, Load, time_interleaved
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.task import Floats
from dfbnet.engines.terminal import run_program, track
from jobs import cached
from support.server_process import Server, server_process
from support.source_tree import DFBNET
from support.workloads import ONNX_OPTIONS

BOUND = 0.02
# About two thirds of the stream, so that the sample fills and turns over.
SAMPLE_MIB = 256
# Images between two readings of the server, and those that a point of the plot averages over.
STEP, WINDOW = 50, 1000
# The savings are back once they have this share of what they were before the change.
BACK = 0.75
KEPT_BACK = 1500
_SECONDS_TO_GO_LIVE = 15
_TIMING = Effort(seconds=30, rounds=10)


def read_phases(data: Path) -> list[list[Path]]:
    fitted_on = set((data / "stream/fitted-on.txt").read_text().split())
    test = [path for path in find_images(data / "stream/test") if path.name not in fitted_on]
    others = [*find_images(data / "grocery"), *find_images(data / "imagenet")]
    for images in (test, others):
        random.Random(0).shuffle(images)
    return [find_images(data / "stream/traffic"), test, others]


def optimize(data: Path, out: Path, *options: object) -> None:
    stream = data / "stream"
    model = (stream / "model.onnx", "--labels", stream / "labels.txt", *ONNX_OPTIONS)
    command = (DFBNET, "optimize", *model, "--device", "cpu", "--out", out, *options)
    if not (out / "manifest.json").exists():
        subprocess.run([*map(str, command)], check=True)


def full_model_answers(bundle: Path, images: Sequence[Path]) -> dict[str, Any]:
    with Model.load(bundle, device="cpu", threads=usable_cores(), resizing="quick") as model:
        rows = zip(track(images, "Scoring"), model.run_files(images, (0.0,)), strict=True)
        return {"classes": [int(row.answer().argmax()) for _, row in rows]}


def reading(server: Server) -> dict[str, Any]:
    while (info := server.ask("/model"))["steering"]["pending"]:
        time.sleep(0.02)
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{server.port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = (sample for family in families for sample in family.samples)
    rows = [sample.value for sample in samples if sample.name == "dfbnet_batch_size_sum"]
    # The learner's own time, and that of the rounds that it has waited for.
    stats = (Path(f"/proc/{pid}/stat").read_text().split() for pid in server.workers())
    seconds = sum(int(n) for stat in stats for n in stat[13:17]) / os.sysconf("SC_CLK_TCK")
    kept = {name: info[name] for name in ("version", "steering", "learning", "compute_saved")}
    return kept | {"rows": rows, "learner_seconds": seconds, "time": time.time()}


def wait_for_the_round(server: Server) -> None:
    while server.ask("/model")["learning"]["state"] == "learning":
        time.sleep(1)
    time.sleep(_SECONDS_TO_GO_LIVE)


def send(work: Path, phases: list[list[Path]], rate: float) -> dict[str, Any]:
    for stale in ("bundle", "sample", "learnt"):
        shutil.rmtree(work / stale, ignore_errors=True)
    bundle = shutil.copytree(work / "as-it-is", work / "bundle")
    options = ("--learn", work / "sample", "--max-disagreement", BOUND, "--device", "cpu")
    classes, failed, readings = list[int](), 0, {}
    with server_process(bundle, *options, "--threads", 1, "--sample-mib", SAMPLE_MIB) as server:
        readings[0] = latest = reading(server)
        for number, images in enumerate(phases):
            for place, image in enumerate(track(images, f"Phase {number + 1}"), start=1):
                if len(classes) == sum(map(len, phases)) - KEPT_BACK:
                    wait_for_the_round(server)
                due = time.monotonic() + (latest["learning"]["state"] == "learning") / rate
                try:
                    classes.append(server.ask("/classify", image.read_bytes())["class_id"])
                except (DfbnetError, OSError):
                    classes.append(-1)
                    failed += 1
                if len(classes) % STEP == 0 or place == len(images):
                    readings[len(classes)] = latest = reading(server)
                    shutil.copy(server.log, work / "server.log")
                time.sleep(max(0, due - time.monotonic()))
            if number == 1:
                shutil.copytree(bundle, work / "learnt", ignore=shutil.ignore_patterns(".*"))
        history = server.ask("/history")["periods"]
    return {"classes": classes, "failed": failed, "readings": [*readings.items()], "past": history}


def time_both(work: Path, test: Sequence[Path]) -> dict[str, Any]:
    """The time up to each exit of both bundles, and what the baseline does with the test images."""
    with ExitStack() as stack:
        models = [Model.load(work / n, device="cpu", threads=1) for n in ("learnt", "baseline")]
        models.append((baseline := models[1]).load_full_model())
        for model in models:
            stack.enter_context(model)
        probes = list(Probes.read(baseline.bundle).pixels)
        loads = [
            Load.through(model.chain, probes, [index] * 2, 1)
            for model in models
            for index in range(model.chain.workspace.segments)
        ]
        *ms, main_ms = time_interleaved(baseline.chain.workspace.device, loads, effort=_TIMING).ms
        rows = [(len(row.scores), row.top) for row in baseline.run_files(test, baseline.thresholds)]
    exits = len(models[0].thresholds)
    return {
        "learnt_ms": ms[:exits],
        "baseline_ms": float(np.mean([ms[exits + number - 1] for number, _ in rows])),
        "baseline_classes": [top for _, top in rows],
        "main_ms": main_ms,
    }


def costs_by_answer(run: dict[str, Any]) -> Floats:
    """With the full model as 1, by the server's own record of its launches."""
    periods = [item for item in run["past"] if item["saved"] is not None]
    return np.repeat([1 - p["saved"] for p in periods], [sum(p["answers"]) for p in periods])


def trailing(values: Floats) -> Floats:
    sums, ends = np.append(0, values.cumsum()), np.arange(1, len(values) + 1)
    return np.asarray((sums[ends] - sums[np.maximum(0, ends - WINDOW)]) / ends.clip(max=WINDOW))


def new_versions(run: dict[str, Any]) -> list[int]:
    pairs = zip(run["readings"], run["readings"][1:], strict=False)
    return [count for (_, old), (count, new) in pairs if new["version"] != old["version"]]


def plot(run: dict[str, Any], changed: Floats, change: int, baseline: float, out: Path) -> None:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    top.plot(trailing(costs_by_answer(run)), label=f"The last {WINDOW:,}, audits included")
    top.hlines(baseline, 0, change, "C2", "dashed", label="optimize, given the whole stream")
    top.set(ylabel="Time for an answer", ylim=(0, 1.1))
    top.set_title("ResNet-50 on a CPU. Each dotted line is a new version", fontsize=10)
    top.annotate(" Other images", (change, 1.03), fontsize=9)
    bottom.plot(changed.cumsum() / np.arange(1, len(changed) + 1), label="Of all answers so far")
    bottom.axhline(BOUND, color="C3", linestyle="dashed", label="The bound")
    bottom.set(xlabel="Answers", ylabel="Changed", ylim=(0, 1.6 * BOUND), xlim=(0, len(changed)))
    bottom.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes in (top, bottom):
        axes.axvspan(change, len(changed), color="0.93", zorder=0)
        for count in new_versions(run):
            axes.axvline(count, color="0.5", linestyle="dotted", linewidth=1)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, loc="upper center", ncols=1 if axes is top else 2)
    figure.savefig(out, dpi=120)


def report_bound(run: dict[str, Any], changed: Floats, change: int) -> None:
    budget = run["readings"][-1][1]["steering"]
    excess = changed.cumsum() - BOUND * np.arange(1, len(changed) + 1)
    print(
        f"{run['failed']} of {len(changed):,} requests failed. {changed.mean():.2%} changed: "
        f"{changed[:change].mean():.2%} of the stream, {changed[change:].mean():.2%} after it.\n"
        f"The largest excess over the bound was {max(0, excess.max()):.0f}, with a slack of "
        f"{budget['slack']:.0f}. The server's estimate: {budget['disagreement']:.2%}, from "
        f"{budget['audits']:,} audits."
    )


def report_cost(run: dict[str, Any], timed: dict[str, Any], start: int, end: int) -> None:
    before, after = (dict(run["readings"])[count] for count in (start, end))
    if before["version"] != after["version"]:
        print("A new version went live among the test images, so they cannot be priced.")
        return
    rows = np.subtract(after["rows"], before["rows"])
    bypassed = after["steering"]["bypassed"] - before["steering"]["bypassed"]
    main_ms, baseline_ms = timed["main_ms"], timed["baseline_ms"]
    ms = (rows @ np.diff(timed["learnt_ms"], prepend=0) + bypassed * main_ms) / (end - start)
    print(
        f"On the {end - start:,} test images: {ms:.1f} ms, and the baseline {baseline_ms:.1f}, "
        f"a ratio of {ms / baseline_ms:.2f}. The full model takes {main_ms:.1f} ms."
    )


def report_learning(run: dict[str, Any], main_ms: float, change: int) -> None:
    costs, readings = costs_by_answer(run), run["readings"]
    saved, versions = 1 - trailing(costs), new_versions(run)
    print(f"New versions went live at {versions}, and the images changed at {change:,}.")
    if later := [count for count in versions if count > change]:
        (back,) = np.nonzero(saved[later[0] :] >= BACK * saved[change - 1])
        fell = next((n for n, item in readings if item["learning"]["savings_fell_at"]), 0)
        print(
            f"After the change: the fall was seen in {fell - change:,} images, and a version was "
            f"live in {later[0] - change:,}. The savings went from {saved[change - 1]:.0%} to "
            f"{saved[later[0] - 1]:.0%}, and ended at {saved[-1]:.0%}. They",
            f"were back in {later[0] + back[0] - change:,}." if len(back) else "did not come back.",
        )
    spent = np.diff([item["learner_seconds"] for _, item in readings])
    for (count, _), seconds in zip(readings[1:], spent, strict=True):
        if seconds > 20:
            print(f"  A round ended at {count:,}, after {seconds / 60:.1f} CPU minutes.")
    for name, end, rate in (("stream", change, saved[change - 1]), ("whole run", None, saved[-1])):
        seconds = dict(readings)[end or readings[-1][0]]["learner_seconds"]
        print(
            f"The {name}: learning took {seconds / 60:.1f} CPU minutes, and the exits saved "
            f"{(1 - costs[:end]).sum() * main_ms / 6e4:.1f}. At its last savings, "
            f"{1000 * seconds / (max(rate, 1e-9) * main_ms):,.0f} answers repay the learning."
        )


def learning(
    data: Annotated[Path, typer.Option(help="As for jobs.py.")],
    work: Annotated[Path, typer.Option(help="A folder for the bundles and the results.")],
    out: Annotated[Path, typer.Option(help="The picture to write.")],
    rate: Annotated[float, typer.Option(min=0.1, help="Images a second, during a round.")] = 6,
) -> None:
    """Measure what a learning server costs and changes, from its first answer on."""
    work.mkdir(parents=True, exist_ok=True)
    traffic, test, _ = phases = read_phases(data)
    change = len(traffic) + len(test)
    optimize(data, work / "as-it-is")
    run = cached(work / "run.json", partial(send, work, phases, rate))
    optimize(data, work / "baseline", "--data", data / "stream/traffic")
    own = [
        cached(work / f"own-{number}.json", partial(full_model_answers, work / "as-it-is", images))
        for number, images in enumerate(phases, start=1)
    ]
    timed = cached(work / "timed.json", partial(time_both, work, test))
    changed = np.not_equal(run["classes"], [n for part in own for n in part["classes"]]) * 1.0
    report_bound(run, changed, change)
    report_cost(run, timed, len(traffic), change)
    print(
        f"  Of those, it changed {changed[len(traffic) : change].mean():.2%}, and the baseline "
        f"{np.not_equal(timed['baseline_classes'], own[1]['classes']).mean():.2%}."
    )
    report_learning(run, timed["main_ms"], change)
    plot(run, changed, change, timed["baseline_ms"] / timed["main_ms"], out)


if __name__ == "__main__":
    run_program(lambda: typer.run(learning))
