"""The messages between the owner and its workers."""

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


class _LinkMessage(Struct, tag=True, array_like=True):
    pass


class Done(_LinkMessage):
    pass


class Failed(_LinkMessage):
    code: str
    message: str

    @classmethod
    def of(cls, error: DfbnetError) -> Self:
        # A message may quote a path, which need not be valid Unicode.
        return cls(error.code, str(error).encode(errors="backslashreplace").decode())

    def error(self) -> DfbnetError:
        return _ERRORS.get(self.code, DfbnetError)(self.message)


class Crashed(_LinkMessage):
    """A handler had a bug. Its own process has logged the traceback."""

    summary: str


class Cancel(_LinkMessage):
    """Sent under the number of the call that it cancels."""


# A worker's calls, each followed by its reply: `ServedModel.infer`, and then `ModelHost`'s methods.


class JpegSlot(Struct, array_like=True):
    slot: int
    size: int
    # Without its content, which is in the slot.
    header: Jpeg


class Infer(_LinkMessage):
    generation: int
    model: str
    # Where the pixels are, or the file that the GPU is to decode.
    slots: list[int | JpegSlot]
    thresholds: PartialThresholds | None
    trial: bool = False


class ImageAnswer(_LinkMessage):
    scores: memoryview
    class_id: int
    gate: float
    exit: int
    fused: bool
    thresholds: Thresholds
    outside_bound: bool


class InferReply(_LinkMessage):
    answers: list[ImageAnswer | Failed]
    # The probability with which the worker samples its next images.
    sample_chance: float


class CheckHealth(_LinkMessage):
    pass


class GetModelInfo(_LinkMessage):
    model: str


class ModelInfoReply(_LinkMessage):
    info: ModelInfo


class GetHistory(_LinkMessage):
    model: str


class HistoryReply(_LinkMessage):
    history: History


class GetUsage(_LinkMessage):
    model: str


class UsageReply(_LinkMessage):
    usage: ModelUsage


class GetMetrics(_LinkMessage):
    pass


class MetricsReply(_LinkMessage):
    text: bytes


class KeepSample(_LinkMessage):
    model: str
    scores: bytes
    # One of the two is empty.
    file: bytes = b""
    base64: str = ""


class AddCounts(_LinkMessage):
    statuses: dict[Labels, int]
    stages: dict[Labels, Durations]


class Ready(_LinkMessage):
    """The worker is about to accept requests."""


# The owner's calls.


class UseModels(_LinkMessage):
    """Done once the worker has no request left for an earlier generation."""

    generation: int
    manifests: list[Manifest]
    sample_chances: list[float]
    decode_on_gpu: list[bool]


class FlushCounts(_LinkMessage):
    """The worker first sends `AddCounts`, which applies even if the owner has stopped waiting."""


class Ping(_LinkMessage):
    pass


class Pong(_LinkMessage):
    # Images waited at the last ping too, and none has been decoded since.
    is_decoding_stalled: bool


class Stop(_LinkMessage):
    pass


ToOwner: TypeAlias = (
    Infer
    | CheckHealth
    | GetModelInfo
    | GetHistory
    | GetUsage
    | GetMetrics
    | KeepSample
    | AddCounts
    | Ready
)
ToWorker: TypeAlias = UseModels | FlushCounts | Ping | Stop
Reply: TypeAlias = (
    Done
    | Failed
    | Crashed
    | InferReply
    | ModelInfoReply
    | HistoryReply
    | UsageReply
    | MetricsReply
    | Pong
)
