"""The server's counts in the form of Triton's statistics extension, which perf_analyzer reads."""

from typing import Any

from dfbnet.server.core.counters import ModelUsage


def model_statistics(name: str, version: str, usage: ModelUsage) -> dict[str, Any]:
    decode, inference = usage.decode, usage.inference
    # A stage's time includes its waiting, so none is left for the queue.
    seconds = {
        "success": decode.total + inference.total,
        "queue": 0,
        "compute_input": decode.total,
        "compute_infer": inference.total,
        "compute_output": 0,
    }
    requests = sum(inference.counts)
    stats = {step: {"count": requests, "ns": round(time * 1e9)} for step, time in seconds.items()}
    stats |= {step: {"count": 0, "ns": 0} for step in ("cache_hit", "cache_miss")}
    return {
        "name": name,
        "version": version,
        "inference_count": usage.images,
        "execution_count": usage.launches,
        "inference_stats": stats,
    }
