"""The interface between a job and what labels its files."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.jobs.auditing import Policy
from dfbnet.engines.jobs.outcomes import Assignment, Extent, Outcome

# The default minimum chance of an audit. At a speed-up of five, that takes 3% of a job's time.
AUDIT_RATE = 0.005


@dataclass(frozen=True)
class LabelSettings:
    top_k: int
    audit_rate: float
    # The number of decoder processes, if the user chose it.
    decoders: int | None
    # With remote files, half of the decoders are waiting for storage at any time.
    is_remote: bool
    # Where a table has more than one column of images, the one to read.
    column: str | None = None
    # How many cores to use. None is all of them.
    cores: int | None = None


class Work(Protocol):
    """The files that are left, or the ones that a job revisits. `Backlog` explains each method."""

    files_done: int

    def take(self, wait: bool = True) -> Iterator[Assignment]: ...

    def has_more(self) -> bool: ...

    def wait_for_listing(self, seconds: float) -> None: ...

    def finish(self, outcomes: Sequence[Outcome]) -> None: ...

    def total(self) -> int | None: ...

    def extent(self) -> Extent: ...


class Labeller(Protocol):
    """`LocalLabeller` on this machine, or `RayLabeller` on a cluster."""

    def process(self, work: Work, policy: Callable[[], Policy]) -> Generator[list[Outcome]]:
        """`policy` may read the whole journal, so call it seldom."""

    def costs(self) -> Costs | None:
        """None where there are no exits, or the full model cannot be timed."""
