"""The learner: it waits to be elected, watches the sample, and runs a round when one is due."""

import logging
import pickle
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

from filelock import Timeout

from dfbnet.engines.bundle.bundle import MANIFEST, Bundle
from dfbnet.engines.bundle.ownership import remove_scratch_folders
from dfbnet.engines.errors import DfbnetError, UnreadableError
from dfbnet.engines.learning.notes import Attempt, Brief, LearnerStatus
from dfbnet.engines.learning.traffic_folder import TrafficFolder
from dfbnet.engines.terminal import duration
from dfbnet.export.learner import schedule
from dfbnet.export.learner.photos import recent_photos
from dfbnet.export.learner.request import CANDIDATE, Request, Result, Tuning, goal_of

log = logging.getLogger(__name__)

# -P keeps the working folder off the import path.
ROUND_COMMAND = (sys.executable, "-P", "-m", "dfbnet.export.learner.round")
POLL_SECONDS = 1
# It rests this many times as long as counting the photos took.
_REST = 20


@dataclass
class Learner:
    bundle: Path
    folder: TrafficFolder
    tuning: Tuning = field(default_factory=Tuning)
    # Fields of the brief that the command's flags settle.
    overrides: dict[str, Any] = field(default_factory=dict)
    min_photos: int | None = None
    allows_int8: bool = True
    stopping: Event = field(default_factory=Event)

    def run(self, once: bool = False) -> str | None:
        """Until it is stopped. `once` runs one round, due or not, and returns what came of it."""
        lock, has_said, result = self.folder.learner_lock(), False, None
        while not self.stopping.is_set():
            try:
                held = lock.acquire(timeout=POLL_SECONDS)
            except Timeout:
                if once:
                    raise DfbnetError(f"another learner is at work on {self.folder.path}") from None
                if not has_said:
                    log.info("Another learner is at work, so this one stands by")
                has_said = True
                continue
            with held:
                result = self._lead(once)
            break
        if once and not result:
            cause = "it was stopped" if self.stopping.is_set() else "a server changed what it needs"
            raise DfbnetError(f"the round did not finish, since {cause}; run it again")
        if result and result.failed:
            raise DfbnetError(result.outcome)
        return result.outcome if result else None

    def _lead(self, once: bool) -> Result | None:
        _clear_away(self._request(self._brief()))
        status = self.folder.read(LearnerStatus)
        if status.state == "learning":
            self._note_failure(status, "the learner was cut off")
        written = None
        while not self.stopping.is_set():
            started = time.monotonic()
            attempt = self._count(status)
            rest = max(POLL_SECONDS, _REST * (time.monotonic() - started))
            if once:
                return self._learn(status, attempt)
            if status.photos >= status.next_round_at and time.time() >= status.retry_at:
                self._learn(status, attempt)
                continue
            if status != written:
                self.folder.write(written := status.model_copy())
            self.stopping.wait(rest)
        return None

    def _brief(self) -> Brief:
        return self.folder.read(Brief).model_copy(update=self.overrides)

    def _request(self, brief: Brief) -> Request:
        return Request(
            bundle=self.bundle,
            sample=self.folder.path,
            brief=brief,
            tuning=self.tuning,
            allows_int8=self.allows_int8,
        )

    def _count(self, status: LearnerStatus) -> Attempt:
        """Brings the status up to date, and returns the round that could begin now."""
        bundle, brief, times = Bundle.read(self.bundle / MANIFEST), self._brief(), []
        try:
            times = [*recent_photos(self.folder, brief.since).values()]
        except UnreadableError:
            raise
        except DfbnetError:
            pass  # There are none yet.
        first = self.min_photos or schedule.first_round_at(goal_of(bundle, brief))
        model_id = bundle.manifest.model_id
        status.photos = len(times)
        status.next_round_at = schedule.next_round_at(first, status.last, model_id, brief, times)
        newest = max(times, default=0)
        return Attempt(model_id=model_id, brief=brief, photos=len(times), newest=newest)

    def _learn(self, status: LearnerStatus, attempt: Attempt) -> Result | None:
        log.info("Learning from %s photos", f"{attempt.photos:,}")
        request = self._request(attempt.brief)
        status.state = "learning"
        self.folder.write(status)
        try:
            result = self._run_round(request)
        finally:
            _clear_away(request)
        status.state = "waiting"
        if result and result.failed:
            self._note_failure(status, result.outcome)
        elif result:
            log.info("%s", result.outcome)
            attempt.photos = result.photos
            status.rounds, status.last, status.outcome = status.rounds + 1, attempt, result.outcome
            status.error, status.failures_in_a_row, status.retry_at = None, 0, 0
        self._count(status)
        self.folder.write(status)
        return result

    def _run_round(self, request: Request) -> Result | None:
        """None if it was given up: for a stop, or because its photos no longer suit the brief."""
        _clear_away(request)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(ROUND_COMMAND, **pipes) as process:
            assert process.stdin and process.stdout
            try:
                process.stdin.write(pickle.dumps(request))
                while process.poll() is None:
                    if self.stopping.wait(POLL_SECONDS / 4) or self._brief() != request.brief:
                        log.info("The round is given up")
                        return None
            finally:
                process.kill()
            if self.stopping.is_set() and process.returncode:
                return None
            if not (code := process.returncode):
                return Result.model_validate_json(process.stdout.read())
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "crashed; see the log"
        return Result(outcome=f"its process {how}", failed=True)

    def _note_failure(self, status: LearnerStatus, cause: str) -> None:
        status.state, status.error = "waiting", cause
        status.failures += 1
        status.failures_in_a_row += 1
        wait = schedule.seconds_before_retry(status.failures_in_a_row)
        status.retry_at = time.time() + wait
        log.warning("The round failed: %s. The next may begin in %s", cause, duration(wait))


def _clear_away(request: Request) -> None:
    """At the start too: a killed learner leaves these behind, and its copies would never expire."""
    remove_scratch_folders(request.bundle, CANDIDATE)
    shutil.rmtree(request.snapshot, ignore_errors=True)
