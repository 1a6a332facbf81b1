"""What other processes add to a timing on a GPU, which runs each process in turn for about 2 ms.

A short run may fit into one time slice, and a long one never does. So beside a busy server, the
fastest run of a branch is its true time, while the full model's is up to twice its true time.
"""

from dataclasses import dataclass

from dfbnet.engines.runtime.workspace import Workspace

# In seconds. A timing this long has so many slices that a longer one loses no larger a share.
MANY_SLICES = 0.04
_MOST_LAUNCHES = 1000
_GUESSES = 3
_LONE_TRIES = 20


@dataclass(frozen=True)
class Replay:
    """Launches of the first segment, back to back: at a wait, a GPU may turn to another process."""

    workspace: Workspace
    rows: int

    def run(self, launches: int) -> None:
        self.workspace.replay(0, self.rows, launches)

    def launches_in(self, seconds: float) -> int:
        launches = 1
        # The first guess is from a lone launch, which may have been lucky or unlucky.
        for _ in range(_GUESSES):
            each, before = self._seconds_each(launches), launches
            launches = min(max(1, round(seconds / each)), _MOST_LAUNCHES) if each else 1
            if launches == before:
                break
        return launches

    def slowdown(self, seconds: float, tries: int) -> float:
        """By what factor other processes stretch the fastest of `tries` runs of this length."""
        alone = min(self._seconds_each(1) for _ in range(_LONE_TRIES))
        launches, timings = self.launches_in(min(seconds, MANY_SLICES)), []
        for _ in range(tries):
            timings.append(self._seconds_each(launches))
            # As on an idle GPU, where only a lone launch pays for a wait of its own.
            if timings[-1] <= alone or not alone:
                return 1
        return min(timings) / alone

    def _seconds_each(self, launches: int) -> float:
        clock = self.workspace.device.clock
        started = clock()
        self.run(launches)
        return (clock() - started) / launches
