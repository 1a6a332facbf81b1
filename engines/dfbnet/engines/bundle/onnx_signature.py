"""The input and output of the ONNX file that a model came from, for a package to take its place."""

from typing import Literal, TypeAlias

from pydantic import Field, PositiveInt

from dfbnet.engines.validation import Frozen, written_unless

FloatType: TypeAlias = Literal["float16", "float32", "float64"]
OutputKind: TypeAlias = Literal["logits", "probabilities", "log-probabilities", "raw"]


class OnnxOutput(Frozen):
    name: str
    # For one image.
    shape: tuple[PositiveInt, ...]


class OnnxSignature(Frozen):
    """The defaults are for a model that came in another form."""

    input_name: str = "images"
    input_dtype: FloatType | Literal["uint8", "int8", "int32", "int64"] = "float32"
    channels_last: bool = False
    output_name: str = "logits"
    output_dtype: FloatType = "float32"
    # For one image: a value per class or, with two classes, possibly only the second's.
    output_shape: tuple[PositiveInt, ...]
    output_kind: OutputKind = "logits"
    # If raw: the outputs after that one, in their order in a row of scores.
    more_outputs: tuple[OnnxOutput, ...] = written_unless(())
    # The file's further outputs, which no early exit can give.
    other_outputs: tuple[str, ...] = ()
    # The file has no batch axis, or gives its scores as whole numbers, a map or labels.
    has_other_form: bool = False
    # The file's own metadata, which a library such as Ultralytics reads.
    metadata: dict[str, str] = Field(default_factory=dict)

    @property
    def outputs(self) -> tuple[OnnxOutput, ...]:
        return OnnxOutput(name=self.output_name, shape=self.output_shape), *self.more_outputs
