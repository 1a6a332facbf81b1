"""Exports a checkpoint as a bundle, which is run and compared with PyTorch first."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import (
    FULL_MODEL_PRECISION,
    QUANTISED,
    TOLERANCES,
    Graph,
    Manifest,
    Precision,
)
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.sources.listing import SourceName
from dfbnet.export.first_run import places_to_run, run_once
from dfbnet.export.graph_writer import GraphWriter
from dfbnet.export.int8.quantise import MIN_AGREEMENT, FloatGraphs, Quantised, quantise
from dfbnet.export.int8.sample import Int8Sample
from dfbnet.export.staging import publish, staging_folder, store
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.synthetic import synthetic_pixels

log = logging.getLogger(__name__)

PROBE_COUNT = 8


@dataclass(frozen=True)
class Exported:
    bundle: Bundle
    # The back end that ran the bundle before it was published.
    backend: str
    quantised: Quantised | None


def export_bundle(
    checkpoint_file: Path,
    out: Path,
    precision: Precision,
    *,
    data: SourceName | Sequence[ImageFile] | None = None,
    max_batch: int = 32,
    name: str | None = None,
    backend: str = "auto",
    device: DeviceChoice = None,
    min_agreement: float = MIN_AGREEMENT,
) -> Exported:
    """If this fails, or is killed, a bundle that was at `out` is still intact."""
    if (precision in QUANTISED) != (data is not None):
        raise DfbnetError("int8 needs --data, images to set its ranges; fp32 and fp16 take none")
    places = places_to_run(backend, device, precision)
    checkpoint = Checkpoint.load(checkpoint_file)
    metadata = checkpoint.description
    if precision == "int8" and metadata.task.is_raw:
        raise DfbnetError(
            "in int8 the full model would not give its own raw outputs; use int8-branches or fp16"
        )
    sample = (
        None
        if data is None
        else Int8Sample.of(data, metadata.preprocessing, bool(metadata.int8_exits))
    )
    if metadata.int8_exits and sample is None:
        log.warning("These exits were chosen for int8, and save less in %s", precision)
    floats = FULL_MODEL_PRECISION.get(precision, "fp32" if precision == "int8" else precision)
    with staging_folder(out) as folder, torch.no_grad():
        pixels = synthetic_pixels(PROBE_COUNT, metadata.preprocessing)
        writer = GraphWriter(
            folder, checkpoint.network, task_of(metadata), pixels, floats, max_batch
        )
        segments = tuple(map(writer.write, range(metadata.exits)))
        manifest = Manifest(
            name=name or metadata.name,
            labels=metadata.labels,
            aliases=metadata.aliases,
            preprocessing=metadata.preprocessing,
            task=metadata.task,
            gate=metadata.gate,
            thresholds=metadata.thresholds,
            onnx_signature=metadata.onnx_signature,
            precision=floats,
            tolerance=TOLERANCES[floats],
            max_batch=max_batch,
            checkpoint=store(folder, "checkpoint", ".safetensors", checkpoint_file.read_bytes()),
            probes=store(folder, "probes", ".safetensors", writer.probes().to_bytes()),
            segments=segments,
            main_stream=writer.write_full_model(segments),
            main_stream_id=checkpoint.main_stream_id(),
        )
        # Exits that were chosen in int8 have been evaluated on far more images than these.
        chosen = () if precision == "int8" else metadata.int8_exits
        originals = _float_graphs(writer, manifest, precision, chosen)
        del writer, checkpoint
        staged, quantised = Bundle(folder, manifest), None
        if sample is not None:
            quantised = quantise(
                staged, originals, sample, precision, 0 if chosen else min_agreement
            )
            staged = Bundle(folder, quantised.manifest)
        ran_with = run_once(staged, places)
        return Exported(publish(staged, out), ran_with, quantised)


def _float_graphs(
    writer: GraphWriter, manifest: Manifest, precision: Precision, only_exits: Sequence[int]
) -> dict[Graph, FloatGraphs]:
    """For each graph that is to be quantised, the checked graphs to make it from."""
    graphs: dict[int | None, Graph] = {}
    if precision == "int8":
        graphs = {**dict(enumerate(manifest.segments)), None: manifest.main_stream}
    elif precision in QUANTISED:
        numbers = only_exits or range(1, manifest.exits)
        graphs = {number - 1: manifest.segments[number - 1] for number in numbers}

    def computing_in(own: Precision, index: int | None) -> Graph:
        if own == manifest.precision:
            return graphs[index]
        try:
            return writer.write(index, own, own if precision == "int8" else None)
        except DfbnetError as error:
            if own == "fp32":
                raise
            log.warning("On a GPU, what is not in int8 stays in fp32, since in fp16 %s", error)
            return graphs[index]

    return {
        graph: FloatGraphs(computing_in("fp16", index).file, computing_in("fp32", index).file)
        for index, graph in graphs.items()
    }
