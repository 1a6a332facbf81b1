"""Reads how a model was served before, from its `config.pbtxt`."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dfbnet.engines.errors import DfbnetError, first_line, missing_extra


class TensorInfo(NamedTuple):
    name: str
    datatype: str
    # -1 is any size.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TritonConfig:
    path: Path
    name: str
    max_batch_size: int
    # Their shapes include the batch, where there is one.
    input: TensorInfo
    output: TensorInfo
    input_format: str


def require_grpc_extra(flag: str) -> None:
    try:
        import tritonclient.grpc  # noqa: F401
    except (ImportError, RuntimeError) as error:
        raise missing_extra(flag, "grpc") from error


def read_triton_config(path: Path) -> TritonConfig:
    require_grpc_extra("--triton-config")
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2 as schema

    try:
        text = path.read_text(encoding="utf-8-sig")
        config = text_format.Parse(text, schema.ModelConfig(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeError) as error:
        raise DfbnetError(f"{path} is not a config.pbtxt in UTF-8: {first_line(error)}") from error
    if (len(config.input), len(config.output)) != (1, 1):
        raise DfbnetError(
            f"{path} must list one input and one output, and has {len(config.input)} and "
            f"{len(config.output)}; if Triton filled them in, copy them from the model's /config"
        )
    batch = (-1,) if config.max_batch_size else ()
    given, taken = (
        TensorInfo(
            item.name,
            schema.DataType.Name(item.data_type).removeprefix("TYPE_"),
            (*batch, *item.dims),
        )
        for item in (*config.input, *config.output)
    )
    # Triton names a model after its folder.
    name = config.name or path.resolve().parent.name
    layout = schema.ModelInput.Format.Name(config.input[0].format)
    return TritonConfig(path, name, config.max_batch_size, given, taken, layout)
