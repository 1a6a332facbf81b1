"""What a round is asked to do, and what it returns."""

from pathlib import Path

from pydantic import BaseModel

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.files import cache_folder_for
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.learning.messages import LearnerConfig
from dfbnet.engines.sources.listing import WithColumn

# Names the scratch folder, in the bundle, that holds a new version until it is published.
CANDIDATE = "learner"


class SearchOptions(BaseModel):
    """The options that are passed to the optimiser."""

    backend: str = "auto"
    device: DeviceChoice = None
    threads: int | None = None
    batch_size: int | None = None
    branch_from: list[str] | None = None
    train_minutes: float | None = None


class RoundRequest(BaseModel):
    bundle: Path
    sample: Path
    config: LearnerConfig
    search: SearchOptions
    allows_int8: bool
    # Where the images are, if not in `sample`.
    source: WithColumn | None = None

    def device(self) -> DeviceChoice:
        """A device of the servers' kind. `None` would mean the CPU whenever the GPU is full."""
        given, on_gpu = self.search.device, self.config.on_gpu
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
        """A copy of the sample, since the server keeps replacing its images."""
        return self.cache / "photos"


class RoundResult(BaseModel):
    outcome: str
    failed: bool = False
    # The images that it used. More may have arrived since the round fell due.
    images: int = 0
