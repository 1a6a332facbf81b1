"""Inputs with known scores. A back end must reproduce them before it may serve."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.errors import BackendError, ScoreError
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.task import Scores, sizes_of
from dfbnet.engines.runtime.thresholds import leaving_at


@dataclass(frozen=True)
class Probes:
    pixels: Pixels
    # (exits, probes, classes), from PyTorch in fp32.
    scores: Scores

    @classmethod
    def read(cls, bundle: Bundle) -> Self:
        return cls(**safetensors.numpy.load_file(bundle.path(bundle.manifest.probes)))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({"pixels": self.pixels, "scores": self.scores})

    def verify(self, chain: Chain, tolerances: Sequence[float]) -> Scores:
        """Each exit's largest distance from its stored scores. Raises if one is past tolerance."""
        exits, count = chain.workspace.segments, len(self.pixels)
        batches = {f"probe {probe + 1} alone": [(probe, exits)] for probe in range(count)}
        # Rows leave at different exits, so a fault in compaction puts the wrong scores on a row.
        batches["a mixed batch"] = [(probe, 1 + probe % exits) for probe in range(count)]
        if chain.workspace.device.gpu is not None:
            # Each bucket has its own kernels and its own CUDA graph.
            for size in chain.workspace.buckets[1:]:
                batches[f"a batch of {size}"] = [(row % count, exits) for row in range(size)]
            # Several launches are in flight, and survivors are parked and merged.
            queue = range(3 * chain.workspace.batches[0] + 1)
            batches["a long queue"] = [(row // exits % count, 1 + row % exits) for row in queue]

        largest = np.zeros(exits, np.float32)
        for name, batch in batches.items():
            gaps = self._gaps(chain, batch)
            largest = np.maximum(largest, gaps)
            for gap, tolerance in zip(gaps, tolerances[-exits:], strict=True):
                if not gap <= tolerance:
                    raise BackendError(
                        f"its scores for {name} are {gap:.2g} away from the bundle's stored "
                        f"ones, and {tolerance:g} is allowed"
                    )
        return largest

    def _gaps(self, chain: Chain, batch: Sequence[tuple[int, int]]) -> Scores:
        """The largest gap at each exit. `batch` pairs a probe with the number of exits to run."""
        exits = chain.workspace.segments
        # A chain of one graph is the full model, which gives the last exit's scores.
        expected = self.scores[-exits:]
        sizes = sizes_of(expected, chain.task.spec)[:, 0]
        rows = chain.complete(
            [self.pixels[probe] for probe, _ in batch],
            [leaving_at(depth - 1, exits) for _, depth in batch],
        )
        gaps = np.zeros((len(batch), exits), np.float32)
        for own, row, (probe, depth) in zip(gaps, rows, batch, strict=True):
            try:
                row.answer()
            except ScoreError:
                return np.full(exits, np.inf, np.float32)
            if len(row.scores) != depth:
                return np.full(exits, np.inf, np.float32)
            own[:depth] = (np.abs(row.scores - expected[:depth, probe]) / sizes[:depth]).max(axis=1)
        largest: Scores = gaps.max(axis=0)
        return largest
