"""Tells a worker that hangs from one that is busy.

Time is counted in the owner's own beats, so none passes while the whole server is paused. The time
that a worker waits for a core does not count either, so a busy machine never makes it seem hung.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from dfbnet.server.settings import Settings
from dfbnet.server.workers.messages import Pong

_BEATS_TO_TIMEOUT = 10
# Imports can be slow, and a worker answers no ping before they end.
_START_SECONDS = 120


async def until_hung(pid: int, ping: Callable[[], Awaitable[Pong]], settings: Settings) -> str:
    """Returns once the worker hangs, with what is wrong."""
    timeout, busy_timeout = settings.worker_timeout, settings.busy_timeout
    beat = timeout / _BEATS_TO_TIMEOUT
    busy_limit, stall = max(busy_timeout, _START_SECONDS), _Stopwatch(pid, beat)
    while True:
        answer, silence = asyncio.ensure_future(ping()), _Stopwatch(pid, beat)
        try:
            while True:
                await asyncio.sleep(beat)
                if answer.done():
                    break
                silence.tick()
                if silence.idle_beats >= _BEATS_TO_TIMEOUT:
                    return f"has neither answered nor run for {timeout:g} s"
                # The same limit, since a decoder holds the GIL for part of each image.
                if silence.seconds >= busy_limit:
                    return f"runs, but has not answered for {busy_limit:g} s"
        finally:
            answer.cancel()
        busy_limit = busy_timeout
        if answer.result().is_decoding_stalled:
            stall.tick()
        else:
            stall = _Stopwatch(pid, beat)
        if stall.seconds >= busy_timeout:
            return f"has decoded none of its waiting images for {busy_timeout:g} s"


class _Stopwatch:
    """A process's time, less what it spent waiting for a core."""

    def __init__(self, pid: int, beat: float) -> None:
        self._pid, self._beat = pid, beat
        self._cpu_seconds: float | None = None
        self.seconds = 0.0
        # The latest consecutive beats in which no thread ran, or waited for a core or a disk.
        self.idle_beats = 0

    def tick(self) -> None:
        try:
            cpu_seconds, runnable, on_disk = _activity(self._pid)
        except OSError:
            # The process or one of its threads has just ended, or no descriptor is free.
            return
        before, self._cpu_seconds = self._cpu_seconds, cpu_seconds
        if before is not None:
            used = cpu_seconds - before
            self.seconds += min(self._beat, used / runnable) if runnable else self._beat
            self.idle_beats = 0 if used or runnable or on_disk else self.idle_beats + 1


class _Activity(NamedTuple):
    cpu_seconds: float
    # The threads that run or wait for a core, and those that wait for a disk.
    runnable: int
    on_disk: int


def _activity(pid: int) -> _Activity:
    process = Path(f"/proc/{pid}")
    ticks = sum(map(int, _stat(process)[11:13]))
    states = [_stat(thread)[0] for thread in (process / "task").iterdir()]
    return _Activity(ticks / os.sysconf("SC_CLK_TCK"), states.count(b"R"), states.count(b"D"))


def _stat(folder: Path) -> list[bytes]:
    """The fields after the name, which is in brackets and may hold spaces."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()
