"""Exports the bundles that the doctor runs. torch is imported only once that starts."""

import tempfile
from pathlib import Path

from PIL import Image

from dfbnet.engines.bundle.manifest import QUANTISED, Precision

_INT8_IMAGES = 40


def export_for_checks(network: str, precision: Precision, max_batch: int, out: Path) -> None:
    from dfbnet.export.doctor.networks import build_checkpoint
    from dfbnet.export.exporter import export_bundle
    from dfbnet.models.synthetic import synthetic_pixels

    checkpoint = build_checkpoint(network)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        checkpoint.save(source := Path(scratch, "checkpoint.safetensors"))
        data = Path(scratch) if precision in QUANTISED else None
        if data:
            images = synthetic_pixels(_INT8_IMAGES, checkpoint.description.preprocessing)
            for number, pixels in enumerate(images.numpy()):
                Image.fromarray(pixels).save(data / f"{number}.png")
        # An untrained network is often torn between two classes, so int8 may change its answers.
        export_bundle(
            source, out, precision, data=data, max_batch=max_batch, device="cpu", min_agreement=0
        )
