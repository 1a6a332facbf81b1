"""The buffers of a chain, the launches that are bound to them, and those that are in flight."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from math import inf
from typing import NamedTuple, cast

from dfbnet.engines.bundle.manifest import Graph
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.interfaces import Backend, Binding, Device, DeviceImage, Lane
from dfbnet.engines.runtime.placement import Placement
from dfbnet.engines.runtime.row import ImageRow
from dfbnet.engines.runtime.task import Scores


class _InFlight(NamedTuple):
    segment: int
    rows: list[ImageRow]
    bucket: int
    lane: Lane
    started: float
    # No other launch was in flight then.
    was_first: bool
    # The device may still be reading these.
    decoded: Sequence[DeviceImage]


class Workspace:
    """A segment's output buffer is the next one's input buffer, so features stay on the device.

    The device must be entered around `launch` and `collect`.
    """

    def __init__(
        self, graphs: Sequence[Graph], backend: Backend, device: Device, batches: Sequence[int]
    ) -> None:
        """`batches` has each segment's largest batch size. None exceeds the one before it."""
        self.device = device
        self.segments = len(graphs)
        self.batches = batches
        # The full model's batch size.
        self.max_batch = batches[-1]
        # The first segment's launch sizes. Later segments use the smaller of them.
        self.buckets = device.buckets(self.max_batch, batches[0])
        self.reset_counts()
        # The best time, by segment and bucket. On a GPU the probes time each before any traffic.
        self._fastest = [[inf] * len(self.buckets) for _ in graphs]
        self._collected = 0.0

        self._inputs = [device.allocate(graphs[0].input, batches[0])]
        scores = device.allocate(graphs[0].scores, batches[0])
        self._idle_lanes = [*device.lanes(self._inputs[0], scores)]
        self._in_flight = deque[_InFlight]()
        # Where the features lie that each segment writes. The last segment writes none.
        self._outputs: list[Placement[ImageRow]] = []
        for graph, front in zip(graphs[1:], batches, strict=False):
            # Less than a full batch waits when a segment is launched, in any of the lanes.
            parking = self.max_batch + len(self._idle_lanes) * front
            self._inputs.append(device.allocate(graph.input, front + parking))
            self._outputs.append(Placement(front, parking))
        self._launches = [
            [
                device.record(
                    backend.prepare(Binding(graph, source, features, scores), bucket),
                    graph.file.name,
                )
                for bucket in device.buckets(self.max_batch, batch)
            ]
            for graph, source, features, batch in zip(
                graphs, self._inputs, [*self._inputs[1:], None], batches, strict=True
            )
        ]

    def reset_counts(self) -> None:
        # By segment: the total time for which one of its launches was the oldest in flight.
        self.busy_seconds = [0.0] * self.segments
        self.launches_by_size = [[0] * (self.batches[0] + 1) for _ in range(self.segments)]

    def rows_run(self, segment: int) -> int:
        return sum(size * count for size, count in enumerate(self.launches_by_size[segment]))

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def can_launch(self) -> bool:
        return bool(self._idle_lanes)

    def launch(self, segment: int, rows: list[ImageRow]) -> None:
        """Queues a segment behind those in flight. It sorts `rows` as they lie in its input."""
        device, lane, decoded = self.device, self._idle_lanes[-1], list[DeviceImage]()
        if self._in_flight:
            self._in_flight[-1].lane.mark()
        if segment:
            for moves in self._outputs[segment - 1].read(rows):
                if moves:
                    device.move_rows(self._inputs[segment], self._inputs[segment], moves)
        else:
            decoded = self._bring_in(rows, lane)
        if segment < self.segments - 1 and (moves := self._outputs[segment].write(rows)):
            device.move_rows(self._inputs[segment + 1], self._inputs[segment + 1], moves)
        bucket = bisect_left(self.buckets, len(rows))
        started, is_first = device.clock(), not self._in_flight
        self._in_flight.append(_InFlight(segment, rows, bucket, lane, started, is_first, decoded))
        self._idle_lanes.pop()
        self._launches[segment][bucket]()
        lane.download(len(rows))

    def collect(self) -> tuple[int, list[ImageRow], Scores]:
        """Waits for the oldest launch. Any rows that padded it are never read."""
        segment, rows, bucket, lane, started, was_first, _ = self._in_flight[0]
        scores = lane.wait().copy()
        self._retire_oldest()
        before, self._collected = self._collected, self.device.clock()
        if was_first:
            self.busy_seconds[segment] += (seconds := self._collected - started)
            self._fastest[segment][bucket] = min(self._fastest[segment][bucket], seconds)
        else:
            # It was queued behind another, so this says little of its own cost.
            self.busy_seconds[segment] += self._collected - before
        self.launches_by_size[segment][len(rows)] += 1
        return segment, rows, scores

    def forget(self, segment: int, rows: list[ImageRow]) -> None:
        """Frees the features of rows that have left at this segment's exit."""
        if segment < self.segments - 1:
            self._outputs[segment].remove(rows)

    def abandon(self) -> list[ImageRow]:
        """Forgets all features, and returns the rows that were in flight."""
        rows = [row for flight in self._in_flight for row in flight.rows]
        while self._in_flight:
            self._retire_oldest()
        for placement in self._outputs:
            placement.clear()
        return rows

    def waste(self, segment: int, count: int) -> float:
        """seconds(count) - seconds(max_batch) * count / max_batch: a part-filled launch's loss."""
        fastest = self._fastest[segment][: bisect_left(self.buckets, self.max_batch) + 1]
        # A CPU pays for every row, so waiting for more would only add latency.
        if self.device.gpu is None or fastest[-1] == inf:
            return 0
        # If a larger bucket has been faster, this one was disturbed when it was timed.
        seconds = min(fastest[bisect_left(self.buckets, count) :])
        return seconds - fastest[-1] * count / self.max_batch

    def replay(self, segment: int, count: int, repeats: int = 1) -> None:
        """Runs a launch back to back, on whatever its buffer holds, and waits for the last."""
        launch = self._launches[segment][bisect_left(self.buckets, count)]
        lane = self._idle_lanes[-1]
        with self.device:
            for _ in range(repeats):
                launch()
            lane.download(1)
            lane.wait()

    def _bring_in(self, rows: list[ImageRow], lane: Lane) -> list[DeviceImage]:
        """Fills the first segment's input, and returns the images that it took from the decoder."""
        decoded = [row.decoded for row in rows if row.decoded]
        uploads = [cast(Pixels, row.pixels) for row in rows if not row.decoded]
        if uploads:
            lane.upload(uploads, overlap=bool(self._in_flight))
        if decoded:
            rows.sort(key=lambda row: row.decoded is not None)
            moves = [(place, image.row) for place, image in enumerate(decoded, len(uploads))]
            self.device.move_rows(self._inputs[0], decoded[0].buffer, moves)
            for row in rows:
                row.decoded = None
        return decoded

    def _retire_oldest(self) -> None:
        flight = self._in_flight.popleft()
        self._idle_lanes.append(flight.lane)
        for image in flight.decoded:
            image.free()
