"""Reads how a model was served before, from its `config.pbtxt`."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Self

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
    # The version that Triton serves, which a client may ask for by number.
    version: str
    max_batch_size: int
    # Their shapes include the batch, where there is one.
    input: TensorInfo
    output: TensorInfo
    input_format: str
    # A file beside the config, or empty.
    label_filename: str

    @classmethod
    def of(cls, fields: dict[str, Any], path: Path) -> Self:
        """`fields` are the file's, in the JSON form that Triton gives to a back end."""
        inputs, outputs = fields.get("input", []), fields.get("output", [])
        if (len(inputs), len(outputs)) != (1, 1):
            raise DfbnetError(
                f"{path} must list one input and one output, and has {len(inputs)} and "
                f"{len(outputs)}; if Triton filled them in, copy them from the model's /config"
            )
        max_batch_size = fields.get("max_batch_size", 0)
        batch = (-1,) if max_batch_size else ()
        input_, output = (
            TensorInfo(
                item.get("name", ""),
                item.get("data_type", "INVALID").removeprefix("TYPE_"),
                (*batch, *map(int, item.get("dims", []))),
            )
            for item in (*inputs, *outputs)
        )
        # Triton names a model after its folder.
        name = fields.get("name") or path.resolve().parent.name
        layout = inputs[0].get("format", "FORMAT_NONE")
        labels = outputs[0].get("label_filename", "")
        named = fields.get("version_policy", {}).get("specific", {}).get("versions")
        folders = (item.name for item in path.parent.iterdir() if item.is_dir())
        version = str(max(map(int, named or filter(str.isdecimal, folders)), default=1))
        return cls(path, name, version, max_batch_size, input_, output, layout, labels)


def require_grpc_extra(option: str, *modules: str) -> None:
    """`modules` are any others that `option` needs, and that import more of the extra."""
    try:
        for name in ("tritonclient.grpc", *modules):
            import_module(name)
    except (ImportError, RuntimeError) as error:
        raise missing_extra(option, "grpc") from error


def read_triton_config(path: Path) -> TritonConfig:
    return TritonConfig.of(read_fields(path), path)


def read_fields(path: Path) -> dict[str, Any]:
    require_grpc_extra("--triton-config")
    from google.protobuf import json_format, text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    try:
        text = path.read_text(encoding="utf-8-sig")
        config = text_format.Parse(text, ModelConfig(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeError) as error:
        raise DfbnetError(f"{path} is not a config.pbtxt in UTF-8: {first_line(error)}") from error
    return dict(json_format.MessageToDict(config, preserving_proto_field_name=True))
