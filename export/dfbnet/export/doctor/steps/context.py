"""What every step is given, and how one is started in its process."""

import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import Literal, TypeAlias

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import BackendError
from dfbnet.engines.sources.listing import SourceName
from dfbnet.export.doctor.images import ImageSet, own_images, synthetic_images
from dfbnet.export.doctor.isolation import TaskSkippedError, TaskTimeoutError
from dfbnet.export.doctor.report import Section
from dfbnet.export.doctor.step_names import Step
from dfbnet.export.target import ServingTarget

log = logging.getLogger(__name__)

# Called with everything that the step has measured so far, each time that there is more.
Publish: TypeAlias = Callable[[Section], None]


@dataclass(frozen=True)
class StepContext:
    # A copy of the user's bundle, which may be written to.
    bundle: Path | None
    data: SourceName | None
    backend: str
    device: int | Literal["cpu"]
    scratch: Path
    # By `monotonic`. The step is killed then.
    deadline: float

    def seconds_left(self) -> float:
        return self.deadline - monotonic()

    def require_seconds(self, seconds: float, what: str) -> None:
        if self.seconds_left() < seconds:
            raise TaskTimeoutError(f"there was no time for {what}")

    def images(self, preprocessing: Preprocessing, size: tuple[int, int], count: int) -> ImageSet:
        """The user's images, or else synthetic ones of this size."""
        folder = Path(tempfile.mkdtemp(prefix="images-", dir=self.scratch))
        if self.data:
            return own_images(self.data, count, preprocessing, folder)
        return synthetic_images(size, count, folder)

    def on_best_backend(self, measure: Callable[[ServingTarget], None]) -> None:
        """As in `serve`, `auto` skips a back end that turns out not to work."""
        *better, last = ServingTarget.choices(self.backend, self.device)
        for target in better:
            try:
                return measure(target)
            except BackendError as error:
                log.warning("Skipping %s: %s", target, error)
        return measure(last)


def run_step(step: Step, context: StepContext, publish: Publish) -> None:
    # A step that is killed cleans up nothing, and the scratch folder is removed for it.
    os.environ["TMPDIR"] = tempfile.tempdir = str(context.scratch)
    try:
        import_module(f"{__package__}.{step}").run(context, publish)
    except ModuleNotFoundError as error:
        raise TaskSkippedError(f"it needs {error.name}, which is not installed") from error
