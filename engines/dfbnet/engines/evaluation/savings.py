"""The one figure for the time that the exits save, net of branches and audits.

Every launch is counted, and priced as it was timed when the model loaded, interleaved with the full
model alone. A clock in service would not do: it also counts the waits for a core, and has no full
model to compare with.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.errors import BackendError
from dfbnet.engines.evaluation.costs import TOO_BUSY, Costs, measure_costs
from dfbnet.engines.evaluation.timing import QUICK
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.workspace import Workspace

log = logging.getLogger(__name__)

# Images between two checks of whether the exits still pay.
_WINDOW = 1000


@dataclass(frozen=True)
class Prices:
    # At the batch that a busy server runs.
    costs: Costs
    # The time of one launch, by its number of rows: for each segment, and then for the full model.
    launch_ms: NDArray[np.float64]

    @classmethod
    def measure(cls, model: Model, full: Model) -> Self:
        workspace = model.chain.workspace
        # A CPU pays the same for every row.
        batches = [1] if model.gpu is None else sorted({1, workspace.max_batch})
        timed = {batch: measure_costs(model, full, batch, QUICK) for batch in batches}
        if not all(costs.is_steady for costs in timed.values()):
            log.info("The savings of %s will be rough: %s", model.bundle.manifest.name, TOO_BUSY)
        return cls.of(timed, workspace.buckets)

    @classmethod
    def of(cls, timed: dict[int, Costs], buckets: Sequence[int]) -> Self:
        """`timed` is by batch, ascending. Between batches, time is linear in padded rows."""
        per_row = {
            batch: np.append(np.diff(costs.outcome_ms[:-1], prepend=0), costs.main_ms)
            for batch, costs in timed.items()
        }
        per_row.setdefault(buckets[-1], per_row[max(timed)])
        launches = np.array([batch * ms for batch, ms in per_row.items()]).T
        padded = np.take(buckets, np.searchsorted(buckets, range(buckets[-1] + 1)))
        return cls(
            timed[max(timed)], np.array([np.interp(padded, [*per_row], ms) for ms in launches])
        )


def quick_prices(model: Model) -> Prices | None:
    """Returns None if the full model cannot be loaded, since only the savings need it."""
    try:
        full = model.load_full_model()
    except BackendError as error:
        log.warning("No savings will be shown, as the full model cannot be timed: %s", error)
        return None
    with full:
        return Prices.measure(model, full)


class Savings:
    def __init__(
        self,
        name: str,
        prices: Prices,
        cascades: Sequence[Workspace],
        bypasses: Sequence[Workspace] = (),
    ) -> None:
        self._name = name
        self._launch_ms = prices.launch_ms
        self._cascades = cascades
        self._bypasses = bypasses
        self._set_aside = np.zeros(2)
        self._checked = (0.0, 0.0)
        self._since_then = 0
        self._losing = False

    def saved(self) -> float | None:
        """The share of the full model's time that was saved since the model loaded."""
        return _saved_between((0, 0), self.totals())

    def set_aside(self, segments: int) -> None:
        """Excludes one image that ran this many segments, priced as a batch of one."""
        self._set_aside += self._launch_ms[:segments, 1].sum(), self._launch_ms[-1, 1]

    def note(self, images: int) -> None:
        """Warns once each time that the exits stop paying."""
        self._since_then += images
        if self._since_then < _WINDOW:
            return
        before, self._checked, self._since_then = self._checked, self.totals(), 0
        saved = _saved_between(before, self._checked) or 0
        if saved < 0 and not self._losing:
            log.warning(
                "The exits of %s now cost about %.0f%% more than the full model alone would. "
                "Calibrate on recent traffic, or serve under an error budget or with --main-only",
                *(self._name, -100 * saved),
            )
        # So that a share around zero does not warn again and again.
        self._losing = saved < (0.1 if self._losing else 0)

    def totals(self) -> tuple[float, float]:
        """The time spent, and what the full model would have taken for the same batches."""
        segments, full = self._launch_ms[:-1], self._launch_ms[-1]
        launches = np.sum([item.launches_by_size for item in self._cascades], axis=0)
        bypassed = sum(
            full[: item.max_batch + 1] @ item.launches_by_size[0] for item in self._bypasses
        )
        spent, alone = (segments * launches).sum(), full @ launches[0]
        spent, alone = (np.array([spent, alone]) + bypassed - self._set_aside).round(9).tolist()
        return spent, alone


def _saved_between(before: tuple[float, float], after: tuple[float, float]) -> float | None:
    spent, full = np.subtract(after, before).tolist()
    return 1 - spent / full if full else None
