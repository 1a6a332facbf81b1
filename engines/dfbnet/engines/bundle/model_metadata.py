"""What checkpoints and bundles both say about a model."""

from typing import Literal, Self, TypeAlias

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from dfbnet.engines.bundle.geometry_steps import Crop, Pad, Step, check_order
from dfbnet.engines.bundle.onnx_signature import OnnxSignature
from dfbnet.engines.bundle.task_spec import FILTER_LABELS, GateSpec, GuardSpec, TaskSpec
from dfbnet.engines.validation import Fraction, Frozen, written_unless

Interpolation: TypeAlias = Literal[
    "nearest",
    "bilinear",
    "bicubic",
    "lanczos",
    # Those above are Pillow's. Of OpenCV's, only `area` smooths as it shrinks.
    "opencv-nearest",
    "opencv-linear",
    "opencv-cubic",
    "opencv-area",
    "opencv-lanczos4",
]
Channels: TypeAlias = Literal["rgb", "bgr", "grey"]
Rounding: TypeAlias = Literal["nearest", "down"]


class Preprocessing(Frozen):
    """The host resizes and crops the image; the network applies `(pixel / 255 - mean) / std`."""

    # The height of the crop, and also its width unless `width` is given.
    size: PositiveInt
    width: PositiveInt | None = written_unless(None)
    # Always red, green, blue, whatever order the network takes. Grey uses the first.
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    channels: Channels = written_unless("rgb")
    # Any crops before the resize, in order, and last any padding.
    steps: tuple[Step, ...] = written_unless(())
    # The image is scaled to cover this height and width. By default it just covers the crop.
    resize: PositiveInt | None = None
    resize_width: PositiveInt | None = written_unless(None)
    # Scale both sides, whatever that does to the aspect ratio.
    squash: bool = False
    interpolation: Interpolation = "bicubic"
    # How the longer side is rounded, when the aspect ratio is kept.
    resize_rounding: Rounding = written_unless("down")
    # Where the margins cannot be equal, torchvision rounds to the nearest and transformers down.
    crop_rounding: Rounding = written_unless("nearest")

    @model_validator(mode="after")
    def _cut_fits(self) -> Self:
        check_order(self.steps)
        for scaled, cut in zip(self.scaled, self.cut, strict=True):
            if scaled < (1 if self.padding and self.padding.kind != "pad" else cut):
                raise ValueError(f"resize ({scaled}) must be at least size ({cut})")
        if self.channels == "grey" and len({*zip(self.mean, self.std, strict=True)}) > 1:
            raise ValueError("grey has one mean and one std, so give each of them three times")
        return self

    @property
    def crops(self) -> tuple[Crop, ...]:
        return tuple(step for step in self.steps if isinstance(step, Crop))

    @property
    def padding(self) -> Pad | None:
        return next((step for step in self.steps if isinstance(step, Pad)), None)

    @property
    def cut(self) -> tuple[int, int]:
        """The height and width of the crop."""
        return self.size, self.width or self.size

    @property
    def scaled(self) -> tuple[int, int]:
        """The height and width that the image covers before the crop."""
        height = self.resize or self.size
        return height, self.resize_width or height * self.cut[1] // self.size

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.cut, 1 if self.channels == "grey" else 3)


class ModelMetadata(Frozen):
    name: str = Field(min_length=1)
    labels: tuple[str, ...] = Field(min_length=2)
    # Empty, or a second name for each class that a folder may have, such as its WordNet id.
    aliases: tuple[str, ...] = ()
    preprocessing: Preprocessing
    task: TaskSpec = written_unless(TaskSpec())
    gate: GateSpec = written_unless(GateSpec())
    thresholds: tuple[Fraction, ...] = Field(min_length=1)
    onnx_signature: OnnxSignature | None = written_unless(None)

    @property
    def exits(self) -> int:
        return len(self.thresholds)

    @property
    def score_count(self) -> int:
        """How many numbers an exit gives for each image."""
        return sum(item.size for item in self.task.outputs) or len(self.labels)

    @property
    def is_binary(self) -> bool:
        """Whether the second class's probability determines the whole answer."""
        return len(self.labels) == 2 and self.task.kind == "one-label"

    def with_guard(self, guard: GuardSpec | None) -> Self:
        return self.model_copy(update={"gate": self.gate.with_guard(guard)})

    @model_validator(mode="after")
    def _aliases_fit(self) -> Self:
        if len(self.aliases) not in (0, len(self.labels)):
            raise ValueError("there must be one alias per label, or none")
        return self

    @model_validator(mode="after")
    def _task_fits(self) -> Self:
        task, gate, classes = self.task, self.gate, len(self.labels)
        if len(task.tag_thresholds) not in (0, 1, classes):
            raise ValueError("there must be one tag threshold, or one per label")
        if any(flag.class_id >= classes for flag in task.flags):
            raise ValueError(f"a flag's class is not among the {classes} labels")
        if (gate.kind in ("top-probability", "learned")) != (task == TaskSpec()) or (
            gate.kind == "tag-overlap" and not task.is_multi_label
        ):
            raise ValueError(f"the gate {gate.kind} does not suit this task")
        if len(gate.flag_weights) not in (0, len(task.flags)):
            raise ValueError("there must be one weight per flag, or none")
        if len(gate.weights) != (self.exits - 1 if gate.kind == "learned" else 0):
            raise ValueError("a learned gate, and no other, has weights for each early exit")
        if task.is_raw and (self.labels != FILTER_LABELS or gate.guard):
            raise ValueError(f"a raw task has the labels {FILTER_LABELS}, and no guard")
        if task.keeps_everything and self.exits > 1:
            raise ValueError("raw outputs with no rule can have no early exit")
        counts = [task.curves_per_exit] * (self.exits - 1) if task.curves_per_exit else []
        if [*map(len, gate.curves)] != counts:
            raise ValueError(f"the gate needs {task.curves_per_exit} curves for each early exit")
        if gate.guard and max(gate.guard.cuts) >= classes:
            raise ValueError(f"a guarded class is not among the {classes} labels")
        if gate.guard and len(gate.guard.floors) != self.exits - 1:
            raise ValueError("a guard has one floor for each early exit")
        return self
