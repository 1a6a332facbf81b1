"""Tests the grouping of near-duplicates: what it finds, what it prevents, and what it costs."""

from contextlib import closing
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from time import perf_counter
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.certify import Proof, certify
from dfbnet.engines.calibration.parts import Parts
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.costs import Costs, measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.scored_images import ScoredImages, score_images
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.images.groups import group_sequence, thumbnail
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes
from dfbnet.engines.terminal import run_program, track
from dfbnet.export import default_bundle

GOAL = Goal("disagreement", 0.02, 0.95)
# The lengths of the bursts in each draw, and its bound. So few long bursts could not prove 2%, and
# a certificate that is never given cannot fail.
SAMPLES = {
    "5": ([5] * 480, 0.02),
    "40": ([40] * 100, 0.1),
    "mixed": ([1] * 600 + [5] * 120 + [40] * 30, 0.1),
}

app = typer.Typer(help=__doc__)
BundleArgument = Annotated[Path | None, typer.Argument(help="By default, the bundled model.")]


class Grouping(StrEnum):
    NAMED = "named"
    # The files' names say nothing.
    SHUFFLED = "shuffled"
    NONE = "none"

    def of(self, thumbnails: Pixels, random: np.random.Generator) -> Classes:
        order = np.arange(len(thumbnails))
        if self is Grouping.NONE:
            return order
        order = random.permutation(order) if self is Grouping.SHUFFLED else order
        return group_sequence(thumbnails[order])[order.argsort()]


def scored(bundle: Path | None, data: Path) -> tuple[ScoredImages, Pixels, Costs]:
    with closing((model := Model.load(bundle or default_bundle())).chain):
        sample = score_images(model, find_images(data), None)
        with model.load_full_model() as full:
            costs = measure_costs(model, full, batch_size=1)
    preprocessing = model.bundle.manifest.preprocessing
    return (
        sample,
        np.stack([thumbnail(to_pixels(path, preprocessing)) for path in sample.paths]),
        costs,
    )


def recovery(tracks: Classes, groups: Classes) -> str:
    """By pairs of frames."""

    def pairs(*labels: Classes) -> int:
        sizes = np.unique(np.array(labels), axis=1, return_counts=True)[1]
        return int(sizes @ (sizes - 1))

    both = pairs(tracks, groups)
    return (
        f"{len(np.unique(tracks))} tracks in {len(np.unique(groups))} groups; "
        f"{both / pairs(tracks):.1%} of the pairs in a track share a group, and "
        f"{both / pairs(groups):.1%} of the pairs in a group share a track"
    )


def draw_bursts(tracks: Classes, lengths: list[int], random: np.random.Generator) -> Classes:
    """Consecutive frames from a random one on, around the track, so that all are equally likely."""
    bursts = []
    for length in random.permutation(lengths):
        frame = random.integers(len(tracks))
        start, end = tracks.searchsorted([tracks[frame], tracks[frame] + 1])
        bursts.append(start + np.sort((frame - start + np.arange(length)) % (end - start)))
    return np.concatenate(bursts)


def certified(record: ExitAnswers, costs: Costs, goal: Goal, parts: Parts) -> Proof | None:
    try:
        return certify(record, None, costs, goal, parts)
    except DfbnetError:
        return None


def on_all(proof: Proof | None, record: ExitAnswers, costs: Costs) -> tuple[float, float]:
    """The true disagreement and speed-up."""
    if proof is None:
        return 0, 1
    trial = ThresholdTrial.run(proof.thresholds, record, None)
    return float(trial.losses.mean()), costs.speedup(trial.outcomes)


@app.command()
def tracks(
    data: Annotated[Path, typer.Option(help="GTSRB's training images, as CLASS/TRACK_FRAME.ppm.")],
    bundle: BundleArgument = None,
    draws: Annotated[int, typer.Option(min=1)] = 1000,
    bursts: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(SAMPLES)}.")] = None,
    grouping: Annotated[list[Grouping] | None, typer.Option()] = None,
) -> None:
    """Count the certificates that fail, when the tracks stand for all traffic."""
    sample, thumbnails, costs = scored(bundle, data)
    names = [str(path).rpartition("_")[0] for path in sample.paths]
    track_of = np.unique(names, return_inverse=True)[1]
    # The grouping's constants were chosen on the even tracks.
    odd = track_of % 2 == 1
    for way in (Grouping.NAMED, Grouping.SHUFFLED):
        started, groups = perf_counter(), way.of(thumbnails[odd], np.random.default_rng(0))
        print(f"{way}, in {perf_counter() - started:.1f} s: {recovery(track_of[odd], groups)}")
    for way in grouping or Grouping:
        for name in bursts or SAMPLES:
            (lengths, bound), results = SAMPLES[name], []
            goal = replace(GOAL, bound=bound)
            for seed in track(range(draws), "Drawing"):
                drawn = draw_bursts(track_of, lengths, random := np.random.default_rng(seed))
                parts = Parts.at_random(way.of(thumbnails[drawn], random))
                proof = certified(sample.record.select(drawn), costs, goal, parts)
                results.append((*on_all(proof, sample.record, costs), parts.groups, bool(proof)))
            changed, speedups, groups, is_certified = np.transpose(results)
            print(
                f"Bursts of {name} at {bound:.0%}, grouping {way}: broken in "
                f"{(changed > bound).sum()} of {draws} draws, and {is_certified.sum():.0f} "
                f"certified; medians of {np.median(groups):.0f} groups for {len(lengths)} bursts, "
                f"{np.median(changed):.2%} changed and {np.median(speedups):.2f}x",
                flush=True,
            )


def speed_kept(record: ExitAnswers, groups: Classes, costs: Costs, draws: int) -> float:
    """With grouping, as a share of that without. Half of the groups test, as in `optimize`."""

    def mean_speedup(groups: Classes) -> float:
        speedups = []
        for seed in range(draws):
            halves = np.array_split(np.random.default_rng(seed).permutation(np.unique(groups)), 2)
            proof = certified(record, costs, GOAL, Parts.of(groups, *halves))
            speedups.append(on_all(proof, record, costs)[1])
        return float(np.mean(speedups))

    return mean_speedup(groups) / mean_speedup(np.arange(len(groups)))


@app.command()
def cost(
    data: Annotated[Path, typer.Option(help="A job's photos.")],
    bundle: BundleArgument = None,
    draws: Annotated[int, typer.Option(min=1)] = 200,
) -> None:
    """Compare the certified speed with and without grouping, on photos that are no bursts."""
    sample, _, costs = scored(bundle, data)
    kept = speed_kept(sample.record, sample.groups, costs, draws)
    print(f"{len(sample.paths)} photos in {sample.group_count} groups keep {kept:.1%} of the speed")


if __name__ == "__main__":
    run_program(app)
