"""The server's side of `--learn`, for one bundle: what it tells the learner, and what goes live."""

import logging
import time
from importlib.util import find_spec
from typing import Literal

from filelock import Timeout
from pydantic import BaseModel, Field

from dfbnet.engines.bundle.bundle import MANIFEST, Bundle, readable_manifest, roll_back
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.learning.notes import Brief, LearnerStatus
from dfbnet.server.core.history import Period
from dfbnet.server.core.learner_process import LearnerProcess
from dfbnet.server.core.sample_folder import SampleFolder
from dfbnet.server.core.savings_watch import SavingsWatch, Verdict
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)

# A learner takes a moment to start, or to take over from another.
_PATIENCE_SECONDS = 30
_RELOAD_AGAIN_SECONDS = 300
_ANSWERS_WITH_NO_PHOTO = 1000


class LearningInfo(BaseModel):
    state: Literal["waiting", "learning", "failed"]
    problem: str | None = Field(description="What holds learning up. Serving goes on regardless.")
    photos: int = Field(description="In the sample, since the savings last fell.")
    next_round_at: int = Field(description="The photos that the next round takes.")
    sample_chance: float = Field(description="Of the next photo being kept.")
    rounds: int
    outcome: str | None = Field(description="Of the last round.")
    failures: int = Field(description="Rounds that failed.")
    restarts: int = Field(description="Of this server's own learner.")
    rollbacks: int = Field(description="New versions that saved less in service, and were undone.")
    savings_fell_at: float | None = Field(description="In seconds since 1970.")


