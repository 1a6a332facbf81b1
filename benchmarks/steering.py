"""Replays real scores through the controller of `serve --max-disagreement`.

A stream is clean images, then harder ones, then clean ones again, drawn with replacement. The
harder ones are the clean ones with noise, or those of `--foreign`. Requests come in groups that
share their thresholds, and an audit's result arrives one group late, as in a busy server.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import typer
from PIL import Image

from dfbnet.engines.audit.controller import Controller
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.costs import Costs, measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.decision import outcomes
from dfbnet.engines.runtime.task import Classes, Floats
from dfbnet.engines.runtime.thresholds import Thresholds
from dfbnet.engines.terminal import run_program, track
from dfbnet.export import default_bundle
from drift import noisy

BOUND = 0.02
GROUP = 32
# With repeats, each image comes this often in a row; and this share of all is one image, the
# clean one that exit 1 gets wrong most confidently.
RETRIES, POPULAR = 5, 0.05


@dataclass(frozen=True)
class Pool:
    """The clean images come first."""

    record: ExitAnswers
    clean: int

    @classmethod
    def of(cls, model: Model, clean: Sequence[Pixels], harder: Sequence[Pixels]) -> Self:
        images, closed = [*clean, *harder], (1.0,) * len(model.thresholds)
        rows = (model.chain.complete([item], [closed])[0] for item in track(images, "Scoring"))
        scores = np.stack([row.scores for row in rows], axis=1)
        return cls(ExitAnswers.from_scores(scores, model.chain.task), len(clean))

    def stream(self, length: int, repeats: bool, seed: int) -> Iterator[Classes]:
        """The three phases."""
        random, record = np.random.default_rng(seed), self.record
        wrong = record.changed(record.decisions[0])
        popular = (record.confidences[0] * wrong)[: self.clean].argmax()
        for low, high in ((0, self.clean), (self.clean, len(record)), (0, self.clean)):
            images = random.integers(low, high, length)
            if repeats:
                images = images.repeat(RETRIES)[:length]
                # Only among the harder images, so that clean traffic keeps its best thresholds.
                images[(random.random(length) < POPULAR) & bool(low)] = popular
            yield images


@dataclass(frozen=True)
class Run:
    # By phase: the share of answers that changed, and the time with the main stream's as 1.
    changed: list[float]
    cost: list[float]
    # Whether the promise, and the interval, held after every group.
    kept_promise: bool
    covered: bool
    # The most changed answers that any stretch of groups had beyond the bound.
    worst_stretch: float
    # The most images that any flag had lost beyond what its recall allows, and its lowest by phase.
    worst_flag_excess: float
    recall: list[float]


def replay(
    controller: Controller,
    exit_costs: list[float],
    record: ExitAnswers,
    phases: Iterator[Classes],
    flag_chances: Floats | None = None,
    in_flight: int = GROUP,
) -> Run:
    """`flag_chances` is as the exits estimate them, in the shape of the gates."""
    chances = np.zeros(record.confidences.shape) if flag_chances is None else flag_chances
    shares, costs, recalls, late = [], [], [], list[tuple[float, float, list[int]]]()
    changed, kept_promise, covered = 0.0, True, True
    least_excess = worst_stretch = worst_flag_excess = 0.0
    # For each flag: the main stream's, and those of them that were lost.
    flag_counts = np.zeros((2, record.flagged.shape[1]))
    for images in phases:
        changed_before, counts_before, spent = changed, flag_counts.copy(), 0.0
        for start in range(0, len(images), in_flight):
            group, audits = images[start : start + in_flight], []
            exits = np.full(len(group), record.exits - 1)
            if thresholds := controller.thresholds():
                exits = outcomes(record.confidences[:, group], thresholds)
                seen = (exits, record.confidences[exits, group], chances[exits, group])
                weights = []
                for row, answer in enumerate(zip(*(item.tolist() for item in seen), strict=True)):
                    if not controller.may_leave_early():
                        exits[row], answer = record.exits - 1, (record.exits - 1, 1)
                    weights.append(controller.note_answer(*answer))
                # An audit goes on to the last exit.
                spent += np.take(exit_costs, np.where(weights, -1, exits)).sum()
                audits = [
                    (weight, record.losses[at], np.flatnonzero(record.lost_flags[at]).tolist())
                    for weight, at in zip(weights, zip(exits, group, strict=True), strict=True)
                    if weight
                ]
            else:
                spent += len(group)
                for _ in group:
                    controller.note_bypassed()
            changed += record.losses[exits, group].sum()
            flagged, lost = record.flagged[group], record.lost_flags[exits, group]
            controller.note_flags(np.nonzero(flagged & ~lost)[1].tolist())
            flag_counts += flagged.sum(axis=0), lost.sum(axis=0)
            for audit in late:
                controller.note_audit(*audit)
            late = audits
            excess = changed - controller.bound * controller.account.answers
            flag_excess = flag_counts[1] - (1 - controller.min_recall) * flag_counts[0]
            worst_flag_excess = flag_excess.max(initial=worst_flag_excess)
            kept_promise &= excess <= controller.slack
            least_excess = min(least_excess, excess)
            worst_stretch = max(worst_stretch, excess - least_excess)
            if start % (16 * in_flight) == 0:
                low, high = controller.changed_interval()
                covered &= low <= changed / controller.account.answers <= high
        shares.append((changed - changed_before) / len(images))
        costs.append(spent / len(images))
        of_main, lost_here = flag_counts - counts_before
        recalls.append((1 - lost_here / np.maximum(of_main, 1)).min(initial=1))
    return Run(shares, costs, kept_promise, covered, worst_stretch, worst_flag_excess, recalls)


def best_in_hindsight(record: ExitAnswers, costs: Costs) -> ThresholdTrial:
    trials = (ThresholdTrial.run(item, record, None) for item in candidates(record, costs))
    within = (trial for trial in trials if trial.losses.mean() <= BOUND)
    return min(within, key=lambda trial: costs.ms(trial.outcomes))


def report(pool: Pool, costs: Costs, start: Thresholds | None, seeds: int, length: int) -> None:
    clean, harder = map(pool.record.select, np.split(np.arange(len(pool.record)), [pool.clean]))
    best = best_in_hindsight(clean, costs)
    fixed, fastest = ThresholdTrial.run(best.thresholds, harder, None), costs.speedup(best.outcomes)
    print(
        f"The best fixed thresholds give {fastest:.2f}x on the clean images. On the harder ones "
        f"they give {costs.speedup(fixed.outcomes):.2f}x, and change {fixed.losses.mean():.1%}."
    )
    shares = (costs.outcome_ms[:-1] / costs.main_ms).tolist()
    for repeats in (False, True):
        runs = [
            replay(
                Controller(BOUND, shares, start, seed=seed),
                shares,
                pool.record,
                pool.stream(length, repeats, seed),
            )
            for seed in track(range(seeds), "Replaying")
        ]
        changed, cost = np.array([(run.changed, run.cost) for run in runs]).transpose(1, 0, 2)
        overall, on_clean = changed.mean(axis=1), 1 / cost[:, ::2].mean()
        print(
            f"{'With' if repeats else 'Without'} repeats, in {seeds} runs:\n"
            f"  changed: mean {overall.mean():.2%}, at most 2.2% in {(overall <= 0.022).sum()}; "
            f"harder phase {changed[:, 1].mean():.2%}\n"
            f"  clean phases: {on_clean:.2f}x, which is {on_clean / fastest:.0%} of the best\n"
            f"  harder phase: {1 / cost[:, 1].mean():.2f}x; slowest phase {1 / cost.max():.2f}x\n"
            f"  the promise held in {sum(run.kept_promise for run in runs)}, "
            f"and the interval in {sum(run.covered for run in runs)}\n"
            f"  the worst stretch had {max(run.worst_stretch for run in runs):.0f} changed answers "
            "beyond the bound"
        )


def read_images(model: Model, data: Path, foreign: Path | None) -> list[list[Pixels]]:
    """The clean ones, and the harder ones."""
    recipe = model.bundle.manifest.preprocessing
    clean = [to_pixels(path, recipe) for path in find_images(data)]
    if foreign:
        return [clean, [to_pixels(path, recipe) for path in find_images(foreign)]]
    return [clean, [np.asarray(noisy(Image.fromarray(pixels))) for pixels in clean]]


def steering(
    data: Annotated[Path, typer.Option(help="Clean images.")],
    bundle: Annotated[Path | None, typer.Argument(help="By default, the bundled model.")] = None,
    foreign: Annotated[Path | None, typer.Option(help="Images of something else.")] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 100,
    length: Annotated[int, typer.Option(min=1, help="Images in each phase.")] = 50_000,
) -> None:
    """Count the changed answers and the time under the controller, as traffic changes."""
    model = Model.load(bundle or default_bundle())
    with closing(model.chain):
        pool = Pool.of(model, *read_images(model, data, foreign))
        with closing((main := model.load_main_stream()).chain):
            costs = measure_costs(model, main, batch_size=1)
    report(pool, costs, model.certificate.thresholds if model.certificate else None, seeds, length)


if __name__ == "__main__":
    run_program(lambda: typer.run(steering))
