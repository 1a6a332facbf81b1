"""`--as onnx`: the cascade as one file, a drop-in replacement for the user's own."""

import json
import logging
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import require_writable
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.bundle.onnx_signature import OnnxSignature
from dfbnet.engines.errors import DfbnetError, writing
from dfbnet.export.packaging.cascade_graph import PRODUCER, cascade_model
from dfbnet.export.packaging.onnx_check import check_against_bundle
from dfbnet.models.tracing.onnx_graph import MAX_FILE_BYTES

log = logging.getLogger(__name__)

_METADATA = ("name", "labels", "preprocessing", "task", "thresholds", "precision", "certificate")


def write_onnx(
    bundle: Bundle, out: Path, signature: OnnxSignature, takes_thresholds: bool = False
) -> list[Path]:
    """Returns the files. If this fails, or is killed, what was at `out` is intact."""
    # The other int8 graphs are TensorRT's.
    segments = tuple(
        graph.model_copy(update={"file": graph.file_for(on_cpu=True), "cpu_file": None})
        for graph in bundle.manifest.segments
    )
    chosen = Bundle(bundle.folder, bundle.manifest.model_copy(update={"segments": segments}))
    files = (file for graph in segments for file in (graph.file, graph.weights_file) if file)
    size = sum(bundle.path(file).stat().st_size for file in files)
    # Named for its version, so that it never overwrites the weights of the file in service.
    weights = f"{out.name}.{chosen.manifest.version}.data" if size > MAX_FILE_BYTES else None

    require_writable(out)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=out.parent) as folder:
        staged = Path(folder, out.name)
        log.info("Checking the package against the bundle")
        # Only the input lets every exit be checked. The file without it is then checked too.
        for with_input in (True,) if takes_thresholds else (True, False):
            model = cascade_model(chosen, signature, with_input)
            model.metadata_props.update(signature.metadata | _metadata(bundle.manifest))
            with writing(out):
                ir.save(model, staged, "protobuf", external_data=weights)
            del model
            check_against_bundle(staged, chosen, signature, with_input)
        names = [name for name in (weights, out.name) if name]
        return [Path(folder, name).replace(out.with_name(name)) for name in names][::-1]


def require_free(out: Path) -> None:
    """The file at `out` may be the only copy of the user's model."""
    if out.is_dir():
        raise DfbnetError(f"{out} is a folder; --as onnx writes a file, such as cascade.onnx")
    if out.exists():
        ours = onnx.ModelProto(producer_name=PRODUCER).SerializeToString()
        with out.open("rb") as file:
            # The producer comes second, after the two bytes of the IR version.
            if not file.read(64)[2:].startswith(ours):
                raise DfbnetError(
                    f"{out} was not written by dfbnet; move it away, or choose another --out"
                )


def _metadata(manifest: Manifest) -> dict[str, str]:
    """Each value is JSON, as the manifest has it."""
    stored = manifest.model_dump(mode="json") | {"task": manifest.task.model_dump(mode="json")}
    if not manifest.certificate_for(on_cpu=True):
        stored["certificate"] = None
    fields = {name: stored[name] for name in _METADATA} | {"version": manifest.version}
    return {f"dfbnet.{name}": json.dumps(value) for name, value in fields.items()}
