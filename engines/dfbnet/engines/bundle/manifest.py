"""`manifest.json`: what a bundle holds. docs/formats.md describes each field."""

import hashlib
import math
from itertools import pairwise
from typing import Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from dfbnet.engines.bundle.certificate import Certificate, Resizing
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.validation import Frozen, written_unless

FORMAT_VERSION = 4
MAX_BATCH_LIMIT = 1024
# On a GPU an early exit may take up to this many times `max_batch`, in a buffer of this many bytes.
_MOST_BATCHES, _MOST_BATCH_BYTES = 4, 64 << 20

Precision: TypeAlias = Literal["fp32", "fp16", "int8", "int8-branches", "int8-branches-fp16"]
QUANTISED: tuple[Precision, ...] = ("int8", "int8-branches", "int8-branches-fp16")
# Where only the branches are quantised, the precision that the full model keeps.
FULL_MODEL_PRECISION: dict[Precision, Precision] = {
    "int8-branches": "fp32",
    "int8-branches-fp16": "fp16",
}

# How far a back end's probabilities may lie from PyTorch's in fp32. For int8 it is measured.
TOLERANCES: dict[Precision, float] = {"fp32": 1e-3, "fp16": 2e-2}


def quantised_tolerance(noise: float) -> float:
    """Another runtime rounds differently, so its error is as large as `noise` but independent."""
    noise = min(noise, 0.99)
    return round(float(np.clip(2 * noise, 0.05, (1 + noise) / 2)), 3)


