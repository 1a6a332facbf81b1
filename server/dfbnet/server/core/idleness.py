"""Knows when the server has nothing better to do."""

import asyncio

# A client that sends one request after another leaves gaps shorter than this, in seconds.
_QUIET = 0.002


class Idleness:
    """Entered for the length of each request. For the event loop only."""

    def __init__(self) -> None:
        self._active = 0
        self._started = 0
        self._none_active = asyncio.Event()
        self._none_active.set()

    def __enter__(self) -> None:
        self._active += 1
        self._started += 1
        self._none_active.clear()

    def __exit__(self, *_: object) -> None:
        self._active -= 1
        if not self._active:
            self._none_active.set()

    async def wait(self) -> None:
        while True:
            await self._none_active.wait()
            started = self._started
            await asyncio.sleep(_QUIET)
            if started == self._started and not self._active:
                return
