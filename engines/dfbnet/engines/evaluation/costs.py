"""What an image costs on this back end, by the exit that answers it."""

from contextlib import closing
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.exit_answers import Classes
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at

_SECONDS = 3.0
_MIN_ROUNDS = 5
_MAX_ROUNDS = 200


@dataclass(frozen=True)
class Costs:
    # Milliseconds per image, from pixels to answer, by outcome. Fusion comes last, and is free.
    outcome_ms: NDArray[np.float64]
    main_ms: float

    def ms(self, outcomes: Classes) -> float:
        return float(self.outcome_ms[outcomes].mean())

    def speedup(self, outcomes: Classes) -> float:
        return self.main_ms / self.ms(outcomes)


def check_batch_size(model: Model, batch_size: int) -> None:
    if batch_size > (limit := model.bundle.manifest.max_batch):
        raise DfbnetError(
            f"--batch-size is {batch_size}, but the bundle was exported with --max-batch {limit}"
        )


def measure_costs(model: Model, batch_size: int, main: Model | None = None) -> Costs:
    """Times the real chain, its own overhead included, and the main stream alone, in turns."""
    if main is None:
        with closing((main := model.load_main_stream()).chain):
            return measure_costs(model, batch_size, main)
    exits, probes = model.bundle.manifest.exits, Probes.read(model.bundle).pixels
    batch = [probes[row % len(probes)] for row in range(batch_size)]
    arms = [(model, leaving_at(index, exits)) for index in range(exits)]
    arms.append((main, main.resolve(None)))
    # As in service: the deeper segments run now and then, on cold caches, and the main stream
    # runs again and again.
    turns = [arm for deeper in range(exits) for arm in (0, 0, deeper)] + [exits] * 4
    rounds: list[NDArray[np.float64]] = []
    deadline = perf_counter() + _SECONDS
    while len(rounds) < (_MAX_ROUNDS if perf_counter() < deadline else _MIN_ROUNDS):
        times = [_ms_per_image(*arms[arm], batch) for arm in turns]
        rounds.append(np.bincount(turns, times) / np.bincount(turns))
    # The median leaves out the first, cold round, and any that another process disturbed.
    *by_exit, main_ms = np.median(rounds, axis=0)
    # A deeper exit cannot cost less, whatever the noise says.
    return Costs(np.maximum.accumulate([*by_exit, by_exit[-1]]), float(main_ms))


def _ms_per_image(model: Model, thresholds: Thresholds, batch: list[Pixels]) -> float:
    started = perf_counter()
    for row in model.chain.complete(batch, [thresholds] * len(batch)):
        model.predict(row)
    return 1000 * (perf_counter() - started) / len(batch)
