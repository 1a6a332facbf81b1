"""Small PyTorch networks, and what is made from them once for all tests."""

from dataclasses import replace

import numpy as np
import torch

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.bundle.task_spec import FILTER_LABELS, GateSpec, TaskSpec
from dfbnet.engines.evaluation.exit_answers import gates_of
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.export.exporter import export_bundle
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.networks.architecture import Architecture, Branch, Group
from dfbnet.models.synthetic import synthetic_pixels, untrained_checkpoint
from helpers import MAX_BATCH, PREPROCESSING
from torch_fixtures import tracing_quickly


def groups(*widths):
    return tuple(Group(channels=width, blocks=1) for width in widths)


# In fp16 the first fork, of 8 channels, is channels-last; the second, of 12, is not.
TINY = Architecture(
    stem_channels=8,
    groups=groups(12, 16),
    branches=(
        Branch(after_groups=0, groups=groups(8, 8)),
        Branch(after_groups=1, groups=groups(8)),
    ),
    downsampling="pool",
)


def reference_scores(network, pixels):
    """(exits, images, classes), from the uncut network."""
    with torch.no_grad():
        return torch.stack(network(torch.from_numpy(np.array(pixels)))).softmax(dim=2).numpy()


def with_real_statistics(network, images):
    """In eval mode, with batch norms that do something, as a trained network's do."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.uniform_(layer.weight, 0.5, 1)
            torch.nn.init.uniform_(layer.bias, -0.2, 0.2)
    with torch.no_grad():
        network.train()(images)
    return network.eval()


def write_tiny_model(folder):
    """A checkpoint, some images, and its scores for them."""
    checkpoint = untrained_checkpoint(TINY, PREPROCESSING, classes=6)
    checkpoint.save(folder / "tiny.safetensors")
    smallest = Architecture(stem_channels=8, groups=groups(8))
    untrained_checkpoint(smallest, PREPROCESSING, classes=6).save(folder / "smallest.safetensors")
    pixels = synthetic_pixels(60, PREPROCESSING, seed=99).numpy()
    np.save(folder / "pixels.npy", pixels)
    np.save(folder / "scores.npy", reference_scores(checkpoint.network, pixels))


@tracing_quickly()
def export_tiny_model(checkpoint_file, out, precision):
    name = f"tiny-{precision}"
    export_bundle(checkpoint_file, out, precision, max_batch=MAX_BATCH, name=name, device="cpu")


def export_other_model(folder):
    """Under the tiny model's name, but for larger images and with fewer classes."""
    larger = Preprocessing(size=48, mean=(0.5,) * 3, std=(0.5,) * 3)
    untrained_checkpoint(TINY, larger, classes=4).save(file := folder / "other.safetensors")
    export_tiny_model(file, folder / "bundle", "fp32")


def export_tagger(checkpoint_file, out):
    """The tiny model with sigmoids. At the median of its full model, each tag is on half."""
    checkpoint = Checkpoint.load(checkpoint_file)
    pixels = torch.from_numpy(np.load(checkpoint_file.with_name("pixels.npy")))
    with torch.no_grad():
        scores = torch.stack(checkpoint.network(pixels)).sigmoid().numpy()
    cutoffs = np.median(scores[-1], axis=0).tolist()
    task = {"task": TaskSpec(kind="multi-label", tag_thresholds=cutoffs)}
    metadata = checkpoint.description.model_copy(
        update=task | {"gate": GateSpec(kind="same-decision")}
    )
    replace(checkpoint, description=metadata).save(out / "tagger.safetensors")
    export_tiny_model(out / "tagger.safetensors", out / "bundle", "fp32")
    np.savez(out / "reference.npz", scores=scores, raised=scores > cutoffs)


def export_filter(checkpoint_file, out):
    """The tiny model's logits as raw outputs. It keeps some images, and some leave early."""
    checkpoint = Checkpoint.load(checkpoint_file)
    pixels = torch.from_numpy(np.load(checkpoint_file.with_name("pixels.npy")))
    with torch.no_grad():
        scores = torch.stack(checkpoint.network(pixels)).numpy()
    above, below = np.median(scores[2, :, 0]), np.quantile(scores[2, :, 1], 0.75)
    task = TaskSpec(
        kind="raw",
        outputs=[{"name": "aesthetic"}, {"name": "watermark"}, {"name": "embedding", "size": 4}],
        rules=[
            {"output": "aesthetic", "comparison": ">", "value": above},
            {"output": "watermark", "comparison": "<", "value": below},
        ],
        flags=[{"class_id": 1}],
    )
    gate = GateSpec(kind="same-decision", curves=[[{"slope": 0.5, "offset": -1}] * 2] * 2)
    fields = {"task": task, "gate": gate, "labels": FILTER_LABELS}
    metadata = checkpoint.description.model_copy(update=fields)
    gates = gates_of(scores, task_of(metadata))
    first = np.quantile(gates[0], 0.7)
    thresholds = float(first), float(np.quantile(gates[1, gates[0] <= first], 0.7)), 0.0
    metadata = metadata.model_copy(update={"thresholds": thresholds})
    replace(checkpoint, description=metadata).save(out / "filter.safetensors")
    export_tiny_model(out / "filter.safetensors", out / "bundle", "fp32")
    kept = (scores[2, :, 0] > above) & (scores[2, :, 1] < below)
    np.savez(out / "reference.npz", outputs=scores[2], kept=kept)
