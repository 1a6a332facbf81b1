"""A checkpoint to a bundle that has been run, and found to match PyTorch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from dfbnet.engines.backends.devices.discovery import find_card, open_driver
from dfbnet.engines.backends.selection import DeviceChoice, candidates, open_chain
from dfbnet.engines.backends.tensorrt.library import NotInstalledError, import_tensorrt
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import (
    MAIN_STREAM_PRECISION,
    QUANTISED,
    TOLERANCES,
    Graph,
    Manifest,
    Precision,
    TensorSpec,
)
from dfbnet.engines.errors import BackendError, DfbnetError
from dfbnet.engines.runtime.probes import Probes
from dfbnet.export.graphs import check_graph, to_onnx
from dfbnet.export.int8.quantise import MIN_AGREEMENT, Quantised, quantise
from dfbnet.export.int8.sample import Int8Sample
from dfbnet.export.staging import publish, staging_folder, store
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.networks.network import BranchyNetwork
from dfbnet.models.segments import Segment, cut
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
    source: Path,
    out: Path,
    precision: Precision,
    *,
    data: Path | Sequence[Path] | None = None,
    max_batch: int = 32,
    name: str | None = None,
    backend: str = "auto",
    device: DeviceChoice = None,
    min_agreement: float = MIN_AGREEMENT,
) -> Exported:
    """If this fails, or is killed, a bundle that was at `out` is still whole."""
    if (precision in QUANTISED) != (data is not None):
        raise DfbnetError("int8 needs --data, images to set its ranges; fp32 and fp16 take none")
    backend, device = _trial_run(backend, device)
    checkpoint = Checkpoint.load(source)
    card = checkpoint.description
    sample = (
        None if data is None else Int8Sample.of(data, card.preprocessing, bool(card.int8_exits))
    )
    if card.int8_exits and sample is None:
        log.warning("Its exits were chosen for int8 branches, and save less in %s", precision)
    # int8 graphs are made from checked ones, in which what is to be quantised is fp32.
    floats = MAIN_STREAM_PRECISION.get(precision, "fp32" if precision == "int8" else precision)
    branches: Precision = "fp32" if precision in QUANTISED else precision
    with staging_folder(out) as folder, torch.no_grad():
        pixels = synthetic_pixels(PROBE_COUNT, card.preprocessing)
        writer = _GraphWriter(folder, checkpoint.network, pixels, floats, branches, max_batch)
        manifest = Manifest(
            name=name or card.name,
            labels=card.labels,
            aliases=card.aliases,
            preprocessing=card.preprocessing,
            thresholds=card.thresholds,
            precision=floats,
            tolerance=TOLERANCES[floats],
            max_batch=max_batch,
            checkpoint=store(folder, "checkpoint", ".safetensors", source.read_bytes()),
            probes=store(folder, "probes", ".safetensors", writer.probes().to_bytes()),
            segments=tuple(map(writer.segment, range(card.exits))),
            main_stream=writer.main_stream(),
        )
        del writer, checkpoint
        staged, quantised = Bundle(folder, manifest), None
        if sample is not None:
            # Exits that were chosen in int8 have been judged on far more images than these.
            chosen = () if precision == "int8" else card.int8_exits
            quantised = quantise(staged, sample, precision, 0 if chosen else min_agreement, chosen)
            staged = Bundle(folder, quantised.manifest)
        for graphs in (staged.manifest.segments, (staged.manifest.main_stream,)):
            open_chain(staged, graphs, backend, device, threads=None)[1].close()
        return Exported(publish(staged, out), backend, quantised)


def _trial_run(backend: str, device: DeviceChoice) -> tuple[str, DeviceChoice]:
    """Where to run the new bundle. Running it with TensorRT is what builds its engines."""
    best, gpu = candidates(backend, device)[0]
    if backend == "auto" and gpu is not None:
        try:
            import_tensorrt(find_card(open_driver(), gpu))
        except BackendError as error:
            if not isinstance(error, NotInstalledError):
                log.warning("No engines are built: %s", error)
            return "onnxruntime", "cpu"
    return best, "cpu" if gpu is None else gpu


class _GraphWriter:
    def __init__(
        self,
        folder: Path,
        network: BranchyNetwork,
        pixels: Tensor,
        precision: Precision,
        branch_precision: Precision,
        max_batch: int,
    ) -> None:
        self._folder = folder
        self._precision = precision
        self._batches = sorted({1, min(3, max_batch), max_batch})
        self._segments, self._main_stream = cut(network, precision, branch_precision)
        # The reference is the network as it was trained: uncut, unfolded, in fp32.
        self._scores = torch.stack(network(pixels)).softmax(dim=2)
        self._inputs = [pixels]
        features = network.normalise(pixels)
        for stage in list(network.stages)[:-1]:
            features = stage(features)
            self._inputs.append(features)

    def probes(self) -> Probes:
        return Probes(self._inputs[0].numpy(), self._scores.numpy())

    def segment(self, index: int) -> Graph:
        return self._write(f"segment-{index + 1}", self._segments[index], index, index)

    def main_stream(self) -> Graph:
        return self._write("main-stream", self._main_stream, 0, len(self._segments) - 1)

    def _write(self, role: str, module: Segment, first_stage: int, last_stage: int) -> Graph:
        log.info("Exporting %s", role)
        source, reference = self._input_spec(first_stage), self._inputs[first_stage]
        features = self._input_spec(last_stage + 1) if module.forks else None
        scores = TensorSpec(name="scores", dtype="float32", shape=self._scores.shape[2:])
        expected = [self._inputs[last_stage + 1]] if features else []
        expected.append(self._scores[last_stage])

        example = reference.to(getattr(torch, source.dtype)).contiguous()
        outputs = [spec.name for spec in (features, scores) if spec]
        file = store(self._folder, role, ".onnx", to_onnx(module, example, source.name, outputs))
        with FlopCounterMode(display=False) as counter:
            module(example[:1])
        work = counter.get_total_flops() // 2
        graph = Graph(file=file, input=source, features=features, scores=scores, multiply_adds=work)
        tolerance = TOLERANCES[self._precision]
        check_graph(self._folder / file.name, graph, reference, expected, self._batches, tolerance)
        return graph

    def _input_spec(self, stage: int) -> TensorSpec:
        shape = self._inputs[stage].shape[1:]
        if stage == 0:
            return TensorSpec(name="pixels", dtype="uint8", shape=shape)
        half = self._precision == "fp16"
        return TensorSpec(
            name=f"features_{stage}", dtype="float16" if half else "float32", shape=shape
        )
