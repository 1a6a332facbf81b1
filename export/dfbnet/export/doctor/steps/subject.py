"""The bundle and the images that the cascade, the job and the server are all timed on."""

from collections.abc import Sequence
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
            thresholds, exits = imposed([gates], [workloads.EARLY_EXIT_RATE], manifest.exits)
            model = replace(model, thresholds=thresholds)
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


def imposed(
    gates: Sequence[Sequence[float]], shares: Sequence[float], count: int
) -> tuple[Thresholds, list[int]]:
    """Thresholds at which the first of `count` exits answer these shares, and each image's exit.

    `gates` has every image's gate at each of those exits. The other early exits are closed.
    """
    last = count - 1
    thresholds, exits = [*leaving_at(last, count)], np.full(len(gates[0]), last)
    for index, (own, share) in enumerate(zip(np.array(gates), shares, strict=True)):
        is_left = exits == last
        thresholds[index] = min(float(np.quantile(own[is_left], 1 - share / is_left.mean())), 1)
        exits[is_left & (own > thresholds[index])] = index
    return tuple(thresholds), exits.tolist()
