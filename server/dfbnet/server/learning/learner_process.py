"""Keeps a learner running beside the server."""

import logging
from time import monotonic

from dfbnet.engines.child_process import ChildProcess, describe_exit
from dfbnet.engines.learning.messages import LearnerLaunch
from dfbnet.engines.terminal import show_logs
from dfbnet.server.json_logs import log_as_json

log = logging.getLogger(__name__)

# By name, since the server must not import the export part.
LEARNER = "dfbnet.export.learner.commands:learn_for_server"
# Seconds before a restart. The wait doubles each time that a learner ends soon after its start.
_FIRST_WAIT, _LONGEST_WAIT = 5, 600
_SECONDS_TO_STOP = 5


class LearnerProcess:
    def __init__(self, launch: LearnerLaunch) -> None:
        self._launch = launch
        self._child: ChildProcess | None = None
        self._wait: float = _FIRST_WAIT
        self._starts_at = monotonic()
        self.restarts = 0
        # How the last learner ended, until the next has started.
        self.problem: str | None = None

    def poll(self) -> None:
        """Starts a learner if none is running and the wait is over."""
        if self._child:
            if not self._child.is_alive():
                child, self._child = self._child, None
                self._restart_later(f"The learner {describe_exit(child.stop())}")
        elif monotonic() >= self._starts_at:
            self._starts_at, self.problem = monotonic(), None
            try:
                self._child = ChildProcess(
                    LEARNER,
                    arguments=[self._launch],
                    single_threaded=False,
                    seconds_to_stop=_SECONDS_TO_STOP,
                )
            except OSError as error:
                self._restart_later(f"The learner cannot start: {error}")

    def stop(self) -> None:
        """Waits for the learner to end. The next `poll` starts another."""
        if child := self._child:
            self._child = None
            child.stop()

    def _restart_later(self, problem: str) -> None:
        wait = _FIRST_WAIT if monotonic() - self._starts_at > _LONGEST_WAIT else self._wait
        self._starts_at, self._wait = monotonic() + wait, min(2 * wait, _LONGEST_WAIT)
        self.problem = problem
        self.restarts += 1
        log.error("%s. Serving continues, and the learner restarts in %d s", problem, wait)


def set_up_learner_logs(as_json: bool) -> None:
    """For the learner and its rounds, which write to the server's standard error."""

    def add_prefix(record: logging.LogRecord) -> bool:
        record.msg = f"Learner: {record.msg}"
        return True

    show_logs(logging.INFO)
    if as_json:
        log_as_json()
    for handler in logging.getLogger(None if as_json else "dfbnet").handlers:
        handler.addFilter(add_prefix)
