"""What `optimize` returns, and prints as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.validation import Frozen

if TYPE_CHECKING:
    from dfbnet.models.attach.plan import Plan


class BranchSummary(Frozen):
    """A branch as the only early exit, on held-out images."""

    description: str
    # Up to its answer, as a share of the main stream's time.
    cost: float
    agreement: float
    speedup: float

    @classmethod
    def of_all(cls, plans: "Sequence[Plan]") -> tuple[Self, ...]:
        return tuple(
            cls(
                description=plan.branches[0].description,
                cost=plan.costs.outcome_ms[0],
                agreement=(plan.record.decisions[0] == plan.record.main_answers).mean(),
                speedup=plan.speedup,
            )
            for plan in sorted(plans, key=lambda plan: -plan.speedup)
        )


class Optimized(Frozen):
    bundle: Path
    thresholds: tuple[float, ...]
    # Against the model as it is; and against the model in int8 alone, where that could be timed.
    speedup: float
    speedup_over_int8: float | None = None
    # The share of images that never reach the model or a copy of it, on any hardware.
    spared: float = 0
    # The share of the search's answers that int8 alone changed, or why it was not tried.
    int8_disagreement: float | None = None
    int8_obstacle: str | None = None
    # The best plan is no cascade: the model's int8 copy answers every image.
    int8_alone: bool = False
    # False if the machine was too busy for the speed-ups to be trusted.
    timing_is_steady: bool = True
    # None if no exit pays. The bundle is then the model alone, and `obstacle` says why.
    certificate: Certificate | None
    obstacle: str
    exits: tuple[str, ...]
    # By exit, with fusion last.
    exit_ratios: tuple[float, ...]
    tried: tuple[BranchSummary, ...]
    backend: str
    device: str
    precision: str
    batch_size: int
    # With `expect`: how many of its answers differ from the main stream's, and of how many.
    expected_answers: tuple[int, int] | None

    @property
    def setting(self) -> str:
        queue = ", on a full queue" if self.batch_size > 1 else ""
        return (
            f"timed with {self.backend} on {self.device}, in {self.precision}, "
            f"at batch {self.batch_size}{queue}"
        )
