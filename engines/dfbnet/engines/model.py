"""A bundle running on a back end. `Classifier` and the server are both thin layers over this."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from dfbnet.engines.backends.decoding.selection import add_decoder, check_decode_on
from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.backends.selection import DeviceChoice, open_chain
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate, Resizing
from dfbnet.engines.bundle.manifest import Graph, Manifest
from dfbnet.engines.errors import ThresholdError
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.images.resizing import import_opencv, is_opencv
from dfbnet.engines.prediction import Prediction, prediction_from
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.image_stream import ImageStream, Input
from dfbnet.engines.runtime.row import ImageRow, Routing
from dfbnet.engines.runtime.thresholds import (
    Thresholds,
    ThresholdsLike,
    leaving_at,
    resolve_thresholds,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """Close it, or use it in a `with` block, to free its chain's memory."""

    bundle: Bundle
    backend: str
    chain: Chain
    main_only: bool
    # One per exit, also under `main_only`, where they say "never leave early, never fuse".
    thresholds: Thresholds
    # For the files that `run_files` decodes.
    resizing: Resizing
    # "cpu" also where a GPU's decoder was wanted, and cannot be used.
    decode_on: DecodeOn = "cpu"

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
        decode_on: DecodeOn = "cpu",
    ) -> Self:
        check_decode_on(decode_on)
        bundle = Bundle.open(folder)
        manifest = bundle.manifest
        defaults = default_thresholds(manifest, thresholds, main_only)
        if not main_only and manifest.certificate and defaults != manifest.thresholds:
            log.warning("The certificate of %s does not cover these thresholds", manifest.name)
        if is_opencv(manifest.preprocessing.interpolation):
            # Before any decoder runs: cv2 edits sys.path as it loads, which a child would inherit.
            import_opencv()
        name, chain = open_chain(bundle, _graphs(bundle, main_only), backend, device, threads)
        model = cls(
            bundle, name, chain, main_only, defaults, resizing or manifest.resizing("exact")
        )
        if manifest.certificate and manifest.certificate.segments != model.segment_hashes:
            log.warning("The certificate of %s is for another device's int8 graphs", manifest.name)
        elif model.certificate and (proved_with := model.certificate.backend) not in (None, name):
            # Only a warning: the probes hold both to the same scores, and audits run on this one.
            log.warning(
                "The certificate of %s was proved with %s, and %s rounds differently. An error "
                "budget still holds its bound; `dfbnet calibrate` proves it here",
                *(manifest.name, proved_with, name),
            )
        return model._with_decoder(decode_on, manifest.certificate)

    def close(self) -> None:
        self.chain.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def for_gpu_proof(self, decode_on: DecodeOn) -> Self | None:
        """The same chain, with every JPEG decoded on its GPU. None if the GPU cannot decode."""
        model = self._with_decoder(decode_on)
        return None if model.decode_on == "cpu" else replace(model, decode_on="gpu")

    def load_full_model(self, decode_on: DecodeOn = "cpu") -> Self:
        """The baseline: the full model alone, on the same back end, device and threads."""
        exits = self.bundle.manifest.exits
        alone = replace(self, main_only=True, thresholds=leaving_at(exits - 1, exits))
        return replace(alone, decode_on=decode_on).copy_on("cpu" if self.gpu is None else self.gpu)

    def copy_on(self, device: DeviceChoice) -> Self:
        """The same model with a chain of its own, on the same back end."""
        own = self.chain.workspace.device
        threads = own.threads if isinstance(own, HostDevice) else None
        graphs = _graphs(self.bundle, self.main_only)
        _, chain = open_chain(self.bundle, graphs, self.backend, device, threads)
        # If this GPU's decoder fails its probes, its JPEGs are declined, and so go to the CPU.
        replace(self, chain=chain)._with_decoder(self.decode_on)
        return replace(self, chain=chain)

    def _with_decoder(self, decode_on: DecodeOn, certificate: Certificate | None = None) -> Self:
        """Closes the chain on failure."""
        preprocessing = self.bundle.manifest.preprocessing
        try:
            return replace(
                self, decode_on=add_decoder(self.chain, preprocessing, decode_on, certificate)
            )
        except BaseException:
            self.close()
            raise

    @property
    def gpu(self) -> int | None:
        return self.chain.workspace.device.gpu

    @property
    def segment_hashes(self) -> tuple[str, ...]:
        return self.bundle.manifest.segment_hashes(self.gpu is None)

    @property
    def certificate(self) -> Certificate | None:
        found = self.bundle.manifest.certificate_for(self.gpu is None)
        return found if found and found.thresholds == self.thresholds else None

    @property
    def device(self) -> str:
        return self.chain.workspace.device.name

    def resolve(self, thresholds: ThresholdsLike) -> Thresholds:
        """The thresholds for a row of this model's chain."""
        resolved = resolve_thresholds(thresholds, self.thresholds)
        # Checked and then ignored, so that one client can talk to both arms of an A/B test.
        return (0.0,) if self.main_only else resolved

    def run_files(self, images: Iterable[Input], routing: Routing) -> Iterator[ImageRow]:
        """A finished row per image, in order. An unreadable image's row holds the error.

        A row's pixels are valid until the next row is asked for.
        """
        preprocessing = self.bundle.manifest.preprocessing
        with ImageStream(
            [self.chain], preprocessing, self.resizing, decode_on=self.decode_on
        ) as stream:
            for rows in stream.run(enumerate(images), routing):
                yield from (row for _, row in rows)

    def exit_number(self, row: ImageRow) -> int:
        # Under `main_only` the chain has one segment, which stands for the last exit.
        return len(self.thresholds if self.main_only else row.scores)

    def predict(self, row: ImageRow, has_budget: bool = False) -> Prediction:
        """The answer of a finished row."""
        return prediction_from(
            self.bundle.manifest,
            self.chain.task,
            row.answer(),
            row.top,
            row.gate,
            self.exit_number(row),
            row.fused,
            self.thresholds if self.main_only else row.thresholds,
            outside_bound=has_budget and row.on_answer is None,
        )


def default_thresholds(manifest: Manifest, given: ThresholdsLike, main_only: bool) -> Thresholds:
    if not main_only:
        return resolve_thresholds(given, manifest.thresholds)
    if given is not None:
        raise ThresholdError("the full model alone takes no thresholds")
    return leaving_at(manifest.exits - 1, manifest.exits)


def _graphs(bundle: Bundle, main_only: bool) -> Sequence[Graph]:
    return (bundle.manifest.main_stream,) if main_only else bundle.manifest.segments
