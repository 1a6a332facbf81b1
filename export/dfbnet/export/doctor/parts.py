"""The graphs that a benchmark runs. Jobs share many, and each is exported once."""

from dataclasses import dataclass, replace

from dfbnet.export.doctor.workloads import Network, Workload


@dataclass(frozen=True)
class Part:
    network: Network
    # Segment 0 takes pixels, and the others the normalised image that is passed on.
    segment: int = 0
    is_last: bool = True


def segments_of(workload: Workload) -> list[Part]:
    networks = [*(network for network, _ in workload.branches), workload.model]
    return [Part(item, n, n == len(networks) - 1) for n, item in enumerate(networks)]


def baselines_of(workload: Workload, int8: bool) -> list[Part]:
    """The model in int8 alone, if it can be had, and then the model as it is."""
    return [Part(replace(workload.model, int8=True))] * int8 + [Part(workload.model)]
