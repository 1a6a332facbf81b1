"""Prometheus metrics, read from the service when they are scraped."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dfbnet.server.service import Service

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


class ServiceMetrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        answers = CounterMetricFamily("dfbnet_answers", "Answers given.", labels=["model", "exit"])
        for labels, count in self._service.answers.items():
            answers.add_metric(labels, count)
        yield answers

        audits = {}
        for model, auditor in self._service.auditors.items():
            info = auditor.info()
            low, high = info.interval
            audits[model] = dict(info, disagreement_low=low, disagreement_high=high)
        for kind, fields in (
            (CounterMetricFamily, _AUDIT_COUNTERS),
            (GaugeMetricFamily, _AUDIT_GAUGES),
        ):
            for field, description in fields.items():
                family = kind(f"dfbnet_audit_{field}", description, labels=["model"])
                for model, values in audits.items():
                    if values[field] is not None:
                        family.add_metric([model], values[field])
                yield family
