"""Checks a packaged graph against the bundle that it was made from."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.backends.selection import open_chain
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import TOLERANCES
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.bundle.onnx_signature import OnnxSignature
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.normalised import normalise
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.decision import answers_by_outcome, outcomes
from dfbnet.engines.runtime.probes import Probes
from dfbnet.engines.runtime.task import Confidences, Scores, sizes_of
from dfbnet.engines.runtime.thresholds import Thresholds, format_thresholds, leaving_at
from dfbnet.export.packaging.cascade_graph import extra_tensors


def check_against_bundle(
    path: Path, bundle: Bundle, signature: OnnxSignature, takes_thresholds: bool
) -> None:
    """On the CPU, with the bundle's probes: at its own thresholds, and any others that it takes."""
    manifest, pixels = bundle.manifest, Probes.read(bundle).pixels
    _, chain = open_chain(bundle, manifest.segments, "onnxruntime", "cpu", usable_cores())
    with closing(chain):
        rows = chain.complete(list(pixels), [(1.0,) * manifest.exits] * len(pixels))
    scores = np.stack([row.scores for row in rows], axis=1)
    by_outcome = np.array(answers_by_outcome(chain.task, scores))
    gates = ExitAnswers.from_scores(scores, chain.task).confidences
    del chain

    # Both run the same kernels, so int8 needs no extra tolerance unless the input is coarser.
    tolerance = TOLERANCES["fp16" if "fp16" in manifest.precision else "fp32"]
    if "float16" in (signature.input_dtype, signature.output_dtype):
        tolerance = max(TOLERANCES["fp16"], manifest.tolerance)
    tolerance = max(tolerance, *(graph.tolerance or 0 for graph in manifest.segments))
    sizes = sizes_of(scores[-1], manifest.task)
    images, extra = as_input(pixels, manifest, signature), extra_tensors(signature)
    try:
        session = cpu_session(path, usable_cores())
    except Exception as error:  # ONNX Runtime has a type for each status.
        raise DfbnetError(f"ONNX Runtime refuses the package: {first_line(error)}") from error
    trials = [(manifest.thresholds, len(pixels)), *(_trials(gates) if takes_thresholds else ())]
    for thresholds, count in trials:
        feed = {signature.input_name: images[:count]}
        feed |= {extra.thresholds: np.array(thresholds, np.float32)} if takes_thresholds else {}
        *outputs, exits = session.run([*(i.name for i in signature.outputs), extra.exit], feed)
        taken = outcomes(gates[:, :count], thresholds)
        output = np.hstack([item.reshape(count, -1) for item in outputs])
        ours, theirs = as_scores(output, manifest, signature), by_outcome[taken, range(count)]
        # A filter's early answers are NaN.
        gaps = np.where(np.isnan(ours) & np.isnan(theirs), 0, np.abs(ours - theirs) / sizes)
        agrees = (exits == np.minimum(taken + 1, manifest.exits)) & (gaps.max(axis=1) <= tolerance)
        cutoffs = np.array(thresholds)[:, None]
        is_tie = (abs(gates[:, :count] - cutoffs) < TOLERANCES["fp32"]) & (cutoffs % 1 > 0)
        if not (agrees | is_tie.any(axis=0)).all():
            raise DfbnetError(
                f"at the thresholds {format_thresholds(thresholds)} the package does not give the "
                f"bundle's answers, or its exits; its scores are up to {gaps.max():.2g} away"
            )


def as_input(pixels: Pixels, metadata: ModelMetadata, signature: OnnxSignature) -> NDArray[Any]:
    images = normalise(pixels, metadata.preprocessing, signature.channels_last)
    rounded = np.rint(images) if "int" in signature.input_dtype else images
    return rounded.astype(signature.input_dtype)


def as_scores(output: NDArray[Any], metadata: ModelMetadata, signature: OnnxSignature) -> Scores:
    """Converts the graph's output to the bundle's scores."""
    if signature.output_kind == "raw":
        return output.astype(np.float32)
    rows = output.astype(np.float32).reshape(len(output), math.prod(signature.output_shape))
    if signature.output_kind != "probabilities":
        is_sigmoid = metadata.task.has_sigmoids or rows.shape[1] == 1
        rows = expit(rows) if is_sigmoid else softmax(rows, axis=1)
    return np.hstack([1 - rows, rows]) if rows.shape[1] == 1 else rows


def _trials(gates: Confidences) -> Iterator[tuple[Thresholds, int]]:
    """Thresholds for each exit, for fusion and for a mix; and how many probes to run with them."""
    exits, count = gates.shape
    for index in range(exits + 1):
        yield leaving_at(index, exits), 1
    # Some rows leave at each exit, so a bug in indexing the rest gives rows the wrong answers.
    mixed, remaining = [], np.ones(count, bool)
    for exit_gates in gates:
        descending = np.sort(exit_gates[remaining])[::-1]
        leaving = max(1, count // (exits + 1))
        mixed.append(float(descending[leaving - 1 : leaving + 1].mean()) if remaining.any() else 0)
        remaining &= exit_gates <= mixed[-1]
    yield tuple(mixed), count
