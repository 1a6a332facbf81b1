"""The model inside a bundle: its full model, without the exits that it has now."""

from pathlib import Path

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.errors import DfbnetError
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.loaders.pretrained import ModelRequest, Pretrained
from dfbnet.models.loaders.raw_outputs import RawChoice, RawRequest


def load_bundle(request: ModelRequest) -> Pretrained:
    manifest = (bundle := Bundle.open(Path(request.name))).manifest
    task = manifest.task
    if isinstance(request.output, RawRequest) and not task.is_raw:
        raise DfbnetError(
            f"{request.name} is a classifier's bundle, which may not have its model's raw outputs; "
            "name the model itself"
        )
    return Pretrained(
        manifest.name,
        Checkpoint.load(bundle.path(manifest.checkpoint)).full_model(),
        request.preprocessing.over(**dict(manifest.preprocessing)),
        manifest.labels,
        activations=("none" if task.is_raw else "sigmoid" if task.has_sigmoids else "softmax",),
        manifest=manifest,
        onnx_signature=manifest.onnx_signature,
        raw=RawChoice(task.outputs) if task.is_raw else None,
    )
