"""The built-in CIFAR-10 model, exported once into the user's cache folder."""

import logging
import os
from multiprocessing.connection import Connection
from pathlib import Path

from filelock import FileLock

from dfbnet.engines.backends.selection import DeviceChoice, no_gpu_reason
from dfbnet.engines.bundle.bundle import MANIFEST, Bundle
from dfbnet.engines.bundle.files import cache_folder, sha256_of
from dfbnet.engines.bundle.manifest import FORMAT_VERSION, Precision
from dfbnet.engines.child_process import ChildError, ChildProcess, reply
from dfbnet.engines.errors import BundleError
from dfbnet.models import BUNDLED_CHECKPOINT

log = logging.getLogger(__name__)


def default_precision(device: DeviceChoice = None) -> Precision:
    return "fp32" if device == "cpu" or no_gpu_reason(device or 0) else "fp16"


def default_bundle(device: DeviceChoice = None) -> Path:
    """The folder of the built-in model, in the precision that suits the device."""
    precision = default_precision(device)
    key = f"{sha256_of(BUNDLED_CHECKPOINT)[:16]}-{precision}-v{FORMAT_VERSION}"
    folder = cache_folder() / "bundles" / key
    if not _is_intact(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_intact(folder):
                log.info("Exporting the built-in model to %s; later starts skip this", folder)
                _export(folder, precision)
    return folder


def _is_intact(folder: Path) -> bool:
    try:
        Bundle.open(folder)
    except BundleError:
        return False
    return True


def _export(folder: Path, precision: Precision) -> None:
    # Whatever is there is a damaged copy of our own, so it need not be recognisable.
    (folder / MANIFEST).unlink(missing_ok=True)
    # In a child process, or a server would carry PyTorch for the rest of its life.
    with ChildProcess(_run_quietly, arguments=(folder, precision), single_threaded=False) as child:
        try:
            child.receive()
        except ChildError as error:
            raise BundleError(f"the built-in model could not be exported: {error}") from None


def _run_quietly(link: Connection, folder: Path, precision: Precision) -> None:
    def export() -> None:
        from dfbnet.export.exporter import export_bundle

        # Engines are left to the back end that the caller is about to choose.
        export_bundle(BUNDLED_CHECKPOINT, folder, precision, device="cpu")

    # The exporter's warnings are of no use here, and would break a log in JSON.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    reply(link, export)
