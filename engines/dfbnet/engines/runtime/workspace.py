"""The buffers of a chain, and the launches that are bound to them."""

from bisect import bisect_left
from collections.abc import Sequence
from math import inf

from dfbnet.engines.bundle.manifest import Graph
from dfbnet.engines.runtime.interfaces import AsyncDevice, Backend, Binding, Device
from dfbnet.engines.runtime.prefetch import HasPixels, Prefetcher, Upcoming
from dfbnet.engines.runtime.task import Scores


class Workspace:
    """A segment's output buffer is the next one's input buffer, so features stay where they are.

    The device must be entered around every call but `replay`.
    """

    def __init__(
        self, graphs: Sequence[Graph], backend: Backend, device: Device, max_batch: int
    ) -> None:
        self.device = device
        self.segments = len(graphs)
        self.max_batch = max_batch
        self.buckets = device.buckets(max_batch)
        self.reset_counts()
        # By segment and bucket. On a GPU the probes try every one before any traffic does.
        self._fastest = [[inf] * len(self.buckets) for _ in graphs]

        self._inputs = [device.allocate(graphs[0].input, max_batch, host_visible=True)]
        self._inputs += (device.allocate(graph.input, max_batch) for graph in graphs[1:])
        self._pools = {
            segment: device.allocate(graphs[segment].input, max_batch)
            for segment in range(1, self.segments)
        }
        self._scores = device.allocate(graphs[0].scores, max_batch, host_visible=True)
        self._prefetcher = (
            Prefetcher(device, self._inputs[0], max_batch)
            if isinstance(device, AsyncDevice)
            else None
        )
        outputs = [*self._inputs[1:], None]
        self._launches = [
            [
                device.record(
                    backend.prepare(Binding(graph, source, features, self._scores), bucket),
                    graph.file.name,
                )
                for bucket in self.buckets
            ]
            for graph, source, features in zip(graphs, self._inputs, outputs, strict=True)
        ]

    def reset_counts(self) -> None:
        # From launch until the scores are on the host, in all, by segment.
        self.busy_seconds = [0.0] * self.segments
        self.launches_by_size = [[0] * (self.max_batch + 1) for _ in range(self.segments)]

    def rows_run(self, segment: int) -> int:
        return sum(size * count for size, count in enumerate(self.launches_by_size[segment]))

    def upload(self, rows: Sequence[HasPixels]) -> None:
        fetched = self._prefetcher.take(rows) if self._prefetcher else 0
        if fetched < len(rows):
            self.device.upload(self._inputs[0], [row.pixels for row in rows[fetched:]], fetched)

    def run(self, segment: int, count: int, upcoming: Upcoming) -> Scores:
        """Scores for the first `count` rows. Any rows that pad the launch are never read."""
        bucket, clock = bisect_left(self.buckets, count), self.device.clock
        started = clock()
        self._launches[segment][bucket]()
        if self._prefetcher:
            self._prefetcher.fill(upcoming)
        scores = self.device.download(self._scores, count)
        seconds = clock() - started
        self.busy_seconds[segment] += seconds
        if seconds < self._fastest[segment][bucket]:
            self._fastest[segment][bucket] = seconds
        self.launches_by_size[segment][count] += 1
        return scores.copy()

    def waste(self, segment: int, count: int) -> float:
        """The seconds that a launch of `count` rows takes beyond their share of a full one."""
        fastest = self._fastest[segment]
        # A CPU pays for every row, so waiting for more would only add latency.
        if self.device.gpu is None or fastest[-1] == inf:
            return 0
        # If a larger bucket has been faster, this one was disturbed when it was timed.
        seconds = min(fastest[bisect_left(self.buckets, count) :])
        return seconds - fastest[-1] * count / self.max_batch

    def replay(self, segment: int, count: int, repeats: int = 1) -> None:
        """Runs a launch back to back, on whatever its buffer holds, and waits for the last."""
        launch = self._launches[segment][bisect_left(self.buckets, count)]
        with self.device:
            for _ in range(repeats):
                launch()
            self.device.download(self._scores, 1)

    def compact(self, segment: int, survivors: list[int]) -> list[int]:
        """Brings these rows of a segment's input to the front, and returns their new order.

        Holes are filled from the tail, so no copy overwrites a row that another has yet to read.
        """
        count = len(survivors)
        if survivors[-1] < count:
            return survivors
        buffer, staying, tail = self._inputs[segment], set(survivors), reversed(survivors)
        order = [row if row in staying else next(tail) for row in range(count)]
        for hole, row in enumerate(order):
            if row != hole:
                self.device.copy_rows(buffer, hole, buffer, row, 1)
        return order

    def park(self, segment: int, slots: range) -> None:
        pool, buffer = self._pools[segment], self._inputs[segment]
        self.device.copy_rows(pool, slots.start, buffer, 0, len(slots))

    def unpark(self, segment: int, slots: range, first_row: int) -> None:
        pool, buffer = self._pools[segment], self._inputs[segment]
        self.device.copy_rows(buffer, first_row, pool, slots.start, len(slots))
