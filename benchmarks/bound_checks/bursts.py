"""What the grouping of near-duplicates prevents, and what it costs in speed."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.certify import Proof, certify
from dfbnet.engines.calibration.parts import Parts
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.groups import group_files, group_sequence, thumbnail
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.runtime.task import Classes
from dfbnet.engines.terminal import track
from support.stored_scores import (
    BundleArgument,
    DataOption,
    DrawsOption,
    ScoresOption,
    StoredScores,
)

GOAL = Goal("disagreement", 0.02, 0.95)
# The lengths of the bursts in each draw, and its bound. So few long bursts could not prove 2%, and
# a certificate that is never given cannot fail.
SAMPLES = {
    "5": ([5] * 480, 0.02),
    "40": ([40] * 100, 0.1),
    "mixed": ([1] * 600 + [5] * 120 + [40] * 30, 0.1),
}


class Grouping(StrEnum):
    NAMED = "named"
    # As if the files had random names.
    SHUFFLED = "shuffled"
    NONE = "none"

    def of(self, thumbnails: Pixels, random: np.random.Generator) -> Classes:
        order = np.arange(len(thumbnails))
        if self is Grouping.NONE:
            return order
        order = random.permutation(order) if self is Grouping.SHUFFLED else order
        return group_sequence(thumbnails[order])[order.argsort()]


def thumbnails_of(stored: StoredScores) -> list[Pixels]:
    preprocessing = stored.model.bundle.manifest.preprocessing
    return [thumbnail(to_pixels(path, preprocessing)) for path in stored.paths]


def draw_bursts(tracks: Classes, lengths: list[int], random: np.random.Generator) -> Classes:
    """Consecutive frames from a random start. A burst wraps around, so all are equally likely."""
    bursts = []
    for length in random.permutation(lengths):
        frame = random.integers(len(tracks))
        start, end = tracks.searchsorted([tracks[frame], tracks[frame] + 1])
        bursts.append(start + np.sort((frame - start + np.arange(length)) % (end - start)))
    return np.concatenate(bursts)


def certified(answers: ExitAnswers, costs: Costs, goal: Goal, parts: Parts) -> Proof | None:
    try:
        return certify(answers, None, costs, goal, parts)
    except DfbnetError:
        return None


def on_all(proof: Proof | None, answers: ExitAnswers, costs: Costs) -> tuple[float, float]:
    """The true disagreement and speed-up."""
    if proof is None:
        return 0, 1
    trial = ThresholdTrial.run(proof.thresholds, answers, None)
    return float(trial.losses.mean()), costs.speedup(trial.outcomes)


def bursts(
    data: Annotated[Path, typer.Option(help="GTSRB's training images, as CLASS/TRACK_FRAME.ppm.")],
    bundle: BundleArgument = None,
    scores: ScoresOption = None,
    draws: DrawsOption = 1000,
    lengths: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(SAMPLES)}.")] = None,
    grouping: Annotated[list[Grouping] | None, typer.Option(help="By default, all.")] = None,
) -> None:
    """Count the certificates that fail on bursts of video frames, with and without grouping."""
    stored = StoredScores.load(bundle, data, cache=scores)
    answers, costs, thumbnails = stored.answers, stored.costs, np.stack(thumbnails_of(stored))
    names = [str(path).rpartition("_")[0] for path in stored.paths]
    track_of = np.unique(names, return_inverse=True)[1]
    for way in grouping or Grouping:
        for name in lengths or SAMPLES:
            (sizes, bound), results = SAMPLES[name], []
            goal = replace(GOAL, bound=bound)
            for seed in track(range(draws), "Drawing"):
                drawn = draw_bursts(track_of, sizes, random := np.random.default_rng(seed))
                parts = Parts.at_random(way.of(thumbnails[drawn], random))
                proof = certified(answers.select(drawn), costs, goal, parts)
                results.append((*on_all(proof, answers, costs), parts.groups, bool(proof)))
            changed, speedups, groups, is_certified = np.transpose(results)
            print(
                f"Bursts of {name} at {bound:.0%}, grouping {way}: broken in "
                f"{(changed > bound).sum()} of {draws} draws, and {is_certified.sum():.0f} "
                f"certified; medians of {np.median(groups):.0f} groups for {len(sizes)} bursts, "
                f"{np.median(changed):.2%} changed and {np.median(speedups):.2f}x",
                flush=True,
            )


def speed_kept(answers: ExitAnswers, groups: Classes, costs: Costs, draws: int) -> float:
    """Speed-up with grouping / speed-up without. Half of the groups test, as in `optimize`."""

    def mean_speedup(groups: Classes) -> float:
        speedups = []
        for seed in range(draws):
            halves = np.array_split(np.random.default_rng(seed).permutation(np.unique(groups)), 2)
            proof = certified(answers, costs, GOAL, Parts.of(groups, *halves))
            speedups.append(on_all(proof, answers, costs)[1])
        return float(np.mean(speedups))

    return mean_speedup(groups) / mean_speedup(np.arange(len(groups)))


def grouping_cost(
    data: DataOption,
    bundle: BundleArgument = None,
    scores: ScoresOption = None,
    draws: DrawsOption = 200,
) -> None:
    """Compare the certified speed with and without grouping, on images that are not bursts."""
    stored = StoredScores.load(bundle, data, cache=scores)
    groups = group_files(stored.paths, thumbnails_of(stored))
    kept = speed_kept(stored.answers, groups, stored.costs, draws)
    print(f"{len(groups)} images in {len(np.unique(groups))} groups keep {kept:.1%} of the speed")
