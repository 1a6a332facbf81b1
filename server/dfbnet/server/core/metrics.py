"""Prometheus metrics, which are put together when they are scraped."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from dfbnet.engines.budget.info import AuditInfo
from dfbnet.server.core.counters import SECONDS, AnswerCounters, RequestCounters
from dfbnet.server.core.deployment import Deployment
from dfbnet.server.core.model_info import SteeringInfo
from dfbnet.server.core.queue_usage import QueueUsage

_BATCH_BOUNDS = [2**power for power in range(11)]
_AUDIT_COUNTERS = {
    "sampled": "Answers that were compared with the full model's.",
    "audited": "Answers that were withheld for the full model's.",
    "disagreements": "Sampled answers that differ from the full model's.",
    "dropped": "Audits that were dropped because the full model failed.",
}
_AUDIT_GAUGES = {
    "pending": "Audits that are on their way to the last exit.",
    "disagreement": "The share of the sampled answers that differ from the full model's.",
    "disagreement_low": "The lower end of the 95% interval of disagreement.",
    "disagreement_high": "The upper end of the 95% interval of disagreement.",
    "bound": "The bound on disagreement.",
    "alarm": "1 from when audits empty the error budget until it is half full again.",
}
_BUDGET_COUNTERS = {
    "answers": "Answers that the bound covers.",
    "bypassed": "Answers that went straight to the full model.",
    "outside_bound": "Answers at a request's own thresholds, which the bound does not cover.",
    "audits": "Early answers that went on to the last exit.",
    "changed": "Answers that differ from the full model's, as the audits estimate it.",
}
_BUDGET_GAUGES = {
    "bound": "The share of answers that may change.",
    "credit": "The error budget's balance, in changed answers. At 0 the exits close.",
    "disagreement": "The estimated share of answers that changed.",
    "disagreement_low": "The lower end of the anytime-valid 95% interval of disagreement.",
    "disagreement_high": "The upper end of the anytime-valid 95% interval of disagreement.",
}
_FLAG_BUDGET_GAUGES = {
    "min_recall": "The recall that the error budget holds.",
    "slack": "The lost flags allowed beyond min_recall, not counting answers in flight.",
    "credit": "The flag's balance, in lost flags. At 0 the exits close.",
    "recall": "The flag's recall, as the audits estimate it.",
}
_SHADOW_COUNTERS = {
    "answers": "Answers that were compared with what the exits would have given.",
    "changed": "Answers that the exits would have changed.",
}
_SHADOW_GAUGES = {"time_saved_ratio": "What the exits would have saved, net of audits."}
_LEARNING_COUNTERS = {
    "rounds": "Rounds of learning that finished.",
    "failures": "Rounds that failed.",
    "restarts": "Times that this server's learner ended, and was started again.",
    "rollbacks": "New versions that saved less in service, and were undone.",
}
_LEARNING_GAUGES = {
    "photos": "Images in the sample, since the savings last fell.",
    "next_round_at": "The sample size at which the next round starts.",
    "running": "1 during a round.",
    "failing": "1 while learning is blocked. /model gives the reason.",
}


@dataclass(frozen=True)
class ServerMetrics(Collector):
    deployments: Mapping[str, Deployment]
    requests: RequestCounters
    answers: AnswerCounters
    queue: QueueUsage
    reloads: Mapping[str, int]

    def collect(self) -> Iterator[Metric]:
        deployments, counters = self.deployments, self.answers
        images, bytes_ = self.queue.held()
        reloads = {(result,): count for result, count in self.reloads.items()}
        yield _counter(
            "requests", "Requests answered.", ["route", "status"], self.requests.statuses
        )
        yield _counter("answers", "Images answered.", ["model", "exit"], counters.by_exit)
        yield _counter("reloads", "Reloads of the bundles.", ["result"], reloads)
        yield _gauge("queue_images", "Images accepted, not yet answered.", [], {(): images})
        yield _gauge("queue_bytes", "Bytes of the requests in the queue.", [], {(): bytes_})
        yield self._stage_seconds()
        yield self._batch_sizes()
        yield from _versions(deployments)
        places = {(name, it.model.backend, it.model.device): 1 for name, it in deployments.items()}
        yield _gauge("device_info", "Where the model runs.", ["model", "backend", "device"], places)
        decoded = {
            (name, result): count
            for name, it in deployments.items()
            for result, count in zip(("decoded", "declined"), it.gpu_decoded(), strict=True)
        }
        yield _counter(
            "gpu_jpegs", "JPEGs given to the GPU, since the load.", ["model", "result"], decoded
        )
        audits = {name: found for name, one in deployments.items() if (found := one.audit_info())}
        yield from _estimates("audit", audits, _AUDIT_COUNTERS, _AUDIT_GAUGES)
        budgets = {name: info for name, one in deployments.items() if (info := one.steering_info())}
        yield from _estimates("steering", budgets, _BUDGET_COUNTERS, _BUDGET_GAUGES)
        yield from _flags(deployments, budgets)
        yield from _shadows(deployments)
        yield from _learning(deployments)
        yield from PROCESS_COLLECTOR.collect()

    def _stage_seconds(self) -> Metric:
        family = HistogramMetricFamily(
            "dfbnet_stage_seconds",
            "A request's time in each stage, waiting included.",
            labels=["model", "stage"],
        )
        bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
        for labels, durations in self.requests.stages.items():
            buckets = zip(bounds, accumulate(durations.counts), strict=True)
            family.add_metric(labels, list(buckets), durations.total)
        return family

    def _batch_sizes(self) -> Metric:
        family = HistogramMetricFamily(
            "dfbnet_batch_size", "Images in one launch.", labels=["model", "segment"]
        )
        for model, deployment in self.deployments.items():
            launches = np.sum([item.launches_by_size for item in deployment.workspaces], axis=0)
            for segment, counts in enumerate(launches.tolist(), 1):
                bounds = [bound for bound in _BATCH_BOUNDS if bound < len(counts)]
                buckets = [(str(bound), sum(counts[: bound + 1])) for bound in bounds]
                images = sum(size * count for size, count in enumerate(counts))
                family.add_metric([model, str(segment)], [*buckets, ("+Inf", sum(counts))], images)
        return family


def _versions(deployments: Mapping[str, Deployment]) -> Iterator[Metric]:
    live, held, saved, thresholds = {}, {}, {}, dict[tuple[str, str], float]()
    for name, deployment in deployments.items():
        live[name, deployment.version, str(bool(deployment.model.certificate)).lower()] = 1
        held[name,] = deployment.exits_held
        if (share := deployment.compute_saved()) is not None:
            saved[name,] = share
        thresholds |= {(name, str(n)): item for n, item in enumerate(deployment.thresholds, 1)}
    yield _gauge("model_info", "The live version.", ["model", "version", "certified"], live)
    yield _gauge("exits_held", "1 if a reload lost the certificate.", ["model"], held)
    for metric in ("time_saved_ratio", "compute_saved_ratio"):
        yield _gauge(metric, "The share of time saved, net of audits.", ["model"], saved)
    yield _gauge("threshold", "The live thresholds.", ["model", "exit"], thresholds)


def _flags(
    deployments: Mapping[str, Deployment], budgets: Mapping[str, SteeringInfo]
) -> Iterator[Metric]:
    names = ["model", "flag"]
    flags = {(name, f.label): f for name, item in deployments.items() for f in item.flags()}
    lost = {key: flag.found_lost for key, flag in flags.items() if flag.found_lost is not None}
    raised = {key: flag.raised for key, flag in flags.items()}
    yield _counter("flags", "Answers that raised the flag.", names, raised)
    yield _counter("flags_lost", "Audits that found the flag lost.", names, lost)
    rows = {(name, f.label): dict(f) for name, info in budgets.items() for f in info.flags}
    for field, help_text in _FLAG_BUDGET_GAUGES.items():
        known = {key: row[field] for key, row in rows.items() if row[field] is not None}
        yield _gauge(f"steering_flag_{field}", help_text, names, known)


def _estimates(
    prefix: str,
    infos: Mapping[str, AuditInfo | SteeringInfo],
    counters: Mapping[str, str],
    gauges: Mapping[str, str],
) -> Iterator[Metric]:
    rows = {
        model: dict(info, disagreement_low=info.interval[0], disagreement_high=info.interval[1])
        for model, info in infos.items()
    }
    return _by_model(prefix, rows, counters, gauges)


def _shadows(deployments: Mapping[str, Deployment]) -> Iterator[Metric]:
    infos = {name: item.shadow.info() for name, item in deployments.items() if item.shadow}
    rows = {
        name: dict(info, answers=sum(info.answers), time_saved_ratio=info.compute_saved)
        for name, info in infos.items()
    }
    return _by_model("shadow", rows, _SHADOW_COUNTERS, _SHADOW_GAUGES)


def _learning(deployments: Mapping[str, Deployment]) -> Iterator[Metric]:
    infos = {name: it.info() for name, one in deployments.items() if (it := one.state.learning)}
    rows = {
        name: dict(info, running=info.state == "learning", failing=info.state == "failed")
        for name, info in infos.items()
    }
    return _by_model("learning", rows, _LEARNING_COUNTERS, _LEARNING_GAUGES)


def _by_model(
    prefix: str,
    rows: Mapping[str, Mapping[str, Any]],
    counters: Mapping[str, str],
    gauges: Mapping[str, str],
) -> Iterator[Metric]:
    for make, fields in ((_counter, counters), (_gauge, gauges)):
        for field, help_text in fields.items():
            known = {(key,): row[field] for key, row in rows.items() if row[field] is not None}
            yield make(f"{prefix}_{field}", help_text, ["model"], known)


def _counter(
    name: str, help_text: str, labels: Sequence[str], values: Mapping[Any, float]
) -> Metric:
    return _filled(CounterMetricFamily(f"dfbnet_{name}", help_text, labels=labels), values)


def _gauge(name: str, help_text: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"dfbnet_{name}", help_text, labels=labels), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
