"""The threads that decode images. Pillow releases the GIL while it decodes and resizes."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Decoders:
    """Not a `ThreadPoolExecutor`, whose futures are a cost that shows for a small image."""

    def __init__(self, threads: int) -> None:
        self._tasks = SimpleQueue[Callable[[], None] | None]()
        self._threads = [
            threading.Thread(target=self._work, name="dfbnet-decode", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Callable[[], None]) -> None:
        """The task must not raise."""
        self._tasks.put(task)

    def stop(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            # Else an idle thread would keep its last request in memory.
            del task
