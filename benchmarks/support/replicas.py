"""Bundles with the networks of the real jobs and random weights, which need no data or download."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import TOLERANCES, Graph, Manifest, Precision, TensorSpec
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.export.doctor.networks import random_checkpoint
from dfbnet.export.doctor.workloads import Network
from dfbnet.export.exporter import PROBE_COUNT
from dfbnet.export.graph_writer import GraphWriter
from dfbnet.export.staging import store
from dfbnet.export.target import MAX_BATCH
from dfbnet.models.segments import cut
from dfbnet.models.synthetic import synthetic_pixels


@dataclass(frozen=True)
class Replica:
    model: Network
    branches: tuple[Network, ...]
    classes: int
    # By exit: the share of the job's real images that it answered.
    exit_ratios: tuple[float, ...]


_MOBILENET, _DINOV2_SMALL = "mobilenetv4_conv_small", "vit_small_patch14_dinov2"
# As `jobs.py --costs timm` planned them, and as they answered the test images. The shares of
# `clothing` are those of its sample, of which two points fewer left early.
REPLICAS = {
    "scenes": Replica(
        Network("vit_base_patch16_224"),
        (Network(_MOBILENET, 160), Network(_DINOV2_SMALL, 112)),
        classes=6,
        exit_ratios=(0.64, 0.181, 0.179),
    ),
    "clothing": Replica(
        Network("vit_large_patch14_dinov2"),
        (Network("vit_tiny_patch16_224"), Network(_DINOV2_SMALL)),
        classes=17,
        exit_ratios=(0.532, 0.19, 0.278),
    ),
}


@torch.no_grad()
def write_bundle(replica: Replica, folder: Path, precision: Precision) -> None:
    """For the `torch` back end alone: it has no ONNX graphs, which take minutes to export."""
    folder.mkdir(parents=True)
    checkpoint = random_checkpoint(replica.model, *replica.branches, classes=replica.classes)
    checkpoint.save(saved := folder / "checkpoint")
    metadata, network = checkpoint.description, checkpoint.network
    pixels = synthetic_pixels(PROBE_COUNT, metadata.preprocessing)
    writer = GraphWriter(folder, network, ONE_LABEL, pixels, precision, MAX_BATCH)

    def graph(module: torch.nn.Module, source: torch.Tensor, index: int, role: str) -> Graph:
        with FlopCounterMode(display=False) as counter:
            *features, scores = module(source)
        return Graph(
            file=store(folder, role, ".onnx", b""),
            input=writer.input_spec(index),
            features=writer.input_spec(index + 1) if features else None,
            scores=TensorSpec(name="scores", dtype="float32", shape=scores.shape[1:]),
            multiply_adds=counter.get_total_flops() // 2,
        )

    segments, full_model = cut(network, ONE_LABEL, "fp32")
    # Every branch forks at the normalised pixels.
    sources = [pixels[:1], *[network.normalise(pixels[:1])] * len(replica.branches)]
    manifest = Manifest(
        name=metadata.name,
        labels=metadata.labels,
        preprocessing=metadata.preprocessing,
        thresholds=metadata.thresholds,
        precision=precision,
        tolerance=TOLERANCES[precision],
        max_batch=MAX_BATCH,
        checkpoint=store(folder, "checkpoint", ".safetensors", saved.read_bytes()),
        probes=store(folder, "probes", ".safetensors", writer.probes().to_bytes()),
        segments=tuple(
            graph(module, sources[index], index, f"segment-{index + 1}")
            for index, module in enumerate(segments)
        ),
        main_stream=graph(full_model, sources[0], 0, "main-stream"),
    )
    saved.unlink()
    Bundle(folder, manifest).write_manifest()
