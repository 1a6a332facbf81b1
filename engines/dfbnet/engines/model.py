"""A bundle running on a back end. `Classifier` and the server are both thin layers over this."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.backends.selection import DeviceChoice, open_chain
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate, Resizing
from dfbnet.engines.bundle.manifest import Graph
from dfbnet.engines.errors import ImageError, ThresholdError
from dfbnet.engines.images.decoder_pool import decode_files
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.prediction import Prediction, prediction_from
from dfbnet.engines.runtime.chain import Chain, ImageRow
from dfbnet.engines.runtime.thresholds import (
    Thresholds,
    ThresholdsLike,
    leaving_at,
    resolve_thresholds,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    bundle: Bundle
    backend: str
    chain: Chain
    main_only: bool
    # One per exit, also under `main_only`, where they say "never leave early, never fuse".
    thresholds: Thresholds
    # For the files that it reads itself.
    resizing: Resizing

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        backend: str = "auto",
        device: DeviceChoice = None,
        threads: int | None = None,
        thresholds: ThresholdsLike = None,
        main_only: bool = False,
        resizing: Resizing | None = None,
    ) -> Self:
        bundle = Bundle.open(folder)
        manifest = bundle.manifest
        defaults = resolve_thresholds(thresholds, manifest.thresholds)
        if main_only:
            if thresholds is not None:
                raise ThresholdError("the main stream alone takes no thresholds")
            defaults = leaving_at(manifest.exits - 1, manifest.exits)
        elif manifest.certificate and defaults != manifest.thresholds:
            log.warning("The certificate of %s does not cover these thresholds", manifest.name)
        name, chain = open_chain(bundle, _graphs(bundle, main_only), backend, device, threads)
        model = cls(
            bundle, name, chain, main_only, defaults, resizing or manifest.resizing("exact")
        )
        if manifest.certificate and manifest.certificate.segments != model.segment_hashes:
            log.warning("The certificate of %s is for another device's int8 graphs", manifest.name)
        elif model.certificate and (proved_with := model.certificate.backend) not in (None, name):
            log.warning(
                "The certificate of %s was proved with %s, and %s rounds otherwise; "
                "`dfbnet calibrate` proves it here",
                *(manifest.name, proved_with, name),
            )
        return model

    def load_main_stream(self) -> Self:
        """The baseline: the main stream alone, on the same back end, device and threads."""
        exits = self.bundle.manifest.exits
        alone = replace(self, main_only=True, thresholds=leaving_at(exits - 1, exits))
        return alone.copy_on("cpu" if self.gpu is None else self.gpu)

    def copy_on(self, device: DeviceChoice) -> Self:
        """The same model with a chain of its own, on the same back end."""
        own = self.chain.workspace.device
        threads = own.threads if isinstance(own, HostDevice) else None
        graphs = _graphs(self.bundle, self.main_only)
        _, chain = open_chain(self.bundle, graphs, self.backend, device, threads)
        return replace(self, chain=chain)

    @property
    def gpu(self) -> int | None:
        return self.chain.workspace.device.gpu

    @property
    def segment_hashes(self) -> tuple[str, ...]:
        return self.bundle.manifest.segment_hashes(self.gpu is None)

    @property
    def certificate(self) -> Certificate | None:
        found = self.bundle.manifest.certificate
        if found is None or found.segments != self.segment_hashes:
            return None
        return found if found.thresholds == self.thresholds else None

    @property
    def device(self) -> str:
        return self.chain.workspace.device.name

    def resolve(self, thresholds: ThresholdsLike) -> Thresholds:
        """The thresholds for a row of this model's chain."""
        resolved = resolve_thresholds(thresholds, self.thresholds)
        # Checked and then set aside, so that one client can talk to both arms of an A/B test.
        return (0.0,) if self.main_only else resolved

    def run_files(self, paths: Sequence[Path], thresholds: Thresholds) -> Iterator[ImageRow]:
        """A finished row per file, in order. That of an unreadable file holds the error."""
        recipe, resize = self.bundle.manifest.preprocessing, RESIZERS[self.resizing]
        for decoded in decode_files(paths, recipe, resize):
            pixels = [item for item in decoded if not isinstance(item, ImageError)]
            rows = iter(self.chain.complete(pixels, [thresholds] * len(pixels)))
            for item in decoded:
                yield ImageRow.failed(item) if isinstance(item, ImageError) else next(rows)

    def predict(self, row: ImageRow) -> Prediction:
        """The answer of a finished row."""
        # Under `main_only` the chain has one segment, which stands for the last exit.
        exit_number = len(self.thresholds if self.main_only else row.scores)
        return prediction_from(
            self.bundle.manifest,
            self.chain.task,
            row.answer(),
            row.top,
            exit_number,
            row.fused,
            self.thresholds if self.main_only else row.thresholds,
        )


def _graphs(bundle: Bundle, main_only: bool) -> Sequence[Graph]:
    return (bundle.manifest.main_stream,) if main_only else bundle.manifest.segments
