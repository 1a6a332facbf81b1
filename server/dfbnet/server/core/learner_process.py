"""Keeps a `dfbnet learn` running beside the server, and passes its log on."""

import asyncio
import logging
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

log = logging.getLogger(__name__)

# -P keeps the working folder off the import path.
COMMAND = (sys.executable, "-P", "-m", "dfbnet.cli", "learn")
# Before it is started again. The wait doubles each time that it ends soon after its start.
_FIRST_WAIT, _LONGEST_WAIT = 5, 600
_SECONDS_TO_STOP = 5
_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING}


class LearnerProcess:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments
        self.restarts = 0
        # How the last one ended, until the next has started.
        self.problem: str | None = None

    async def keep_running(self) -> None:
        """Until it is cancelled."""
        wait = _FIRST_WAIT
        while True:
            started = monotonic()
            try:
                self.problem = f"The learner {await self._run()}"
            except OSError as error:
                self.problem = f"The learner cannot start: {error}"
            wait = _FIRST_WAIT if monotonic() - started > _LONGEST_WAIT else wait
            self.restarts += 1
            log.error("%s. Serving goes on, and it starts again in %d s", self.problem, wait)
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)

    async def _run(self) -> str:
        """How it ended. It ends by itself once its input closes, as it does if the server dies."""
        process = await asyncio.create_subprocess_exec(
            *(*COMMAND, "--supervised", *self._arguments),
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=PIPE,
            env={name: value for name, value in os.environ.items() if name != "DFBNET_API_KEY"},
        )
        self.problem = None
        try:
            cause = await _pass_on_log(process)
            status = await process.wait()
        finally:
            await _stop(process)
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "ended"
        return f"{how}: {cause}" if cause and status > 0 else how


async def _pass_on_log(process: Process) -> str | None:
    """Returns its last error."""
    assert process.stderr
    cause = None
    while not process.stderr.at_eof():
        # Raised for a line past the reader's limit, which is then dropped.
        with suppress(ValueError):
            if line := (await process.stderr.readline()).decode(errors="replace").rstrip():
                word, _, rest = line.partition(": ")
                level, text = (_LEVELS[word], rest) if word in _LEVELS else (logging.INFO, line)
                log.log(level, "Learner: %s", text)
                cause = text if level == logging.ERROR else cause
    return cause


async def _stop(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), _SECONDS_TO_STOP)
    except TimeoutError:
        with suppress(ProcessLookupError):
            process.kill()
