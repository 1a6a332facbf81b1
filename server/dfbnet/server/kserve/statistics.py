"""The server's counts in the form of Triton's statistics extension, which perf_analyzer reads."""

from collections.abc import Mapping
from typing import Any

from dfbnet.server.core.counters import Durations
from dfbnet.server.core.host import ModelHost


def model_statistics(host: ModelHost, bundles: Mapping[str, str]) -> list[dict[str, Any]]:
    """`bundles` has the bundle's name for each name that was asked for."""
    return [{"name": name, "version": "1", **_of(host, bundle)} for name, bundle in bundles.items()]


def _of(host: ModelHost, bundle: str) -> dict[str, Any]:
    decode, inference = (
        host.requests.stages.get((bundle, stage), Durations()) for stage in ("decode", "inference")
    )
    workspaces = host.registry.find(bundle).workspaces
    # A stage's time includes its waiting, so none is left for the queue.
    seconds = {
        "success": decode.total + inference.total,
        "queue": 0,
        "compute_input": decode.total,
        "compute_infer": inference.total,
        "compute_output": 0,
    }
    requests = sum(inference.counts)
    stats = {name: {"count": requests, "ns": round(time * 1e9)} for name, time in seconds.items()}
    stats |= {name: {"count": 0, "ns": 0} for name in ("cache_hit", "cache_miss")}
    return {
        "inference_count": sum(
            n for (name, _), n in host.answers.by_exit.items() if name == bundle
        ),
        "execution_count": sum(sum(item.launches_by_size[0]) for item in workspaces),
        "inference_stats": stats,
    }
