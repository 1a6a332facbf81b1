"""Prometheus metrics, read from the engine when they are scraped."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from dfbnet.server.core.counters import SECONDS
from dfbnet.server.core.engine import Engine

_BATCH_BOUNDS = [2**power for power in range(11)]
_AUDIT_COUNTERS = {
    "sampled": "Answers that were compared with the main stream's.",
    "audited": "Early answers that were sent through the main stream.",
    "disagreements": "Sampled answers that differ from the main stream's.",
    "dropped": "Audits that were given up, for want of idle time.",
}
_AUDIT_GAUGES = {
    "pending": "Sampled answers that wait for idle time.",
    "disagreement": "The share of all answers that differ from the main stream's.",
    "disagreement_low": "The lower end of its 95% interval.",
    "disagreement_high": "The upper end of its 95% interval.",
    "bound": "The certified bound on disagreement.",
    "alarm": "1 once disagreement has passed the certified bound.",
}


class EngineMetrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        counters, queue = self._engine.counters, self._engine.admission
        saved = {
            key: 1 - counters.work[key] / main for key, main in counters.main_work.items() if main
        }
        yield _counter("requests", "Requests answered.", ["route", "status"], counters.requests)
        yield _counter("answers", "Images answered.", ["model", "exit"], counters.answers)
        yield _counter("reloads", "Reloads of the bundles.", ["result"], counters.reloads)
        yield _counter("multiply_adds", "The work of the answers.", ["model"], counters.work)
        yield _counter(
            "main_stream_multiply_adds",
            "What the main stream would take.",
            ["model"],
            counters.main_work,
        )
        yield _gauge("compute_saved_ratio", "The share of that which was saved.", ["model"], saved)
        yield _gauge("queue_images", "Images accepted, not yet answered.", [], {(): queue.images})
        yield _gauge("queue_bytes", "The size of their requests.", [], {(): queue.bytes})
        yield self._stage_seconds()
        yield self._batch_sizes()
        yield from self._audits()
        yield from PROCESS_COLLECTOR.collect()

    def _stage_seconds(self) -> Metric:
        family = HistogramMetricFamily(
            "dfbnet_stage_seconds",
            "A request's time in each stage, waiting included.",
            labels=["model", "stage"],
        )
        bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
        for labels, durations in self._engine.counters.stages.items():
            buckets = zip(bounds, accumulate(durations.counts), strict=True)
            family.add_metric(labels, list(buckets), durations.total)
        return family

    def _batch_sizes(self) -> Metric:
        family = HistogramMetricFamily(
            "dfbnet_batch_size", "Images in one launch.", labels=["model", "segment"]
        )
        for model, worker in self._engine.registry.workers.items():
            for segment, live in enumerate(worker.model.chain.workspace.launches_by_size, start=1):
                counts = list(live)
                bounds = [bound for bound in _BATCH_BOUNDS if bound < len(counts)]
                buckets = [(str(bound), sum(counts[: bound + 1])) for bound in bounds]
                images = sum(size * count for size, count in enumerate(counts))
                family.add_metric([model, str(segment)], [*buckets, ("+Inf", sum(counts))], images)
        return family

    def _audits(self) -> Iterator[Metric]:
        audits = {}
        for model, auditor in self._engine.registry.auditors.items():
            info = auditor.info()
            low, high = info.interval
            audits[model,] = dict(info, disagreement_low=low, disagreement_high=high)
        for make, fields in ((_counter, _AUDIT_COUNTERS), (_gauge, _AUDIT_GAUGES)):
            for field, meaning in fields.items():
                known = {key: row[field] for key, row in audits.items() if row[field] is not None}
                yield make(f"audit_{field}", meaning, ["model"], known)


def _counter(name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    return _filled(CounterMetricFamily(f"dfbnet_{name}", meaning, labels=labels), values)


def _gauge(name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"dfbnet_{name}", meaning, labels=labels), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
