"""Several chains of one model, such as one for each GPU, each on a thread of its own."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from time import monotonic

from dfbnet.engines.errors import BackendError
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.decoder_thread import DecoderThread
from dfbnet.engines.runtime.row import ImageRow


class ChainPool:
    """A chain whose step outlasts `step_timeout` seconds is unhealthy."""

    def __init__(
        self,
        chains: Sequence[Chain],
        step_timeout: float,
        on_cpu: Callable[[bytes], Pixels] | None = None,
    ) -> None:
        """With `on_cpu`, a row may hold a `Jpeg`. `on_cpu` decodes any that a GPU declines."""
        self.workspaces = [chain.workspace for chain in chains]
        self._threads = [_ChainThread(chain, step_timeout, on_cpu) for chain in chains]
        self.decoders = [chain.decoder for chain in chains if chain.decoder]

    def submit(self, rows: Sequence[ImageRow]) -> None:
        """From any thread, to the chain with the least work ahead of it."""
        threads = self._threads
        (min(threads, key=_ChainThread.backlog) if len(threads) > 1 else threads[0]).submit(rows)

    def check_health(self) -> None:
        for thread in self._threads:
            thread.check_health()

    def step_seconds(self) -> float:
        """How long the oldest batch that is running has taken so far."""
        return max(thread.step_seconds() for thread in self._threads)

    def stop(self) -> None:
        """Finishes the rows that were submitted, and frees the devices."""
        for thread in self._threads:
            if thread.stop():
                thread.chain.close()

    def release(self) -> None:
        """Finishes the rows that were submitted, and leaves the chains open."""
        for thread in self._threads:
            thread.stop()


class _ChainThread:
    """There is no batching window: batches form from whatever arrives while the chain is busy."""

    def __init__(
        self, chain: Chain, step_timeout: float, on_cpu: Callable[[bytes], Pixels] | None
    ) -> None:
        self.chain = chain
        self._step_timeout = step_timeout
        # The probes' launches are not traffic.
        chain.workspace.reset_counts()
        # An `Event` would do, but is written in Python and costs ten times as much.
        self._wake = SimpleQueue[None]()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="dfbnet-chain", daemon=True)
        self._thread.start()
        self.decoder = DecoderThread(chain.decoder, on_cpu, self._to_chain) if on_cpu else None
        if self.decoder:
            chain.decode_again = self.decoder.decode_on_cpu

    def backlog(self) -> int:
        return self.chain.backlog() + (self.decoder.backlog() if self.decoder else 0)

    def submit(self, rows: Sequence[ImageRow]) -> None:
        if self.decoder and (files := [row for row in rows if isinstance(row.pixels, Jpeg)]):
            rows = [row for row in rows if not isinstance(row.pixels, Jpeg)]
            self.decoder.submit(files)
        self._to_chain(rows)

    def check_health(self) -> None:
        if failure := self.chain.failure:
            raise failure.bare()
        if self._hangs():
            raise BackendError(
                f"the back end hangs: one batch has run for over {self._step_timeout:g} s"
            )

    def stop(self) -> bool:
        """Returns False if a thread hangs."""
        if self.decoder:
            self.decoder.stop()
            if not self._join(self.decoder.thread):
                return False
        self._stopping = True
        self._wake_up()
        return self._join(self._thread)

    def _to_chain(self, rows: Sequence[ImageRow]) -> None:
        if rows:
            self.chain.submit(rows)
            self._wake_up()

    def _join(self, thread: threading.Thread) -> bool:
        while thread.is_alive():
            # A call that never returns cannot be interrupted, nor its buffers freed.
            if self._hangs():
                return False
            thread.join(0.1)
        return True

    def _hangs(self) -> bool:
        return self.step_seconds() > self._step_timeout

    def step_seconds(self) -> float:
        since = self.chain.step_started
        if since is None and self.decoder:
            # While a step runs, the decoder may just be waiting for the chain to free its rows.
            since = self.decoder.batch_started
        return 0 if since is None else monotonic() - since

    def _wake_up(self) -> None:
        # A wake-up that is still queued will start a run that sees these rows too.
        if self._wake.empty():
            self._wake.put(None)

    def _work(self) -> None:
        stopping = False
        while not stopping:
            self._wake.get()
            stopping = self._stopping
            self.chain.run()
