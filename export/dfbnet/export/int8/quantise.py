"""fp32 graphs to INT8 ones with explicit Q/DQ nodes, calibrated and judged on a user's images."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime.quantization import QuantType, quantize_static

from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.card import Preprocessing
from dfbnet.engines.bundle.manifest import Graph, Manifest, Precision, StoredFile
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.decision import Scores
from dfbnet.engines.runtime.probes import Probes
from dfbnet.export.int8.trunk import insulate_trunk
from dfbnet.export.staging import store
from dfbnet.models.dataset import readable_images

log = logging.getLogger(__name__)

MIN_IMAGES, MAX_IMAGES = 20, 1000
MIN_AGREEMENT = 0.9
# Ranges settle on few images. The others are better spent on judging the result.
_MAX_FOR_RANGES = 200
_BATCH = 4


@dataclass(frozen=True)
class Quantised:
    manifest: Manifest
    # For each exit, the share of answers that are as in fp32: with the GPU's graphs, and the CPU's.
    agreements: list[tuple[float, float]]
    judged_on: int


def sample_images(folder: Path, preprocessing: Preprocessing) -> Pixels:
    paths = find_images(folder)
    shuffled = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))]
    chosen = [pixels for _, pixels in islice(readable_images(shuffled, preprocessing), MAX_IMAGES)]
    if len(chosen) < MIN_IMAGES:
        raise DfbnetError(
            f"int8 needs {MIN_IMAGES} readable images, and {folder} has {len(chosen)}"
        )
    return np.stack(chosen)


def quantise(
    exact: Bundle, pixels: Pixels, precision: Precision, min_agreement: float
) -> Quantised:
    """Replaces the graphs of a staged float bundle, or raises if too many answers would change."""
    manifest = exact.manifest
    ranging, judging = np.split(pixels, [min(_MAX_FOR_RANGES, len(pixels) // 2)])
    whole = precision == "int8"
    segments = [
        _quantise_graph(exact, graph, manifest.segments[:index], ranging, whole)
        for index, graph in enumerate(manifest.segments)
    ]
    main_stream = _quantise_graph(exact, manifest.main_stream, (), ranging, whole)

    log.info("Comparing with fp32 on %d other images", len(judging))
    expected = _scores(exact, manifest.segments, judging).argmax(axis=2)
    probes, shares, noise = Probes.read(exact), [], 0.0
    for on_cpu in (False, True):
        answers = _scores(exact, segments, judging, on_cpu).argmax(axis=2)
        shares.append((answers == expected).mean(axis=1).tolist())
        for graphs in (segments, [main_stream]):
            probed = _scores(exact, graphs, probes.pixels, on_cpu)
            noise = max(noise, float(np.abs(probed - probes.scores[-len(graphs) :]).max()))
    agreements = list(zip(*shares, strict=True))
    for number, pair in enumerate(agreements, start=1):
        if min(pair) < min_agreement:
            advice = "int8-branches or fp16" if whole and number == manifest.exits else "fp16"
            raise DfbnetError(
                f"in int8, exit {number} gives fp32's answer for {min(pair):.1%} of the images, "
                f"and {min_agreement:.0%} is the least that is accepted; use {advice}"
            )
    changes = {
        "precision": precision,
        "segments": tuple(segments),
        "main_stream": main_stream,
        # Another runtime rounds otherwise, and so strays about as far, but not to the same place.
        "tolerance": round(float(np.clip(2 * noise, 0.05, (1 + noise) / 2)), 3),
    }
    changed = manifest.model_copy(update=changes)
    for file in set(manifest.files) - set(changed.files):
        exact.path(file).unlink()
    return Quantised(changed, agreements, len(judging))


def _quantise_graph(
    exact: Bundle, graph: Graph, before: Sequence[Graph], pixels: Pixels, whole: bool
) -> Graph:
    """Unless `whole`, only the side branch, which the last segment and the main stream lack."""
    if not whole and graph.features is None:
        return graph
    role = graph.file.name.partition(".")[0]
    log.info("Quantising %s", role)
    model = onnx.load(exact.path(graph.file))
    trunk = insulate_trunk(model.graph, graph.features.name) if graph.features and not whole else []
    weights = {item.name for item in model.graph.initializer}
    settings: dict[str, dict[str, Any]] = {
        # TensorRT wants zero points of 0 and float biases, and fuses what follows a convolution
        # only if no Q/DQ stands between.
        role: {
            "op_types_to_quantize": ["Conv"],
            "nodes_to_exclude": trunk,
            "extra_options": {
                "ActivationSymmetric": True,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": ["Conv"],
            },
        },
        # ONNX Runtime runs an operator in integers only if its output is quantised too. Weights
        # keep to 7 bits, since the sums overflow on a CPU without VNNI.
        f"{role}-cpu": {
            "op_types_to_quantize": ["Conv", "Add", "Relu", "MaxPool", "AveragePool", "Concat"],
            "nodes_to_exclude": trunk
            + [
                node.name
                for node in model.graph.node
                if node.op_type == "Add" and weights.intersection(node.input)
            ],
            "activation_type": QuantType.QUInt8,
            "reduce_range": True,
        },
    }
    files: list[StoredFile] = []
    for name, options in settings.items():
        batches = ({graph.input.name: item} for item in _inputs_after(exact, before, pixels))
        reader: Any = SimpleNamespace(get_next=lambda batches=batches: next(batches, None))
        with tempfile.TemporaryDirectory() as scratch:
            source, path = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
            onnx.save(model, source)
            # It advises on the root logger, and gives that a handler if it has none.
            logging.root.addHandler(silence := logging.NullHandler())
            try:
                quantize_static(source, path, reader, per_channel=True, **options)
            finally:
                logging.root.removeHandler(silence)
            files.append(store(exact.folder, name, ".onnx", path.read_bytes()))
    return graph.model_copy(update={"file": files[0], "cpu_file": files[1]})


def _inputs_after(exact: Bundle, graphs: Sequence[Graph], pixels: Pixels) -> Iterator[NDArray[Any]]:
    for pixel_batch, outputs in _run(exact, graphs, pixels, on_cpu=False):
        yield outputs[-1][0] if outputs else pixel_batch


def _scores(
    bundle: Bundle, graphs: Sequence[Graph], pixels: Pixels, on_cpu: bool = False
) -> Scores:
    """Of shape (graphs, images, classes)."""
    batches = [
        [item[-1] for item in outputs] for _, outputs in _run(bundle, graphs, pixels, on_cpu)
    ]
    return np.concatenate(batches, axis=1)


def _run(
    bundle: Bundle, graphs: Sequence[Graph], pixels: Pixels, on_cpu: bool
) -> Iterator[tuple[Pixels, list[list[NDArray[Any]]]]]:
    """Each batch, with the outputs of every graph in the row."""
    sessions = [cpu_session(bundle.path(g.file_for(on_cpu)), usable_cores()) for g in graphs]
    for start in range(0, len(pixels), _BATCH):
        source = batch = pixels[start : start + _BATCH]
        outputs = []
        for graph, session in zip(graphs, sessions, strict=True):
            outputs.append(session.run(None, {graph.input.name: source}))
            source = outputs[-1][0]
        yield batch, outputs
