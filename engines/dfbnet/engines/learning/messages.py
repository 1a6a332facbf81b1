"""The servers write a `LearnerConfig`, and the learner writes a `LearnerStatus`.

Their field names are stored keys, which must stay for earlier releases' folders to open.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.goal import NO_RULE
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError


class LearnerConfig(BaseModel):
    max_disagreement: float | None = None
    min_recall: float | None = None
    exact_resize: bool = False
    # Exits that save time on one kind of device may not on the other. None if no server has said.
    on_gpu: bool | None = None
    # When the savings last fell, in nanoseconds. Older images are from traffic that has passed.
    since: int = 0


class FinishedRound(BaseModel):
    """A round that ran to its end, with or without a new version."""

    model_id: str
    # The config that it ran under, its number of images, and when the last of them was sampled.
    brief: LearnerConfig
    photos: int
    newest: int


class LearnerStatus(BaseModel):
    """It is also all that the next learner needs to resume."""

    state: Literal["waiting", "learning"] = "waiting"
    # The images sampled since the savings last fell, and how many the next round needs.
    photos: int = 0
    next_round_at: int = 0
    rounds: int = 0
    last: FinishedRound | None = None
    outcome: str | None = None
    failures: int = 0
    failures_in_a_row: int = 0
    # Why the last round failed, and when it will be retried, in seconds since 1970.
    error: str | None = None
    retry_at: float = 0
    # Why the learner itself ended. The next one to take the lock clears it.
    fatal_error: str | None = None


@dataclass(frozen=True)
class LearnerLaunch:
    """The arguments with which a server starts its own learner, in place of a command line."""

    bundle: Path
    data: Path
    backend: str
    device: DeviceChoice
    threads: int | None
    # Makes a process log as the server does.
    set_up_logs: Callable[[], None]


def check_learnable(manifest: Manifest) -> None:
    if manifest.task.keeps_everything:
        raise DfbnetError(f"{manifest.name} can learn no exits: {NO_RULE}")
    if manifest.precision == "int8":
        raise DfbnetError(
            f"the full model of {manifest.name} is in int8, which learning cannot keep as it is; "
            "export it in another precision"
        )
