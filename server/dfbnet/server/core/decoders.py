"""The threads that decode images. Pillow releases the GIL while it decodes and resizes."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from dfbnet.engines.cores import usable_cores

# By default. Each can hold a whole photo, and more would only wait for the GIL.
_MOST_THREADS = 8


def default_decoders(processes: int = 1) -> int:
    return min(-(-usable_cores() // processes), _MOST_THREADS)


class Decoders:
    """Requests take turns, an image at a time, so a large batch does not hold up the others.

    Not a `ThreadPoolExecutor`, whose futures are a cost that shows for a small image.
    """

    def __init__(self, threads: int | None) -> None:
        self._turns = SimpleQueue[deque[Callable[[], None]] | None]()
        self._threads = [
            threading.Thread(target=self._work, name="dfbnet-decode", daemon=True)
            for _ in range(threads or default_decoders())
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, tasks: Iterable[Callable[[], None]]) -> None:
        """One request's tasks. They must not raise."""
        if waiting := deque(tasks):
            self._turns.put(waiting)

    def stop(self) -> None:
        for _ in self._threads:
            self._turns.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while waiting := self._turns.get():
            task = waiting.popleft()
            if waiting:
                self._turns.put(waiting)
            task()
            # Else an idle thread would keep its last request in memory.
            del task, waiting
