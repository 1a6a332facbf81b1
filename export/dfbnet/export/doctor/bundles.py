"""The bundles that the doctor checks and times. torch is imported only once an export starts."""

import hashlib
import logging
import tempfile
from contextlib import suppress
from pathlib import Path

from PIL import Image

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import cache_folder
from dfbnet.engines.bundle.manifest import FORMAT_VERSION, QUANTISED, Precision
from dfbnet.engines.errors import BundleError, writing
from dfbnet.export.doctor import workloads
from dfbnet.export.target import MAX_BATCH

log = logging.getLogger(__name__)

_INT8_IMAGES = 40
_MAX_BATCH = 8


def export_for_checks(precision: Precision, out: Path) -> None:
    from dfbnet.export.exporter import export_bundle
    from dfbnet.models.synthetic import synthetic_pixels, untrained_checkpoint
    from dfbnet.models.training.presets.catalogue import find_preset

    found = find_preset("cifar10")
    checkpoint = untrained_checkpoint(found.architecture, found.preprocessing)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        checkpoint.save(source := Path(scratch, "checkpoint.safetensors"))
        data = Path(scratch) if precision in QUANTISED else None
        if data:
            images = synthetic_pixels(_INT8_IMAGES, checkpoint.description.preprocessing)
            for number, pixels in enumerate(images.numpy()):
                with writing(path := data / f"{number}.png"):
                    Image.fromarray(pixels).save(path)
        # An untrained network is often torn between two classes, so int8 may change its answers.
        export_bundle(
            source, out, precision, data=data, max_batch=_MAX_BATCH, device="cpu", min_agreement=0
        )


def built_in_bundle(precision: Precision) -> Path:
    """A bundle with random weights, cached so that a later step spends its time on timing."""
    design = workloads.MODEL, workloads.BRANCH, workloads.PREPROCESSING, FORMAT_VERSION
    key = hashlib.sha256(repr(design).encode()).hexdigest()[:12]
    out = cache_folder() / "doctor" / f"{precision}-{key}"
    with suppress(BundleError):
        return Bundle.open(out).folder

    from dfbnet.export.doctor.networks import random_checkpoint
    from dfbnet.export.exporter import export_bundle

    log.info("Exporting a bundle with random weights. If the time runs out, run the step again")
    # Tracing is half of the work, so it is cached, like each engine, for a step that is run again.
    if not (source := out.with_name(f"{key}.safetensors")).exists():
        random_checkpoint(workloads.MODEL, workloads.BRANCH).save(source)
    return export_bundle(source, out, precision, max_batch=MAX_BATCH, device="cpu").bundle.folder
