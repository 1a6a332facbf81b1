"""What a job asks of those who label, and what it gives them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Protocol

from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.jobs.auditing import Policy
from dfbnet.engines.jobs.outcomes import Assignment, Extent, Outcome


class Work(Protocol):
    """The files that are left, or those that a job goes back to. `Backlog` explains each method."""

    files_done: int

    def take(self, wait: bool = True) -> Iterator[Assignment]: ...

    def has_more(self) -> bool: ...

    def wait_for_listing(self, seconds: float) -> None: ...

    def finish(self, outcomes: Sequence[Outcome]) -> None: ...

    def total(self) -> int | None: ...

    def extent(self) -> Extent: ...


class Workers(Protocol):
    """This machine, or a cluster."""

    def process(self, work: Work, policy: Callable[[], Policy]) -> Generator[list[Outcome]]:
        """`policy` may read the whole journal, so it is asked seldom."""

    def costs(self) -> Costs | None:
        """None where there are no exits, or the full model cannot be timed."""
