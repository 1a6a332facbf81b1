"""Logs the progress of a build, which can take minutes."""

import logging
from time import monotonic
from typing import Any

log = logging.getLogger(__name__)

REPORT_SECONDS = 10.0


def progress_monitor(trt: Any, name: str) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self._started = self._reported = monotonic()
            # The steps done and the total of each running phase, outermost first.
            self._phases: dict[str, tuple[int, int]] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self._phases[phase] = (0, steps)

        def phase_finish(self, phase: str) -> None:
            self._phases.pop(phase, None)

        def step_complete(self, phase: str, step: int) -> bool:
            # Phases on other threads may share a name, and an exception would cancel the build.
            if under_way := self._phases.get(phase):
                self._phases[phase] = (step + 1, under_way[1])
            if (now := monotonic()) - self._reported >= REPORT_SECONDS:
                self._reported = now
                phases = list(self._phases.items())
                where = ", ".join(f"{title} {done}/{due}" for title, (done, due) in phases)
                log.info("Building %s, %.0f s so far: %s", name, now - self._started, where)
            return True

    return Monitor()
