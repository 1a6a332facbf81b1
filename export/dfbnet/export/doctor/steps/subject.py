"""The bundle and the images that the cascade, the job and the server are all timed on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.jobs.end_to_end import evenly_mixed
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at
from dfbnet.export.doctor import workloads
from dfbnet.export.doctor.bundles import built_in_bundle
from dfbnet.export.doctor.report import Setup
from dfbnet.export.doctor.steps.context import StepContext
from dfbnet.export.target import ServingTarget

IMAGE_SIZE, IMAGE_COUNT = (1080, 1080), 100


@dataclass(frozen=True)
class Subject:
    # The caller closes the model.
    model: Model
    # Ordered so that any slice has about the same exit ratios as the whole.
    files: list[Path]
    pixels: list[Pixels]
    setup: Setup


def open_subject(
    context: StepContext,
    target: ServingTarget,
    threads: int | None = None,
    decode_on: DecodeOn = "cpu",
) -> Subject:
    """A bundle's thresholds apply only to its user's images. For others, a rate is imposed."""
    model = Model.load(
        context.bundle or built_in_bundle(target.precision),
        backend=target.backend,
        device=target.device,
        threads=threads,
        decode_on=decode_on,
    )
    try:
        manifest = model.bundle.manifest
        images = context.images(manifest.preprocessing, IMAGE_SIZE, IMAGE_COUNT)
        is_imposed = manifest.exits > 1 and not (context.bundle and context.data)
        # The first exit's gates decide an imposed rate, so the full model need not run.
        tried = leaving_at(0, manifest.exits) if is_imposed else model.thresholds
        pixels, gates, exits = list[Pixels](), list[float](), list[int]()
        for row in replace(model, decode_on="cpu").run_files(images.files, tried):
            row.answer()
            pixels.append(np.array(row.pixels))
            gates.append(row.gate)
            exits.append(len(row.scores) - 1)
        if is_imposed:
            model = replace(model, thresholds=_imposed(gates, manifest.exits))
            exits = [0 if gate > model.thresholds[0] else manifest.exits - 1 for gate in gates]
    except BaseException:
        model.close()
        raise
    setup = Setup(
        model=manifest.name if context.bundle else f"{workloads.MODEL} behind {workloads.BRANCH}",
        weights="own" if context.bundle else "random",
        photos=images.description,
        backend=model.backend,
        precision=manifest.precision,
        exit_ratios=tuple(np.bincount(exits, minlength=manifest.exits) / len(exits)),
        is_imposed=is_imposed,
    )
    files = cast(list[Path], evenly_mixed(images.files, np.array(exits)))
    return Subject(model, files, pixels, setup)


def _imposed(gates: list[float], exits: int) -> Thresholds:
    first = float(np.quantile(gates, 1 - workloads.EARLY_EXIT_RATE))
    return (min(first, 1), *leaving_at(exits - 1, exits)[1:])
