"""The model inside a bundle: its full model, without the exits that it has now."""

from pathlib import Path

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.loaders.pretrained import ModelRequest, Pretrained


def load_bundle(request: ModelRequest) -> Pretrained:
    manifest = (bundle := Bundle.open(Path(request.name))).manifest
    return Pretrained(
        manifest.name,
        Checkpoint.load(bundle.path(manifest.checkpoint)).full_model(),
        request.preprocessing.over(**dict(manifest.preprocessing)),
        manifest.labels,
        activations=("sigmoid" if manifest.task.has_sigmoids else "softmax",),
        manifest=manifest,
        onnx_signature=manifest.onnx_signature,
    )
