"""The bundled CIFAR-10 model, exported once into the user's cache folder."""

import logging
from pathlib import Path

from filelock import FileLock

from dfbnet.engines.backends.selection import DeviceChoice, gpu_obstacle
from dfbnet.engines.bundle import Bundle
from dfbnet.engines.errors import BundleError
from dfbnet.engines.files import cache_folder, sha256_of
from dfbnet.engines.manifest import FORMAT_VERSION, Precision
from dfbnet.models import BUNDLED_CHECKPOINT

log = logging.getLogger(__name__)


def default_precision(device: DeviceChoice = None) -> Precision:
    return "fp32" if device == "cpu" or gpu_obstacle() else "fp16"


def default_bundle(device: DeviceChoice = None) -> Path:
    """The folder of the bundled model, in the precision that suits the device."""
    precision = default_precision(device)
    key = f"{sha256_of(BUNDLED_CHECKPOINT)[:16]}-{precision}-v{FORMAT_VERSION}"
    folder = cache_folder() / "bundles" / key
    if not _is_whole(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                log.info("Exporting the bundled model to %s; later starts skip this", folder)
                _export(folder, precision)
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        Bundle.open(folder)
    except BundleError:
        return False
    return True


def _export(folder: Path, precision: Precision) -> None:
    from dfbnet.export.exporter import export_bundle

    # Whatever is there is a damaged copy of our own, so it need not be recognisable.
    (folder / "manifest.json").unlink(missing_ok=True)
    # Engines are left to the back end that the caller is about to choose.
    export_bundle(BUNDLED_CHECKPOINT, folder, precision, device="cpu")