class TensorSpec(Frozen):
    name: str
    dtype: Literal["uint8", "float16", "float32"]
    # The shape of one row. The batch axis comes first and is dynamic.
    shape: tuple[PositiveInt, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class StoredFile(Frozen):
    # A bare name, so that a manifest cannot point outside its bundle.
    name: str = Field(pattern=r"^\w[\w.-]*$")
    sha256: str


class Graph(Frozen):
    file: StoredFile
    input: TensorSpec
    features: TensorSpec | None
    scores: TensorSpec
    # For one image, in convolutions and matrix products.
    multiply_adds: NonNegativeInt = 0
    # In int8, TensorRT and a CPU need their Q/DQ nodes in different places.
    cpu_file: StoredFile | None = None
    # The external data of a `file` that would be over protobuf's 2 GB.
    weights_file: StoredFile | None = written_unless(None)
    # Set if the user's model came quantised, since each runtime rounds it differently.
    tolerance: float | None = written_unless(None)

    def file_for(self, on_cpu: bool) -> StoredFile:
        return (on_cpu and self.cpu_file) or self.file


class Manifest(ModelMetadata):
    format: Literal["dfbnet-bundle"] = "dfbnet-bundle"
    format_version: int = FORMAT_VERSION
    precision: Precision
    tolerance: float = Field(gt=0, lt=1)
    max_batch: int = Field(ge=1, le=MAX_BATCH_LIMIT)
    checkpoint: StoredFile
    probes: StoredFile
    segments: tuple[Graph, ...]
    # The full model. These two stored keys have the paper's name for it.
    main_stream: Graph
    # The same for every export of one model. A graph's hash also depends on where it was cut.
    main_stream_id: str | None = written_unless(None)
    certificate: Certificate | None = None

    @property
    def version(self) -> str:
        """A hash of everything that can change an answer, the thresholds included."""
        fields = {"labels", "preprocessing", "task", "gate", "thresholds"}
        described = self.model_dump_json(include=fields)
        graphs = "".join(self.segment_hashes(on_cpu=False))
        # Pillow's resizing adds nothing, so a bundle of an earlier format keeps its version.
        resizing = "" if self.resizing("exact") == "exact" else "quick"
        decoder = (self.certificate and self.certificate.decoder) or ""
        return hashlib.sha256((described + graphs + resizing + decoder).encode()).hexdigest()[:12]

    @property
    def full_model_precision(self) -> Precision:
        return FULL_MODEL_PRECISION.get(self.precision, self.precision)

    @property
    def network_id(self) -> str:
        """Identifies the full model. An older bundle has no id, so its graph's hash is used."""
        return self.main_stream_id or self.main_stream.file.sha256

    @property
    def model_id(self) -> str:
        """Versions with the same id differ only in their exits: their full models agree."""
        described = self.model_dump_json(include={"preprocessing", "task"})
        text = self.network_id + self.full_model_precision + described
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def largest_batch(self, graph: Graph) -> int:
        """On a GPU, a cheap exit takes larger batches, up to the work of a full model's batch.

        Its launches are short, so with small batches the GPU would wait for the host.
        """
        batch, work = _MOST_BATCHES * self.max_batch, 0
        for segment in self.segments[:-1]:
            work += segment.multiply_adds
            row_bytes = max(item.row_bytes for item in (segment.input, segment.features) if item)
            while batch > self.max_batch and not (
                0 < batch * work <= self.max_batch * self.main_stream.multiply_adds
                and batch <= min(MAX_BATCH_LIMIT, _MOST_BATCH_BYTES // row_bytes)
            ):
                batch //= 2
            if segment == graph:
                return batch
        return self.max_batch

    def served_resizing(self, exact_resize: bool) -> Resizing:
        """The resizing that a server uses, which its learner must match."""
        return "exact" if exact_resize else self.resizing("quick")

    def resizing(self, uncertified: Resizing) -> Resizing:
        """The resizing that was certified, or else `uncertified`."""
        return self.certificate.resizing if self.certificate else uncertified

    def segment_hashes(self, on_cpu: bool) -> tuple[str, ...]:
        return tuple(graph.file_for(on_cpu).sha256 for graph in self.segments)

    def certificate_for(self, on_cpu: bool) -> Certificate | None:
        """In int8 the CPU and the GPU have different graphs, and a proof covers only one set."""
        found = self.certificate
        return found if found and found.segments == self.segment_hashes(on_cpu) else None

    def calibrated(self, thresholds: tuple[float, ...], certificate: Certificate | None) -> Self:
        """A guard was chosen for its thresholds, so it comes and goes with their certificate."""
        guarded = self.with_guard(certificate.gate.guard if certificate else None)
        changes: dict[str, object] = {"thresholds": thresholds, "certificate": certificate}
        if certificate:
            changes["format_version"] = FORMAT_VERSION
        return guarded.model_copy(update=changes)

    def differences_from(self, certificate: Certificate) -> list[str]:
        """The names of what has changed since the certificate was made."""
        same = {
            "segments": certificate.segments in map(self.segment_hashes, (False, True)),
            "precision": certificate.precision == self.precision,
            "preprocessing": certificate.preprocessing == self.preprocessing,
            "thresholds": certificate.thresholds == self.thresholds,
            "task": (certificate.task, certificate.gate) == (self.task, self.gate),
        }
        return [name for name, unchanged in same.items() if not unchanged]

    @property
    def tolerances(self) -> tuple[float, ...]:
        """One per exit. A full model that was not quantised keeps its own precision's."""
        kept = FULL_MODEL_PRECISION.get(self.precision)
        last = TOLERANCES[kept] if kept else self.tolerance
        by_exit = (self.tolerance,) * (self.exits - 1) + (last,)
        return tuple(max(a, b.tolerance or 0) for a, b in zip(by_exit, self.segments, strict=True))

    @property
    def files(self) -> list[StoredFile]:
        graphs = (*self.segments, self.main_stream)
        onnx = (file for item in graphs for file in (item.file, item.cpu_file, item.weights_file))
        # Graphs may share their weights.
        return [self.checkpoint, self.probes, *dict.fromkeys(filter(None, onnx))]

    @model_validator(mode="after")
    def _graphs_fit(self) -> Self:
        if len(self.segments) != self.exits:
            raise ValueError(f"{self.exits} thresholds do not fit {len(self.segments)} segments")
        if any(before.features != after.input for before, after in pairwise(self.segments)):
            raise ValueError("a segment's input is not the output of the one before it")
        for graph in (*self.segments, self.main_stream):
            if graph.scores.shape != (self.score_count,):
                kind = "raw numbers" if self.task.is_raw else "labels"
                raise ValueError(f"{self.score_count} {kind} do not fit {graph.file.name}")
        for graph in (self.segments[0], self.main_stream):
            if graph.input.shape != self.preprocessing.shape:
                raise ValueError(f"the preprocessing size does not fit {graph.file.name}")
        return self
