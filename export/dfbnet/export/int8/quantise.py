"""Quantises a float bundle to INT8, calibrated and checked on a user's images."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import (
    Graph,
    Manifest,
    Precision,
    StoredFile,
    quantised_tolerance,
)
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.task import Scores, gaps_from
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.export.int8.graph import quantise_graph
from dfbnet.export.int8.sample import BATCH, Int8Sample
from dfbnet.export.staging import store

log = logging.getLogger(__name__)

MIN_AGREEMENT = 0.9


@dataclass(frozen=True)
class Quantised:
    manifest: Manifest
    # For each exit, the share of answers that match fp32: with the GPU's graphs, and the CPU's.
    agreements: list[tuple[float, float]]
    judged_on: int


@dataclass(frozen=True)
class FloatGraphs:
    """The two forms of a graph to quantise from: fp16 for a GPU, and fp32 for a CPU."""

    for_gpu: StoredFile
    for_cpu: StoredFile


def quantise(
    exact: Bundle,
    originals: Mapping[Graph, FloatGraphs],
    sample: Int8Sample,
    precision: Precision,
    min_agreement: float,
) -> Quantised:
    """Replaces these graphs of a staged float bundle, or raises if too many answers change."""
    manifest, ranging, checking = exact.manifest, sample.for_ranges, sample.for_checking
    whole = precision == "int8"

    def replaced(graph: Graph, before: Sequence[Graph]) -> Graph:
        if graph not in originals:
            return graph
        inputs = partial(_inputs_after, exact, before, ranging)
        return _quantised(exact, graph, originals[graph], inputs, whole)

    segments = [replaced(item, manifest.segments[:n]) for n, item in enumerate(manifest.segments)]
    full_model = replaced(manifest.main_stream, ())

    log.info("Comparing with fp32 on %d other images", len(checking))
    task = task_of(manifest)
    expected = task.decide(_scores(exact, manifest.segments, checking))
    probes, shares, noise = Probes.read(exact), [], 0.0
    for on_cpu in (False, True):
        answers = task.decide(_scores(exact, segments, checking, on_cpu))
        shares.append((1 - task.losses(answers, expected, task.risk)).mean(axis=1).tolist())
        for graphs in (segments, [full_model]):
            probed = _scores(exact, graphs, probes.pixels, on_cpu)
            gaps = gaps_from(probed, probes.scores[-len(graphs) :], task.spec)
            noise = max(noise, float(gaps.max()))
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
        "main_stream": full_model,
        "tolerance": quantised_tolerance(noise),
    }
    changed = manifest.model_copy(update=changes)
    spent = (file for item in originals.values() for file in (item.for_gpu, item.for_cpu))
    for file in set(spent) - set(changed.files):
        exact.path(file).unlink()
    return Quantised(changed, agreements, len(checking))


def _quantised(
    exact: Bundle,
    graph: Graph,
    originals: FloatGraphs,
    inputs: Callable[[], Iterator[NDArray[Any]]],
    whole: bool,
) -> Graph:
    """Quantises the whole graph, or only its branch."""
    role = graph.file.name.partition(".")[0]
    log.info("Quantising %s", graph.file.name)
    features = graph.features.name if graph.features and not whole else None

    def made(name: str, original: StoredFile, on_cpu: bool) -> StoredFile:
        content = quantise_graph(exact.path(original), inputs, features, on_cpu)
        return store(exact.folder, name, ".onnx", content)

    files = {
        "file": made(role, originals.for_gpu, on_cpu=False),
        "cpu_file": made(f"{role}-cpu", originals.for_cpu, on_cpu=True),
    }
    return graph.model_copy(update=files)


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
    """Each batch, with the outputs of every graph in the chain."""
    sessions = [cpu_session(bundle.path(g.file_for(on_cpu)), usable_cores()) for g in graphs]
    for start in range(0, len(pixels), BATCH):
        given = batch = pixels[start : start + BATCH]
        outputs = []
        for graph, session in zip(graphs, sessions, strict=True):
            outputs.append(session.run(None, {graph.input.name: given}))
            given = outputs[-1][0]
        yield batch, outputs
