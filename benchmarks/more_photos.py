"""Plots the speed-up against the number of photos that `optimize` is given: a forecast.

Each point is a whole run of `jobs.py --costs` on the first so many photos of the `stream` job.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure

from dfbnet.engines.terminal import run_program
from gpu_forecast import COSTS_HELP
from jobs import Job, run_forecast
from support.workloads import WORKLOADS

PHOTOS = (600, 2400, 14_000)


def plot(speedups: dict[int, float], out: Path) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(speedups), list(speedups.values()), marker="o")
    for photos, speedup in speedups.items():
        label = f"{speedup:.1f}\N{MULTIPLICATION SIGN}"
        axes.annotate(label, (photos, speedup), (0, 7), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="Unlabelled photos", ylabel="Speed-up, a GPU forecast")
    axes.set_ylim(1, max(speedups.values()) + 0.5)
    axes.set_xticks(list(speedups), [f"{photos:,}" for photos in speedups])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("ViT-B/16 on scenes, with at most 2% of answers changed", fontsize=10)
    figure.savefig(out, dpi=120)


def more_photos(
    data: Annotated[Path, typer.Option(help="As for jobs.py.")],
    work: Annotated[Path, typer.Option(help="As for jobs.py.")],
    out: Annotated[Path, typer.Option(help="The picture to write.")],
    costs: Annotated[str, typer.Option(help=COSTS_HELP)] = "timm",
    photos: Annotated[list[int] | None, typer.Option(min=300, help="It can be repeated.")] = None,
) -> None:
    """Optimize on ever more photos, and plot what each bundle would save on a GPU."""
    whole, speedups = WORKLOADS["stream"], {}
    for count in sorted(photos or PHOTOS):
        name = "stream" if count == whole.photos else f"stream-{count}"
        job = Job.of(name, replace(whole, photos=count), data, work, costs)
        speedups[count], tested = run_forecast(job)
        early, changed = 1 - tested["exit_ratios"][-1], tested["changed"]
        print(f"{count:,} photos: {speedups[count]:.2f}x, {early:.0%} early, {changed:.1%} changed")
    plot(speedups, out)


if __name__ == "__main__":
    run_program(lambda: typer.run(more_photos))
