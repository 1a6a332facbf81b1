"""What the servers tell the learner, and what it tells them."""

from typing import Literal

from pydantic import BaseModel

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError


class Brief(BaseModel):
    """The servers' note."""

    max_disagreement: float | None = None
    min_recall: float | None = None
    exact_resize: bool = False
    # Exits that pay on one kind of device may not on the other. None if no server has said.
    on_gpu: bool | None = None
    # When the savings last fell, in nanoseconds. Older photos are of traffic that has passed.
    since: int = 0


class Attempt(BaseModel):
    """A round that came to an end, with or without a new version."""

    model_id: str
    brief: Brief
    photos: int
    # When the last of them was kept.
    newest: int


class LearnerStatus(BaseModel):
    """The learner's note. It is also all that the next learner needs, to go on."""

    state: Literal["waiting", "learning"] = "waiting"
    # In the sample, since the savings last fell; and how many the next round takes.
    photos: int = 0
    next_round_at: int = 0
    rounds: int = 0
    last: Attempt | None = None
    outcome: str | None = None
    failures: int = 0
    failures_in_a_row: int = 0
    # Of the last round, and when it will be tried again, in seconds since 1970.
    error: str | None = None
    retry_at: float = 0


def check_learnable(manifest: Manifest) -> None:
    if manifest.precision == "int8":
        raise DfbnetError(
            f"the full model of {manifest.name} is in int8, which learning cannot keep as it is; "
            "export it in another precision"
        )
