"""For latency.py: the paper's network, untrained, with the paper's exit ratios imposed."""

import tempfile
from pathlib import Path

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.bundle import MANIFEST
from dfbnet.engines.bundle.files import cache_folder
from dfbnet.engines.evaluation.full_queue import imposed_exits
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.thresholds import leaving_at
from dfbnet.export.bundled_model import default_precision
from support.breakdown import ImageWithThresholds

# From the paper's CIFAR-10 row with thresholds 0.99, 0.975 and 0.75. Fusion costs what exit 3 does.
EXIT_RATIOS = (0.8003, 0.1153, 0.0844)
LABEL = (
    "paper-cifar10 with random weights. The paper's exit ratios (80%, 12%, 8%) are imposed, "
    "so this shows times and no accuracy"
)
_JOBS = 96


def paper_bundle(device: DeviceChoice) -> Path:
    from dfbnet.export.exporter import export_bundle
    from dfbnet.models.synthetic import untrained_checkpoint
    from dfbnet.models.training.presets.catalogue import PRESETS

    precision, preset = default_precision(device), PRESETS["paper-cifar10"]
    folder = cache_folder() / "bundles" / f"paper-topology-{precision}"
    if not (folder / MANIFEST).exists():
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = Path(scratch, "checkpoint.safetensors")
            untrained_checkpoint(preset.architecture, preset.preprocessing).save(checkpoint)
            export_bundle(checkpoint, folder, precision, name=preset.name, device=device)
    return folder


def imposed_jobs(pixels: Pixels) -> list[ImageWithThresholds]:
    exits = imposed_exits(EXIT_RATIOS, _JOBS)
    return [(pixels, leaving_at(index, len(EXIT_RATIOS))) for index in exits]
