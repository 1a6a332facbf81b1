"""For one bundle: what the server tells the learner, and which versions go live."""

import logging
import time
from functools import partial
from importlib.util import find_spec
from typing import Literal

from filelock import Timeout
from pydantic import BaseModel, Field

from dfbnet.engines.bundle.bundle import MANIFEST, Bundle, readable_manifest, roll_back
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.learning.messages import LearnerConfig, LearnerLaunch, LearnerStatus
from dfbnet.server.learning.learner_process import LearnerProcess, set_up_learner_logs
from dfbnet.server.learning.sampler import TrafficSampler
from dfbnet.server.learning.savings_watch import SavingsWatch, Verdict
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)

# A learner takes a moment to start, or to take over from another.
_NO_LEARNER_SECONDS = 30
_RELOAD_AGAIN_SECONDS = 300
_ANSWERS_WITH_NO_SAMPLE = 1000


class LearningInfo(BaseModel):
    state: Literal["waiting", "learning", "failed"]
    problem: str | None = Field(description="What blocks learning. Serving is not affected.")
    photos: int = Field(description="The images sampled since the savings last fell.")
    next_round_at: int = Field(description="The images that the next round needs.")
    sample_chance: float = Field(description="The probability of sampling the next image.")
    rounds: int
    outcome: str | None = Field(description="What the last round found.")
    failures: int = Field(description="Rounds that failed.")
    restarts: int = Field(description="Restarts of this server's own learner.")
    rollbacks: int = Field(description="New versions that saved less in service, and were undone.")
    savings_fell_at: float | None = Field(description="In seconds since 1970.")


