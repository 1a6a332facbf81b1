"""Estimates the time that the exits save, from the time that the chain has really spent."""

import logging
from collections.abc import Sequence

from dfbnet.engines.model import Model
from dfbnet.engines.runtime.workspace import Workspace

log = logging.getLogger(__name__)

# Images between two looks.
_WINDOW = 1000


class SavingsWatch:
    """Multiply-adds would not do, as a branch in int8 has as many as one in fp32.

    The main stream alone never runs here. Its time is that of the last segment, scaled up by
    their multiply-adds; where the branches fork at the pixels, the two are the same network.
    """

    def __init__(self, model: Model, workspaces: Sequence[Workspace]) -> None:
        manifest = model.bundle.manifest
        self._name = manifest.name
        self._workspaces = workspaces
        last = manifest.main_stream if model.main_only else manifest.segments[-1]
        self._scale = manifest.main_stream.multiply_adds / max(1, last.multiply_adds)
        self._looked = (0, 0.0)
        self._since_then = 0
        self._losing = False

    def saved(self) -> float | None:
        """The share of the main stream's time, since the start."""
        return self._saved_since(0, 0)

    def note(self, images: int) -> None:
        """Warns once each time that the exits stop paying."""
        self._since_then += images
        if self._since_then < _WINDOW:
            return
        saved = self._saved_since(*self._looked) or 0
        self._looked, self._since_then = (self._rows_run(0), sum(self._busy_seconds())), 0
        if saved < 0 and not self._losing:
            log.warning(
                "The exits of %s now cost about %.0f%% more than the main stream alone would. "
                "Calibrate on recent traffic, or serve with --max-disagreement or --main-only",
                *(self._name, -100 * saved),
            )
        # So that a share around zero does not warn again and again.
        self._losing = saved < (0.1 if self._losing else 0)

    def _saved_since(self, rows: int, seconds: float) -> float | None:
        busy, images = self._busy_seconds(), self._rows_run(0) - rows
        if not (images and self._rows_run(-1) and self._scale):
            return None
        main = self._scale * busy[-1] / self._rows_run(-1)
        return 1 - (sum(busy) - seconds) / (images * main)

    def _rows_run(self, segment: int) -> int:
        return sum(workspace.rows_run(segment) for workspace in self._workspaces)

    def _busy_seconds(self) -> list[float]:
        by_segment = zip(*(workspace.busy_seconds for workspace in self._workspaces), strict=True)
        return list(map(sum, by_segment))
