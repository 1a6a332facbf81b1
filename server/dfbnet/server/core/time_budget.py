"""Bypasses exits that cost more than they save, so a server is never much slower than its model."""

from dfbnet.engines.budget.rule import ErrorBudget
from dfbnet.engines.evaluation.costs import Costs

# What every answer may cost beyond the full model, to explore whether the exits pay again.
_EXPLORATION = 0.02
# About how many runs of the full model are lost before exits that stopped paying are bypassed.
_CAP = 100


class TimeBudget:
    """The unit is one run of the full model. Every answer earns one, and pays its own cost."""

    def __init__(self, costs: Costs) -> None:
        # By exit, with fusion last.
        self._costs: list[float] = (costs.outcome_ms / costs.main_ms).tolist()
        self._balance: float = _CAP

    def bypasses(self, error_budget: ErrorBudget) -> bool:
        """Whether the next request goes straight to the full model."""
        return self._balance < 0 or not error_budget.level()

    def pay(self, outcome: int | None) -> float:
        """Charges an answer from this exit, or from the bypass if None. Returns the cost."""
        cost = 1 if outcome is None else self._costs[outcome]
        self._balance = min(_CAP, self._balance + 1 + _EXPLORATION - cost)
        return cost
