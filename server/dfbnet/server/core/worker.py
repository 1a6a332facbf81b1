"""Runs a model's chain on a thread of its own."""

import threading
from collections.abc import Sequence
from queue import SimpleQueue

from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import ImageRow


class Worker:
    """There is no batching window: batches form from whatever arrives while the chain is busy."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # The probes' launches are not traffic.
        model.chain.workspace.reset_counts()
        # An `Event` would do, but is written in Python and costs ten times as much.
        self._wake = SimpleQueue[None]()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="dfbnet-chain", daemon=True)
        self._thread.start()

    def submit(self, rows: Sequence[ImageRow]) -> None:
        """From any thread."""
        self.model.chain.submit(rows)
        self._rouse()

    def stop(self) -> None:
        """Finishes the rows that were submitted, and frees the device."""
        self._stopping = True
        self._rouse()
        self._thread.join()
        self.model.chain.close()

    def _rouse(self) -> None:
        # A call that is not yet taken will start a run that sees whatever has come by now.
        if self._wake.empty():
            self._wake.put(None)

    def _work(self) -> None:
        stopping = False
        while not stopping:
            self._wake.get()
            stopping = self._stopping
            self.model.chain.run()
