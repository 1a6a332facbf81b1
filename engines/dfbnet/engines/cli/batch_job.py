"""`dfbnet classify --out`. Ray is imported only for `--ray`."""

import gc
import signal
import sys
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from typer import Context

from dfbnet.engines.backends.selection import DeviceChoice, check_backend_name
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.cli.options import bundled_model, load_model
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError, missing_extra
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.jobs.destination import Destination
from dfbnet.engines.jobs.job import run_job
from dfbnet.engines.jobs.labeller import LabelSettings
from dfbnet.engines.jobs.local_labeller import LocalLabeller
from dfbnet.engines.jobs.summary import Summary
from dfbnet.engines.jobs.tables import Layout, writer_for
from dfbnet.engines.model import default_thresholds
from dfbnet.engines.sources.listing import Source


def classify_into(
    out: str,
    sources: Sequence[Source],
    context: Context,
    folder: Path | None,
    devices: Sequence[DeviceChoice],
    options: dict[str, Any],
    settings: LabelSettings,
    on_ray: bool,
    is_fixed: bool,
) -> Summary:
    """`options` are for `Model.load`."""
    writer_for(out)
    (destination := Destination.at(out)).check()
    # Schedulers and clouds send it before a kill. As an exception, it lets the journal be saved.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if on_ray:
        _check_for_ray(devices, options["backend"])
        from dfbnet.engines.jobs.ray_labeller import RayLabeller

        bundle = Bundle.open(folder or bundled_model(context, devices[0]))
        thresholds = default_thresholds(
            bundle.manifest, options["thresholds"], options["main_only"]
        )
        labeller: RayLabeller | LocalLabeller = RayLabeller(
            bundle, options | {"device": devices[0]}, settings
        )
    else:
        # On a CPU the network is most of the work, and nothing else needs a core kept for it.
        threads = options["threads"] or max(1, usable_cores() // len(devices))
        model = load_model(context, folder, devices[0], **options | {"threads": threads})
        bundle, thresholds = model.bundle, model.thresholds
        labeller = LocalLabeller(model, devices[1:], settings)
    # Other thresholds give other answers, and so are another version.
    manifest = bundle.manifest.model_copy(update={"thresholds": thresholds})
    promise = Promise.of(bundle)
    # Keeps full garbage collections from walking every imported module.
    gc.freeze()
    with closing(labeller):
        layout = Layout(manifest, manifest.version, min(settings.top_k, len(manifest.labels)))
        if is_fixed and promise:
            return run_job(sources, destination, layout, labeller, is_outside_bound=True)
        return run_job(sources, destination, layout, labeller, promise)


def _check_for_ray(devices: Sequence[DeviceChoice], backend: str) -> None:
    if not all(map(find_spec, ("ray", "pyarrow", "pandas"))):
        raise missing_extra("--ray", "ray")
    if list(devices) not in ([None], ["cpu"]):
        raise DfbnetError("Ray gives each actor its GPU, so with --ray, --device takes only cpu")
    check_backend_name(backend)
