"""All that the owner and its workers say to each other."""

from typing import Self, TypeAlias

from msgspec import Struct

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import BackendError, DfbnetError, ImageError, ScoreError, ShortageError
from dfbnet.engines.images.jpeg import Jpeg
from dfbnet.engines.runtime.thresholds import PartialThresholds, Thresholds
from dfbnet.server.core.counters import Durations, Labels, ModelUsage
from dfbnet.server.core.errors import UnknownModelError
from dfbnet.server.core.history import History
from dfbnet.server.core.model_info import ModelInfo

_ERRORS = {
    kind.code: kind
    for kind in (BackendError, ImageError, ScoreError, ShortageError, UnknownModelError)
}


class _Message(Struct, tag=True, array_like=True):
    pass


class Done(_Message):
    pass


class Failed(_Message):
    code: str
    message: str

    @classmethod
    def of(cls, error: DfbnetError) -> Self:
        # A message may quote a path, which need not be valid Unicode.
        return cls(error.code, str(error).encode(errors="backslashreplace").decode())

    def error(self) -> DfbnetError:
        return _ERRORS.get(self.code, DfbnetError)(self.message)


class Crashed(_Message):
    """A handler had a bug. Its own process has logged the traceback."""

    summary: str


class Cancel(_Message):
    """It carries the number of the call that it ends."""


# A worker's calls, each before its reply: `ServedModel.infer`, and then `ModelHost`.


class JpegSlot(Struct, array_like=True):
    slot: int
    size: int
    # With no content, which is in the slot.
    header: Jpeg


class Infer(_Message):
    generation: int
    model: str
    # Where the pixels are, or the file that the GPU is to decode.
    slots: list[int | JpegSlot]
    thresholds: PartialThresholds | None
    trial: bool = False


class ImageAnswer(_Message):
    scores: memoryview
    class_id: int
    exit: int
    fused: bool
    thresholds: Thresholds
    outside_bound: bool


class Inferred(_Message):
    answers: list[ImageAnswer | Failed]
    # For the worker's next draws.
    sample_chance: float


class CheckHealth(_Message):
    pass


class Describe(_Message):
    model: str


class Description(_Message):
    info: ModelInfo


class GetHistory(_Message):
    model: str


class Past(_Message):
    history: History


class GetUsage(_Message):
    model: str


class Usage(_Message):
    usage: ModelUsage


class GetMetrics(_Message):
    pass


class Metrics(_Message):
    text: bytes


class KeepSample(_Message):
    model: str
    scores: bytes
    # One of the two is empty.
    file: bytes = b""
    base64: str = ""


class AddCounts(_Message):
    statuses: dict[Labels, int]
    stages: dict[Labels, Durations]


class Ready(_Message):
    """The worker is about to accept requests."""


# The owner's calls.


class UseModels(_Message):
    """Done once the worker has no request left for an earlier generation."""

    generation: int
    manifests: list[Manifest]
    sample_chances: list[float]
    decode_on_gpu: list[bool]


class FlushCounts(_Message):
    """Done after an `AddCounts`, which then counts even if the owner has stopped waiting."""


class Ping(_Message):
    pass


class Pong(_Message):
    # Images waited at the last ping too, and none has been decoded since.
    is_decoding_stalled: bool


class Stop(_Message):
    pass


ToOwner: TypeAlias = (
    Infer
    | CheckHealth
    | Describe
    | GetHistory
    | GetUsage
    | GetMetrics
    | KeepSample
    | AddCounts
    | Ready
)
ToWorker: TypeAlias = UseModels | FlushCounts | Ping | Stop
Reply: TypeAlias = Done | Failed | Crashed | Inferred | Description | Past | Usage | Metrics | Pong
