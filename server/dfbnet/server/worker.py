"""Runs a model's chain on a thread of its own, for requests on the event loop."""

import asyncio
import threading

from dfbnet.engines.chain import Row
from dfbnet.engines.images import Pixels
from dfbnet.engines.model import Model
from dfbnet.engines.thresholds import Thresholds


class Worker:
    """There is no batching window: batches form from whatever arrives while the chain is busy."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # The probes' launches are not traffic.
        for counts in model.chain.workspace.launches_by_size:
            counts[:] = [0] * len(counts)
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="dfbnet-chain", daemon=True)
        self._thread.start()

    async def run(self, images: list[Pixels], thresholds: Thresholds) -> list[Row]:
        """The finished rows, in order. If this is cancelled, they run no further segment."""
        if not images:
            return []
        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        unfinished = len(images)

        def reply(_: Row) -> None:
            nonlocal unfinished
            unfinished -= 1
            if not unfinished and not loop.is_closed():
                loop.call_soon_threadsafe(done.set)

        rows = [Row(pixels, thresholds, reply) for pixels in images]
        self.model.chain.submit(rows)
        self._wake.set()
        try:
            await done.wait()
        except asyncio.CancelledError:
            for row in rows:
                row.unwanted = True
            raise
        return rows

    def stop(self) -> None:
        """Finishes the rows that were submitted, and frees the device."""
        self._stopping = True
        self._wake.set()
        self._thread.join()
        self.model.chain.close()

    def _work(self) -> None:
        stopping = False
        while not stopping:
            self._wake.wait()
            # Cleared before the run, so a row that comes too late for this one starts another.
            self._wake.clear()
            stopping = self._stopping
            self.model.chain.run()