class Learning:
    """`look` does all the reading and writing, so it belongs on a thread. No two calls overlap."""

    def __init__(self, bundle: Bundle, samples: SampleFolder, settings: Settings) -> None:
        """`settings` name the device that the bundle was loaded on."""
        self._on_gpu = settings.devices[0] != "cpu"
        self._live, self._samples, self._folder = bundle, samples, samples.folder
        self._served = {bundle.manifest.version}
        self._before: str | None = None
        self._watch = SavingsWatch()
        self._verdict: Verdict | None = None
        self._rollbacks = self._answers = 0
        self._status = LearnerStatus()
        self._problem: str | None = None
        self._learner_seen = time.monotonic()
        # The last version that a reload was asked for, and when.
        self._asked_for = ("", 0.0)
        goal = settings.model_dump(include={"max_disagreement", "min_recall", "exact_resize"})
        self._brief = Brief(**goal, on_gpu=self._on_gpu, since=self._folder.read(Brief).since)
        self._has_briefed = False
        samples.refill(self._brief.since)
        self.process = _own_learner(bundle, samples, settings)

    def went_live(self, bundle: Bundle) -> None:
        """After any reload. Only a version that this server followed by itself is on trial."""
        old, new = self._live.manifest, bundle.manifest
        if new.version != old.version:
            if new.version == self._asked_for[0] and new.version not in self._served:
                self._watch.start_trial()
            else:
                self._watch.start_again()
            self._before, self._verdict = old.version, None
        self._live, self._asked_for = bundle, ("", 0)
        self._served.add(new.version)

    def observe(self, period: Period, level: float) -> None:
        if period.version == self._live.manifest.version:
            self._verdict = self._verdict or self._watch.observe(period, level)
            self._answers += period.count

    def look(self) -> bool:
        """Returns whether the bundle's folder has a version that should go live."""
        try:
            if not self._has_briefed:
                if self._folder.read(Brief) != self._brief:
                    self._folder.write(self._brief)
                self._has_briefed = True
            self._act_on_verdict()
            self._read_notes()
            wants_reload = self._has_new_version()
            problem = self._what_holds_it_up(wants_reload)
        except (OSError, DfbnetError) as error:
            wants_reload, problem = False, f"Learning cannot use its folders: {error}"
            if problem != self._problem:
                log.error("%s", problem)
        self._problem = problem
        return wants_reload

    def info(self) -> LearningInfo:
        status, process = self._status, self.process
        problem = (process and process.problem) or self._samples.problem or self._problem
        return LearningInfo(
            **status.model_dump(
                include={"photos", "next_round_at", "rounds", "outcome", "failures"}
            ),
            state="failed" if problem else status.state,
            problem=problem,
            sample_chance=self._samples.chance,
            restarts=process.restarts if process else 0,
            rollbacks=self._rollbacks,
            savings_fell_at=self._brief.since / 1e9 or None,
        )

    def _act_on_verdict(self) -> None:
        manifest, verdict, self._verdict = self._live.manifest, self._verdict, None
        if verdict == "fell":
            self._folder.write(self._brief.model_copy(update={"since": time.time_ns()}))
            log.warning("The savings of %s have fallen, so a new sample begins", manifest.name)
        elif verdict == "worse":
            self._go_back()

    def _go_back(self) -> None:
        live, before = self._live.manifest, self._before
        try:
            current = roll_back(self._live.folder, only=(live.version, before), timeout=0)
        except OSError as error:
            # The next look tries again. A timeout only means that someone is writing there.
            self._verdict = "worse"
            if isinstance(error, Timeout):
                return
            raise
        if current.version == before:
            self._rollbacks += 1
            log.warning(
                "Version %s of %s saves less time than %s did, so that one comes back",
                *(live.version, live.name, before),
            )

    def _read_notes(self) -> None:
        # Another replica may have been the first to see the savings fall.
        if (since := self._folder.read(Brief).since) > self._brief.since:
            self._brief = self._brief.model_copy(update={"since": since})
            self._samples.refill(since)
            self._watch.start_again()
        before, self._status = self._status, self._folder.read(LearnerStatus)
        if self._status.error and self._status.failures > before.failures:
            log.error("A round of learning failed, and will be tried again: %s", self._status.error)
        try:
            with self._folder.learner_lock().acquire(timeout=0):
                pass
        except Timeout:
            self._learner_seen = time.monotonic()

    def _has_new_version(self) -> bool:
        """Another model, or thresholds that no one proved for this device, wait for SIGHUP."""
        live, found = self._live.manifest, readable_manifest(self._live.folder / MANIFEST)
        if not found or found.version == live.version:
            self._asked_for = ("", 0)
            return False
        is_proved = found.certificate_for(on_cpu=not self._on_gpu)
        is_trusted = is_proved or found.version in self._served or found.exits == 1
        version, asked_at = self._asked_for
        is_due = version != found.version or time.monotonic() - asked_at > _RELOAD_AGAIN_SECONDS
        if wanted := bool(is_trusted and is_due and found.model_id == live.model_id):
            self._asked_for = (found.version, time.monotonic())
        return wanted

    def _what_holds_it_up(self, wants_reload: bool) -> str | None:
        status = self._status
        if time.monotonic() - self._learner_seen > _PATIENCE_SECONDS:
            return "No learner is running; start `dfbnet learn` on the bundle and the sample"
        if status.error and status.state == "waiting":
            return f"The last round failed, and will be tried again: {status.error}"
        if self._asked_for[0] and not wants_reload:
            return f"Version {self._asked_for[0]} could not be loaded; the log says why"
        if self._answers > _ANSWERS_WITH_NO_PHOTO and self._samples.is_empty:
            return "No photo has been kept. Only image files are sampled, and tensors are not"
        if self._samples.is_full and not status.last and 0 < status.photos < status.next_round_at:
            return f"The sample is full at {status.photos:,} photos, too few; raise --sample-mib"
        return None


def _own_learner(
    bundle: Bundle, samples: SampleFolder, settings: Settings
) -> LearnerProcess | None:
    if settings.external_learner:
        return None
    if not find_spec("torch"):
        log.warning("This install cannot learn, so run `dfbnet learn` where there is a full one")
        return None
    flags = {
        "data": samples.folder.path,
        "backend": settings.backend,
        "device": settings.devices[0],
        "threads": settings.threads,
    }
    given = (f"--{name}={value}" for name, value in flags.items() if value is not None)
    return LearnerProcess([*given, str(bundle.folder.absolute())])
