"""A closed loop of requests to a server on loopback, bounded in count and in time."""

import asyncio
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from time import perf_counter, process_time

import numpy as np

from dfbnet.engines.errors import DfbnetError
from dfbnet.export.doctor.report import Served

LOOPBACK = "127.0.0.1"
# In one call of `load`.
_MAX_REQUESTS = 50_000
_HEAD = b"POST /classify HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


@dataclass
class LoadStats:
    latencies: list[float] = field(default_factory=list)
    exits: list[int] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    seconds: float = 0
    client_seconds: float = 0

    def summary(self, exits: int) -> Served:
        if not self.latencies:
            raise DfbnetError(f"the server refused every request: {self.refusals[0]}")
        median, p99 = 1000 * np.quantile(self.latencies, (0.5, 0.99))
        return Served(
            answers=len(self.latencies),
            refused=len(self.refusals),
            per_second=len(self.latencies) / self.seconds,
            median_ms=median,
            p99_ms=p99,
            early_exit_rate=sum(number < exits for number in self.exits) / len(self.exits),
            client_busy=self.client_seconds / self.seconds,
        )


class Client:
    """Uses plain streams, since an HTTP library would be slower than the server that it loads."""

    def __init__(self, port: int, images: Sequence[bytes], connections: int) -> None:
        self._port, self._connections = port, connections
        # Each load resumes where the last one ended, so that a slow server sees all the images.
        self._requests = cycle([_HEAD % len(image) + image for image in images])

    def load(self, seconds: float, stats: LoadStats) -> None:
        """Each connection sends its next image once it has the last one's answer."""
        started, used = perf_counter(), process_time()
        requests = islice(self._requests, _MAX_REQUESTS)

        async def all_connections() -> None:
            loops = (
                self._ask(requests, started + seconds, stats) for _ in range(self._connections)
            )
            await asyncio.gather(*loops)

        try:
            asyncio.run(all_connections())
        except (OSError, EOFError) as error:
            raise DfbnetError(f"the server dropped a connection: {error}") from error
        stats.seconds += perf_counter() - started
        stats.client_seconds += process_time() - used

    async def _ask(self, requests: Iterator[bytes], until: float, stats: LoadStats) -> None:
        reader, writer = await asyncio.open_connection(LOOPBACK, self._port)
        try:
            for request in requests:
                sent = perf_counter()
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                length = _LENGTH.search(head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if not head.startswith(b"HTTP/1.1 200"):
                    # The server may close the connection after it, and needs no more load.
                    stats.refusals.append(body.decode(errors="replace"))
                    return
                stats.latencies.append(perf_counter() - sent)
                stats.exits.append(json.loads(body)["exit"])
                if perf_counter() > until:
                    return
        finally:
            writer.close()
