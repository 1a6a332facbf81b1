"""`--like`: the signature of an ONNX file that the bundle does not record."""

from dataclasses import replace
from pathlib import Path

import torch

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import TOLERANCES
from dfbnet.engines.bundle.onnx_signature import OnnxSignature
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.normalised import normalise
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.task import gaps_from
from dfbnet.export.optimizer.task_choice import TaskOptions
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.onnx_files import load_onnx
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest
from dfbnet.models.loaders.raw_outputs import RawRequest


@torch.no_grad()
def signature_of(path: Path, bundle: Bundle) -> OnnxSignature:
    """The file must be the bundle's full model, or a package would change what its callers get."""
    manifest, probes = bundle.manifest, Probes.read(bundle)
    output = manifest.onnx_signature.output_name if manifest.onnx_signature else None
    request = ModelRequest(str(path), preprocessing=PreprocessingOptions.of(manifest.preprocessing))
    # A bundle's names may be labels, as a rule's may.
    own = manifest.onnx_signature.outputs if manifest.onnx_signature else manifest.task.outputs
    is_raw, raw = manifest.task.is_raw, RawRequest(frozenset(item.name for item in own))
    model = load_onnx(replace(request, output=raw) if is_raw else request)
    if not is_raw and model.onnx_signature and output in model.onnx_signature.other_outputs:
        model = load_onnx(replace(request, output=output))
    try:
        task_options = TaskOptions(top_label=manifest.task.has_sigmoids, raw=is_raw)
        teacher = Teacher(model, None, None if is_raw else manifest.labels, task_options)
        if teacher.classes != manifest.score_count:
            raise DfbnetError(f"it gives {teacher.classes} numbers, not {manifest.score_count}")
    except DfbnetError as error:
        raise DfbnetError(f"{path} is not the model of {bundle.folder}: {error}") from error
    images = normalise(probes.pixels, manifest.preprocessing, channels_last=False)
    scores = teacher.task.scores(teacher.network(torch.from_numpy(images))).numpy()
    if not (gap := gaps_from(scores, probes.scores[-1], manifest.task).max()) <= TOLERANCES["fp16"]:
        raise DfbnetError(
            f"{path} is not the model of {bundle.folder}, or takes images that are normalised "
            f"differently: its scores are up to {gap:.2g} away from the full model's"
        )
    assert teacher.metadata.onnx_signature is not None
    return teacher.metadata.onnx_signature