class LearningCoordinator:
    """`poll` does all the I/O, so it belongs on a thread. No two calls may overlap."""

    def __init__(self, bundle: Bundle, sampler: TrafficSampler, settings: Settings) -> None:
        """`settings` name the device that the bundle was loaded on."""
        self._on_gpu = settings.devices[0] != "cpu"
        self._live, self._sampler, self._folder = bundle, sampler, sampler.folder
        self._served = {bundle.manifest.version}
        self._previous_version: str | None = None
        self._watch = SavingsWatch()
        self._verdict: Verdict | None = None
        self._rollbacks = self._answers = 0
        self._status = LearnerStatus()
        self._problem: str | None = None
        self._learner_seen = time.monotonic()
        # The last version that a reload was asked for, and when.
        self._asked_for = ("", 0.0)
        goal = settings.model_dump(include={"max_disagreement", "min_recall", "exact_resize"})
        self._config = LearnerConfig(
            **goal, on_gpu=self._on_gpu, since=self._folder.read(LearnerConfig).since
        )
        self._has_written_config = False
        sampler.refill(self._config.since)
        self._process = _own_learner(bundle, sampler, settings)

    def went_live(self, bundle: Bundle) -> None:
        """After any reload. Only a version that this server loaded by itself is on trial."""
        old, new = self._live.manifest, bundle.manifest
        if new.version != old.version:
            if new.version == self._asked_for[0] and new.version not in self._served:
                self._watch.start_trial()
            else:
                self._watch.reset()
            self._previous_version, self._verdict = old.version, None
        self._live, self._asked_for = bundle, ("", 0)
        self._served.add(new.version)

    def observe(self, version: str, answers: int, saved: float | None, level: float) -> None:
        """A version's latest answers, their savings, and the error budget's level after them."""
        if version == self._live.manifest.version:
            self._answers += answers
            if answers and saved is not None:
                self._verdict = self._verdict or self._watch.observe(answers, saved, level)

    def poll(self) -> bool:
        """Returns whether the bundle's folder has a version that should go live."""
        try:
            if not self._has_written_config:
                if self._folder.read(LearnerConfig) != self._config:
                    self._folder.write(self._config)
                self._has_written_config = True
            # Only now, or a learner could start a round under an earlier server's config.
            if self._process:
                self._process.poll()
            self._act_on_verdict()
            self._read_messages()
            wants_reload = self._has_new_version()
            problem = self._find_problem(wants_reload)
        except (OSError, DfbnetError) as error:
            wants_reload, problem = False, f"Learning cannot use its folders: {error}"
            if problem != self._problem:
                log.error("%s", problem)
        self._problem = problem
        return wants_reload

    def stop_learner(self) -> None:
        """Waits for this server's own learner to end. The next `poll` starts it again."""
        if self._process:
            self._process.stop()

    def info(self) -> LearningInfo:
        status, process = self._status, self._process
        problem = (process and process.problem) or self._sampler.problem or self._problem
        if status.fatal_error:
            problem = f"The learner ended: {status.fatal_error}"
        return LearningInfo(
            **status.model_dump(
                include={"photos", "next_round_at", "rounds", "outcome", "failures"}
            ),
            state="failed" if problem else status.state,
            problem=problem,
            sample_chance=self._sampler.chance,
            restarts=process.restarts if process else 0,
            rollbacks=self._rollbacks,
            savings_fell_at=self._config.since / 1e9 or None,
        )

    def _act_on_verdict(self) -> None:
        manifest, verdict, self._verdict = self._live.manifest, self._verdict, None
        if verdict == "fell":
            self._folder.write(self._config.model_copy(update={"since": time.time_ns()}))
            log.warning("The savings of %s have fallen, so a new sample begins", manifest.name)
        elif verdict == "worse":
            self._roll_back()

    def _roll_back(self) -> None:
        live, before = self._live.manifest, self._previous_version
        try:
            current = roll_back(self._live.folder, only=(live.version, before), timeout=0)
        except OSError as error:
            # The next poll tries again. A timeout only means that someone is writing there.
            self._verdict = "worse"
            if isinstance(error, Timeout):
                return
            raise
        if current.version == before:
            self._rollbacks += 1
            log.warning(
                "Version %s of %s saves less time than %s did, so it is rolled back",
                *(live.version, live.name, before),
            )

    def _read_messages(self) -> None:
        # Another replica may have been the first to see the savings fall.
        if (since := self._folder.read(LearnerConfig).since) > self._config.since:
            self._config = self._config.model_copy(update={"since": since})
            self._sampler.refill(since)
            self._watch.reset()
        before, self._status = self._status, self._folder.read(LearnerStatus)
        if self._status.error and self._status.failures > before.failures:
            log.error("A round of learning failed, and will be tried again: %s", self._status.error)
        try:
            with self._folder.learner_lock().acquire(timeout=0):
                pass
        except Timeout:
            self._learner_seen = time.monotonic()

    def _has_new_version(self) -> bool:
        """Another model, or thresholds that are not certified for this device, wait for SIGHUP."""
        live, found = self._live.manifest, readable_manifest(self._live.folder / MANIFEST)
        if not found or found.version == live.version:
            self._asked_for = ("", 0)
            return False
        is_certified = found.certificate_for(on_cpu=not self._on_gpu)
        is_trusted = is_certified or found.version in self._served or found.exits == 1
        version, asked_at = self._asked_for
        is_due = version != found.version or time.monotonic() - asked_at > _RELOAD_AGAIN_SECONDS
        if wanted := bool(is_trusted and is_due and found.model_id == live.model_id):
            self._asked_for = (found.version, time.monotonic())
        return wanted

    def _find_problem(self, wants_reload: bool) -> str | None:
        status = self._status
        if time.monotonic() - self._learner_seen > _NO_LEARNER_SECONDS:
            return "No learner is running; start `dfbnet learn` on the bundle and the sample"
        if status.error and status.state == "waiting":
            return f"The last round failed, and will be tried again: {status.error}"
        if self._asked_for[0] and not wants_reload:
            return f"Version {self._asked_for[0]} could not be loaded; the log says why"
        if self._answers > _ANSWERS_WITH_NO_SAMPLE and self._sampler.is_empty:
            return "No image has been sampled. Only image files are, and tensors are not"
        if self._sampler.is_full and not status.last and 0 < status.photos < status.next_round_at:
            return f"The sample is full at {status.photos:,} images, too few; raise --sample-mib"
        return None


def _own_learner(
    bundle: Bundle, sampler: TrafficSampler, settings: Settings
) -> LearnerProcess | None:
    if settings.external_learner:
        return None
    if not find_spec("torch"):
        log.warning("This install cannot learn, so run `dfbnet learn` from a full install")
        return None
    launch = LearnerLaunch(
        bundle=bundle.folder.absolute(),
        data=sampler.folder.path,
        backend=settings.backend,
        device=settings.devices[0],
        threads=settings.threads,
        set_up_logs=partial(set_up_learner_logs, settings.log_json),
    )
    return LearnerProcess(launch)
