"""The learner: it takes the lock, watches the sample, and runs a round when one is due."""

import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event

from filelock import Timeout

from dfbnet.engines.budget.policy import goal_of
from dfbnet.engines.bundle.bundle import MANIFEST, Bundle
from dfbnet.engines.bundle.ownership import remove_scratch_folders
from dfbnet.engines.child_process import ChildError, ChildProcess, reply
from dfbnet.engines.errors import DfbnetError, UnreadableError
from dfbnet.engines.learning.messages import FinishedRound, LearnerConfig, LearnerStatus
from dfbnet.engines.learning.traffic_folder import TrafficFolder
from dfbnet.engines.sources.listing import WithColumn
from dfbnet.engines.terminal import duration, show_logs
from dfbnet.export.learner import schedule
from dfbnet.export.learner.request import CANDIDATE, RoundRequest, RoundResult, SearchOptions
from dfbnet.export.learner.sample import count_images, recent_images

log = logging.getLogger(__name__)

# By name, since only a round may import PyTorch.
ROUND = "dfbnet.export.learner.round:learn_once"
POLL_SECONDS = 1
# Listing any other source than a folder may cost requests.
_SOURCE_POLL_SECONDS = 60
# The learner sleeps this many times as long as counting the images took.
_SLEEP_FACTOR = 20


@dataclass
class Learner:
    bundle: Path
    folder: TrafficFolder
    search: SearchOptions = field(default_factory=SearchOptions)
    # The fields of the servers' config that the command's options replace.
    overrides: dict[str, float] = field(default_factory=dict)
    min_images: int | None = None
    allows_int8: bool = True
    stopping: Event = field(default_factory=Event)
    # Where the images are, if not in `folder`.
    source: WithColumn | None = None
    # Called in each round's process.
    set_up_logs: Callable[[], None] = field(default=partial(show_logs, logging.INFO))

    def run(self, once: bool = False) -> str | None:
        """Runs until it is stopped. `once` runs one round, due or not, and returns its outcome."""
        lock, has_logged, result = self.folder.learner_lock(), False, None
        while not self.stopping.is_set():
            try:
                held = lock.acquire(timeout=POLL_SECONDS)
            except Timeout:
                if once:
                    raise DfbnetError(f"another learner is at work on {self.folder.path}") from None
                if not has_logged:
                    log.info("Another learner is at work, so this one stands by")
                has_logged = True
                continue
            try:
                with held:
                    result = self._lead(once)
            except (DfbnetError, OSError) as error:
                record_fatal_error(self.folder, str(error))
                raise
            break
        if once and not result:
            cause = "it was stopped" if self.stopping.is_set() else "a server changed its config"
            raise DfbnetError(f"the round did not finish, since {cause}; run it again")
        if result and result.failed:
            raise DfbnetError(result.outcome)
        return result.outcome if result else None

    def _lead(self, once: bool) -> RoundResult | None:
        _remove_scratch(self._request(self._config()))
        status = self.folder.read(LearnerStatus)
        status.fatal_error = None
        if status.state == "learning":
            self._record_failure(status, "the learner was cut off")
        written = None
        while not self.stopping.is_set():
            started = time.monotonic()
            upcoming = self._count(status)
            least = _SOURCE_POLL_SECONDS if self.source else POLL_SECONDS
            sleep = max(least, _SLEEP_FACTOR * (time.monotonic() - started))
            if once:
                return self._learn(status, upcoming)
            if status.photos >= status.next_round_at and time.time() >= status.retry_at:
                self._learn(status, upcoming)
                continue
            if status != written:
                self.folder.write(written := status.model_copy())
            self.stopping.wait(sleep)
        return None

    def _config(self) -> LearnerConfig:
        return self.folder.read(LearnerConfig).model_copy(update=self.overrides)

    def _request(self, config: LearnerConfig) -> RoundRequest:
        return RoundRequest(
            bundle=self.bundle,
            sample=self.folder.path,
            config=config,
            search=self.search,
            allows_int8=self.allows_int8,
            source=self.source,
        )

    def _count(self, status: LearnerStatus) -> FinishedRound:
        """Updates the status's counts. Returns what to store of a round that starts now."""
        bundle, config = Bundle.read(self.bundle / MANIFEST), self._config()
        times = self._sampling_times(config.since)
        goal = goal_of(bundle, config.max_disagreement, config.min_recall)
        first, model_id = self.min_images or schedule.first_round_at(goal), bundle.manifest.model_id
        status.photos = len(times)
        status.next_round_at = schedule.next_round_at(first, status.last, model_id, config, times)
        newest = max(times, default=0)
        return FinishedRound(model_id=model_id, brief=config, photos=len(times), newest=newest)

    def _sampling_times(self, since: int) -> list[int]:
        if self.source:
            return [since] * count_images(self.source)
        try:
            return [*recent_images(self.folder, since).values()]
        except UnreadableError:
            raise
        except DfbnetError:
            return []  # There are no images yet.

    def _learn(self, status: LearnerStatus, upcoming: FinishedRound) -> RoundResult | None:
        log.info("Learning from %s images", f"{upcoming.photos:,}")
        request = self._request(upcoming.brief)
        status.state = "learning"
        self.folder.write(status)
        try:
            result = self._run_round(request)
        finally:
            _remove_scratch(request)
        status.state = "waiting"
        if result and result.failed:
            self._record_failure(status, result.outcome)
        elif result:
            log.info("%s", result.outcome)
            upcoming.photos = result.images
            status.rounds, status.last, status.outcome = status.rounds + 1, upcoming, result.outcome
            status.error, status.failures_in_a_row, status.retry_at = None, 0, 0
        self._count(status)
        self.folder.write(status)
        return result

    def _run_round(self, request: RoundRequest) -> RoundResult | None:
        """None if the round was cancelled, by a stop or by a new config."""
        _remove_scratch(request)
        arguments = (self.set_up_logs, ROUND, request)
        with ChildProcess(_in_round_process, arguments=arguments, single_threaded=False) as child:
            while not child.link.poll(POLL_SECONDS / 4):
                if self.stopping.is_set() or self._config() != request.config:
                    log.info("The round is cancelled")
                    return None
            try:
                result: RoundResult = child.receive()
            except ChildError as error:
                # A service manager signals every process, and may reach the round first.
                is_stopping = self.stopping.wait(POLL_SECONDS / 4)
                return None if is_stopping else RoundResult(outcome=str(error), failed=True)
        return result

    def _record_failure(self, status: LearnerStatus, cause: str) -> None:
        status.state, status.error = "waiting", cause
        status.failures += 1
        status.failures_in_a_row += 1
        wait = schedule.seconds_before_retry(status.failures_in_a_row)
        status.retry_at = time.time() + wait
        log.warning("The round failed: %s. The next may begin in %s", cause, duration(wait))


def record_fatal_error(folder: TrafficFolder, cause: str) -> None:
    """Tells the servers why a learner ends, unless another holds the lock, and so the status."""
    with suppress(OSError), folder.learner_lock().acquire(timeout=POLL_SECONDS):
        folder.write(folder.read(LearnerStatus).model_copy(update={"fatal_error": cause}))


def _in_round_process(
    link: Connection, set_up_logs: Callable[[], None], function: str, request: RoundRequest
) -> None:
    set_up_logs()
    reply(link, function, request)


def _remove_scratch(request: RoundRequest) -> None:
    """At the start too: a killed learner leaves these behind, and its copies would never expire."""
    remove_scratch_folders(request.bundle, CANDIDATE)
    shutil.rmtree(request.snapshot, ignore_errors=True)
