"""Times the cascade against the full model alone, at batch 1, from decoded pixels to answer."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

from dfbnet.engines import Classifier, DfbnetError, ImageError, Prediction
from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.cli import options
from dfbnet.engines.evaluation.paired import accuracy_losses, mean_and_standard_error
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes, Decisions, Scores
from dfbnet.engines.runtime.thresholds import format_thresholds
from dfbnet.engines.sources.labelled import labelled_images
from dfbnet.engines.terminal import run_program, track
from dfbnet.export import default_bundle
from support.breakdown import breakdown, show_breakdown
from support.paper_topology import LABEL, imposed_jobs, paper_bundle

log = logging.getLogger("dfbnet.latency")

SAMPLES = Path(__file__).with_name("samples")
WARM_UP_RUNS = 50
# A few images are repeated, up to this many timings.
MIN_RUNS = 400
# The models are interleaved in blocks of images. A block is short against the machine's drift, and
# long enough that each model runs with its own weights in the caches, as it would in service.
BLOCK = 20


@dataclass
class TimedModel:
    model: Model
    seconds: list[float] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    # The exit from 0, or the number of exits for a fused answer.
    outcomes: list[int] = field(default_factory=list)
    # By the device's clock: in all, and inside the segments.
    own_seconds: float = 0
    segment_seconds: float = 0

    def __post_init__(self) -> None:
        self.classifier = Classifier(self.model)

    def time(self, images: list[Pixels]) -> None:
        workspace = self.model.chain.workspace
        busy, clock = workspace.busy_seconds, workspace.device.clock
        before, own_start = sum(busy), clock()
        for image in images:
            started = perf_counter()
            (prediction,) = self.classifier.classify([image])
            self.seconds.append(perf_counter() - started)
            self._note(prediction)
        self.own_seconds += clock() - own_start
        self.segment_seconds += sum(busy) - before

    def milliseconds(self, prefix: str) -> dict[str, float]:
        times = np.array(self.seconds) * 1000
        p50, p99 = np.percentile(times, [50, 99])
        return {f"{prefix}ms": times.mean(), f"{prefix}p50_ms": p50, f"{prefix}p99_ms": p99}

    def decisions(self, count: int) -> Decisions:
        """For the first `count` images."""
        return self.model.chain.task.decide(np.array(self.scores[:count]))

    def _note(self, prediction: Prediction) -> None:
        self.scores.append(prediction.scores)
        self.outcomes.append(prediction.exit - 1 + prediction.fused)


def load_images(
    folder: Path, manifest: Manifest, no_labels: bool
) -> tuple[list[Pixels], Classes | None]:
    paths, truth = labelled_images(folder, manifest, no_labels)
    images, readable, resize = [], [], RESIZERS[manifest.resizing("exact")]
    for index, path in enumerate(track(paths, "Reading images")):
        try:
            images.append(to_pixels(path, manifest.preprocessing, resize=resize))
            readable.append(index)
        except ImageError as error:
            log.warning("Skipped %s: %s", path, error)
    if not images:
        raise DfbnetError(f"no image in {folder} can be read")
    return images, None if truth is None else truth[readable]


def time_in_blocks(
    sides: Sequence[TimedModel], images: list[Pixels], warm_up_runs: int = WARM_UP_RUNS
) -> None:
    for side in sides:
        closed = (1.0,) * len(side.model.thresholds)
        for _ in range(warm_up_runs):
            side.classifier.classify(images[:1], closed)
    runs = images * -(-MIN_RUNS // len(images))
    for block, start in enumerate(track(range(0, len(runs), BLOCK), "Timing")):
        for side in sides if block % 2 else reversed(sides):
            side.time(runs[start : start + BLOCK])


def summarise(
    cascade: TimedModel, full: TimedModel, count: int, truth: Classes | None
) -> dict[str, Any]:
    model = cascade.model
    device, manifest = model.chain.workspace.device, model.bundle.manifest
    answers, full_answers = cascade.decisions(count), full.decisions(count)
    outcomes = np.bincount(cascade.outcomes[:count], minlength=manifest.exits + 1)
    report = {
        "model": manifest.name,
        "backend": model.backend,
        "device": model.device,
        "precision": manifest.precision,
        "threads": device.threads if isinstance(device, HostDevice) else 1,
        "thresholds": model.thresholds,
        "images": count,
        "baseline": "full model" if full.model.main_only else "other bundle",
        **cascade.milliseconds(""),
        **full.milliseconds("main_"),
        "speedup": sum(full.seconds) / sum(cascade.seconds),
        "chain_overhead": cascade.own_seconds / cascade.segment_seconds - 1,
        "exit_ratios": (outcomes / count).tolist(),
        "disagreement": model.chain.task.differ(answers, full_answers).mean(),
        "error": None,
        "main_error": None,
        "error_difference_interval": None,
    }
    if truth is not None:
        answers, full_answers = map(model.chain.task.top, (answers, full_answers))
        mean, error = mean_and_standard_error(accuracy_losses(answers, full_answers, truth))
        report["error"] = np.mean(answers != truth)
        report["main_error"] = np.mean(full_answers != truth)
        report["error_difference_interval"] = [mean - 1.96 * error, mean + 1.96 * error]
    return report


def show(report: dict[str, Any]) -> None:
    print(
        "{model}: {backend} on {device}, {precision}, {threads} thread(s), batch 1, "
        "{images} images\n".format(**report)
    )
    print(f"{'':12}{'mean ms':>9}{'p50 ms':>9}{'p99 ms':>9}{'error':>9}")
    for name, prefix in ((report["baseline"], "main_"), ("cascade", "")):
        times = "".join(f"{report[prefix + key]:9.3f}" for key in ("ms", "p50_ms", "p99_ms"))
        error = report[f"{prefix}error"]
        print(f"{name:12}{times}{'-' if error is None else f'{error:.2%}':>9}")
    *exits, fused = report["exit_ratios"]
    shares = ", ".join(f"exit {number} {share:.1%}" for number, share in enumerate(exits, start=1))
    print(f"\nSpeed-up        {report['speedup']:.2f}x")
    print(f"Thresholds      {format_thresholds(report['thresholds'])}")
    print(f"Answered at     {shares}, fused {fused:.1%}")
    print(f"Chain overhead  {report['chain_overhead']:.1%} of the time in the segments")
    print(f"Answers changed {report['disagreement']:.2%}")
    if report["error"] is not None:
        low, high = (100 * end for end in report["error_difference_interval"])
        middle = 100 * (report["error"] - report["main_error"])
        print(f"Added error     {middle:+.2f} points (paired 95%: {low:+.2f} to {high:+.2f})")
    if report["batches"]:
        show_breakdown(report["batches"])


def latency(
    bundle: Annotated[
        Path | None, typer.Argument(help="By default, the built-in CIFAR-10 model.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Images; in class folders for errors.")] = None,
    thresholds: options.ThresholdsOption = None,
    against: Annotated[
        Path | None, typer.Option(help="Another bundle's cascade, as the baseline.")
    ] = None,
    paper: Annotated[
        bool, typer.Option("--paper", help="Time the paper's network, with its exit ratios.")
    ] = False,
    no_labels: options.NoLabelsOption = False,
    as_json: options.JsonOption = False,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Time the cascade against the full model alone, interleaved in one run."""
    place = options.parse_device(device)
    if paper and (bundle or data or thresholds or against):
        raise DfbnetError("--paper takes no bundle, --data, --thresholds or --against")
    folder = paper_bundle(place) if paper else bundle or default_bundle(place)
    model = Model.load(
        folder, backend=backend, device=place, threads=threads, thresholds=thresholds
    )
    if against:
        baseline = Model.load(against, backend=backend, device=place, threads=threads)
        mine, theirs = model.bundle.manifest, baseline.bundle.manifest
        if (mine.labels, mine.preprocessing) != (theirs.labels, theirs.preprocessing):
            raise DfbnetError("--against needs a bundle with the same labels and preprocessing")
    else:
        baseline = model.load_full_model()
    cascade, full = TimedModel(model), TimedModel(baseline)
    images, truth = load_images(data or SAMPLES, model.bundle.manifest, no_labels)
    if paper:
        rows = breakdown(model, full.model, imposed_jobs(images[0]))
        about = f"{LABEL}; {model.backend} on {model.device}, {model.bundle.manifest.precision}"
        print(json.dumps({"about": about, "batches": rows}, indent=2) if as_json else about)
        if not as_json:
            show_breakdown(rows)
        return
    time_in_blocks((cascade, full), images)
    report = summarise(cascade, full, len(images), truth)
    mixed = np.random.default_rng(0).permutation(len(images))
    jobs = [(images[row], model.thresholds) for row in mixed]
    report["batches"] = [] if against else breakdown(model, full.model, jobs)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    if data is None:
        log.warning(
            "A few sample images show no accuracy, nor the mix of exits that your traffic would "
            "have. Pass --data for both."
        )


if __name__ == "__main__":
    run_program(lambda: typer.run(latency))
