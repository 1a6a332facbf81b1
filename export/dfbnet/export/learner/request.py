"""What a round is asked to do, and what it answers."""

from pathlib import Path

from pydantic import BaseModel

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import cache_folder_for
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.learning.notes import Brief
from dfbnet.export.optimizer.settings import OptimizerSettings

# The purpose of the scratch folder in the bundle that holds a new version until it has won.
CANDIDATE = "learner"


class Tuning(BaseModel):
    """The options that go on to the optimiser."""

    backend: str = "auto"
    device: DeviceChoice = None
    threads: int | None = None
    batch_size: int | None = None
    branch_from: list[str] | None = None
    train_minutes: float | None = None


class Request(BaseModel):
    bundle: Path
    sample: Path
    brief: Brief
    tuning: Tuning
    allows_int8: bool

    def device(self) -> DeviceChoice:
        """Of the kind that serves. Left open, it would be the CPU whenever the GPU is full."""
        given, on_gpu = self.tuning.device, self.brief.on_gpu
        if on_gpu is None:
            return given
        if given is None:
            return 0 if on_gpu else "cpu"
        if on_gpu == (given == "cpu"):
            kind = "a GPU" if on_gpu else "a CPU"
            raise DfbnetError(
                f"the servers run on {kind}, so --device {given} would choose exits by the wrong "
                f"costs; run `dfbnet learn` on {kind}"
            )
        return given

    @property
    def cache(self) -> Path:
        return cache_folder_for("learning", self.sample)

    @property
    def snapshot(self) -> Path:
        """A copy of the photos, since the server goes on replacing them."""
        return self.cache / "photos"


class Result(BaseModel):
    outcome: str
    failed: bool = False
    # More may have come since the round was found due.
    photos: int = 0


def goal_of(bundle: Bundle, brief: Brief) -> Goal:
    """The one that the error budget holds."""
    bounds = (brief.max_disagreement, brief.min_recall, OptimizerSettings.confidence)
    return Goal.for_task(bundle.manifest.task, *bounds, bundle.last_certificate)
