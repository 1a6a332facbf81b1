"""The `config.pbtxt` of a packaged model, and the labels that it names."""

import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.triton.config import TensorInfo, TritonConfig, read_fields
from dfbnet.engines.triton.original_signature import OriginalSignature
from dfbnet.engines.triton.signature import Signature

log = logging.getLogger(__name__)

_HEADER = "# Written by dfbnet package.\n"
# As many images as a request to dfbnet's own server may have. The chain makes its own batches.
_MAX_BATCH_SIZE = 256
# The user's other settings were for the back end that ran their model.
_KEPT = ("max_batch_size", "dynamic_batching", "instance_group", "response_cache", "metric_tags")
_KEPT_OF_A_TENSOR = ("name", "data_type", "format", "dims", "label_filename")
_REPLACED = ("name", "platform", "backend", "input", "output", "version_policy")


@dataclass(frozen=True)
class TritonSettings:
    name: str
    version: str
    # In protobuf's text format.
    text: str
    # Keyed by file name.
    label_files: dict[str, bytes]

    @classmethod
    def own(cls, manifest: Manifest, backend: str, device: DeviceChoice) -> Self:
        """With the tensors that dfbnet's own server has."""
        signature, name = Signature(manifest), re.sub(r"[^\w.-]+|^\.", "_", manifest.name)
        lines = [f"name: {_quoted(name)}", f"max_batch_size: {_MAX_BATCH_SIZE}"]
        lines += (_tensor("input", item, " optional: true") for item in signature.inputs)
        scores, *others = signature.outputs
        labels = {} if manifest.task.is_raw else {"labels.txt": _as_lines(manifest.labels)}
        lines.append(_tensor("output", scores, ' label_filename: "labels.txt"' * len(labels)))
        lines += (*(_tensor("output", item) for item in others), "dynamic_batching { }", "")
        text = "\n".join(lines) + _for_dfbnet(device, backend=backend)
        return cls(name, signature.version, _HEADER + text, labels)

    @classmethod
    def like(
        cls,
        path: Path,
        manifest: Manifest,
        output: str,
        backend: str,
        device: DeviceChoice,
        has_budget: bool = False,
    ) -> Self:
        """With the name, the version and the tensors that the user's clients know."""
        config = TritonConfig.of(fields := read_fields(path), path)
        signature = OriginalSignature(manifest, config, gives_logits=True)
        for name in (config.name, config.label_filename):
            if Path(name).name != name or name.startswith("."):
                raise DfbnetError(f"{path} has the name {name!r}, which must be a plain file name")

        kept = {name: fields[name] for name in _KEPT if name in fields}
        kept["name"] = config.name
        for side in ("input", "output"):
            kept[side] = [{k: v for k, v in fields[side][0].items() if k in _KEPT_OF_A_TENSOR}]
        if dropped := [name for name in fields if name not in (*_KEPT, *_REPLACED)]:
            log.info("Left out of config.pbtxt, as specific to your model: %s", ", ".join(dropped))
        if has_budget and kept.pop("response_cache", None):
            log.info("response_cache is left out, as it would repeat answers that no audit sees")
        if config.max_batch_size:
            kept.setdefault("dynamic_batching", {})
        else:
            log.warning("Triton will not batch requests, since %s has no max_batch_size", path)
        if device is not None and kept.pop("instance_group", None):
            log.info("--device overrides the instance_group in %s", path)
        for group in kept.get("instance_group", []):
            # Only Triton's TensorRT back end takes these.
            group.pop("profile", None)

        labels = {}
        if name := config.label_filename:
            theirs = path.with_name(name)
            ours = manifest.labels[1:] if signature.gives_one_value else manifest.labels
            labels[name] = theirs.read_bytes() if theirs.is_file() else _as_lines(ours)
        text = _as_text(kept) + _for_dfbnet(device, backend=backend, output=output)
        return cls(config.name, config.version, _HEADER + text, labels)

    def with_fixed_thresholds(self) -> Self:
        return replace(self, text=f"{self.text}{_parameter('fixed_thresholds', 'true')}\n")


def _for_dfbnet(device: DeviceChoice, **parameters: str) -> str:
    lines = ['backend: "python"']
    if device is not None:
        place = "KIND_CPU" if device == "cpu" else f"KIND_GPU gpus: [{device}]"
        lines.append(f"instance_group {{ kind: {place} }}")
    lines += (_parameter(key, value) for key, value in parameters.items())
    return "\n".join(lines) + "\n"


def _parameter(key: str, value: str) -> str:
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def _tensor(side: str, tensor: TensorInfo, more: str = "") -> str:
    kind, dims = tensor.datatype.replace("BYTES", "STRING"), [*tensor.shape[1:]] or [1]
    return f"{side} {{ name: {_quoted(tensor.name)} data_type: TYPE_{kind} dims: {dims}{more} }}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_text(fields: dict[str, Any]) -> str:
    from google.protobuf import json_format, text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    config = json_format.ParseDict(fields, ModelConfig())
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def _as_lines(labels: tuple[str, ...]) -> bytes:
    return "".join(" ".join(label.splitlines()) + "\n" for label in labels).encode()
