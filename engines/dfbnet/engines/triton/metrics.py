"""dfbnet's own series among Triton's metrics, under the names that its server gives them."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from dfbnet.engines.budget.rule import ErrorBudget
from dfbnet.engines.prediction import Prediction

_OUTSIDE = "outside the bound"


class TritonMetrics:
    def __init__(self, model: str, version: str, exits: int, budget: ErrorBudget | None) -> None:
        # A family must outlive its metrics.
        self._families: list[Any] = []
        # Each instance has its own series: unloading one may free any that it shares.
        labels = {"model": model, "version": version, "process": str(os.getpid())}
        answers = self._family("answers_total", "Images answered.")
        self._counters = {
            name: answers.Metric(labels | {"exit": name})
            for name in (*map(str, range(1, exits + 1)), "fused")
        }
        self._counts, self._budget = Counter[str](), budget
        if budget:
            outside = self._family(
                "steering_outside_bound_total", "Answers at a request's own thresholds."
            )
            self._counters[_OUTSIDE] = outside.Metric(labels)
            balance = self._family("steering_credit", "The error budget's balance.")
            alarm = self._family("audit_alarm", "1 if audits emptied the error budget.")
            self._balance, self._alarm = balance.Metric(labels), alarm.Metric(labels)
            self._shown: tuple[int, bool] | None = None
        self.report()

    def add(self, answers: Sequence[Prediction]) -> None:
        self._counts.update("fused" if answer.fused else str(answer.exit) for answer in answers)
        self._counts.update(_OUTSIDE for answer in answers if answer.outside_bound)

    def report(self) -> None:
        """Called once per batch, since each call is a round trip to the server's process."""
        while self._counts:
            name, count = self._counts.popitem()
            self._counters[name].increment(count)
        if budget := self._budget:
            now = round(budget.state.balance), budget.state.alarm
            if now != self._shown:
                self._shown = now
                self._balance.set(now[0])
                self._alarm.set(int(now[1]))

    def _family(self, name: str, description: str) -> Any:
        kinds = pb_utils.MetricFamily
        kind = kinds.COUNTER if name.endswith("_total") else kinds.GAUGE
        self._families.append(pb_utils.MetricFamily(f"dfbnet_{name}", description, kind))
        return self._families[-1]
