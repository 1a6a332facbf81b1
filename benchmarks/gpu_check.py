"""Checks each back end on this machine's GPU against PyTorch, and prints a report to paste.

It needs no trained weights, data, server or pytest. The exit status is 0 only if at least one back
end ran and none failed.
"""

import platform
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from dfbnet.engines import BackendError, options
from dfbnet.engines.backends.devices.discovery import find_card, open_driver
from dfbnet.engines.backends.selection import BACKENDS, DeviceChoice, candidates
from dfbnet.engines.backends.tensorrt.library import import_tensorrt
from dfbnet.engines.decision import Scores
from dfbnet.engines.images import Pixels
from dfbnet.engines.manifest import TOLERANCES
from dfbnet.engines.model import Model
from dfbnet.engines.terminal import run_program
from dfbnet.engines.thresholds import leaving_at
from dfbnet.export.exporter import export_bundle
from dfbnet.models.presets import find_preset
from dfbnet.models.synthetic import synthetic_pixels, untrained_checkpoint

PACKAGES = (
    *("dfbnet", "torch", "onnx", "onnxruntime", "onnxruntime-gpu"),
    *("tensorrt", "tensorrt-rtx", "pycuda", "cuda-bindings"),
)
# The last overfills a batch, so that survivors are parked and merged.
BATCHES = (1, 3, 8, 40)


def environment() -> list[str]:
    installed = {
        item.name.lower().replace("_", "-"): item.version for item in metadata.distributions()
    }
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        cards = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    except FileNotFoundError:
        cards = "nvidia-smi not found"
    return [
        f"Python {platform.python_version()} on {platform.platform()}",
        f"GPU, driver, capability: {cards}",
        ", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES),
    ]


def largest_difference(model: Model, pixels: Pixels, expected: Scores) -> float:
    """Over every exit that ran, in batches whose rows leave at random exits."""
    random = np.random.default_rng(0)
    exits = model.chain.workspace.segments
    differences = []
    for size in BATCHES:
        depths = random.integers(1, exits + 1, size)
        thresholds = [leaving_at(depth - 1, exits) for depth in depths]
        for index, row in enumerate(model.chain.complete(list(pixels[:size]), thresholds)):
            row.answer()
            if len(row.scores) != depths[index]:
                raise BackendError(f"a row ran {len(row.scores)} segments, not {depths[index]}")
            differences.append(np.abs(row.scores - expected[-exits:][: depths[index], index]).max())
    return float(max(differences))


def check(
    bundle: Path, backend: str, device: DeviceChoice, pixels: Pixels, expected: Scores
) -> tuple[str, str]:
    """A verdict, and its grounds."""
    if backend == "tensorrt":
        try:
            candidates(backend, device)
            import_tensorrt(find_card(open_driver(), 0))
        except BackendError as error:
            return "skipped", str(error)
    try:
        worst = 0.0
        for main_only in (False, True):
            model = Model.load(bundle, backend=backend, device=device, main_only=main_only)
            with closing(model.chain):
                worst = max(worst, largest_difference(model, pixels, expected))
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {error}"
    allowed = model.bundle.manifest.tolerance
    grounds = f"{worst:.1e} from PyTorch ({allowed:g} allowed) on {model.device}"
    return "ok" if worst <= allowed else "FAILED", grounds


def gpu_check(
    device: Annotated[str, typer.Option(help="A GPU's number; cpu checks the CPU.")] = "0",
    preset: Annotated[str, typer.Option(help="The network to build, untrained.")] = "cifar10",
) -> None:
    """Check each back end against PyTorch on the CPU, in fp32 and fp16."""
    place, recipe = options.parse_device(device), find_preset(preset)
    print("dfbnet GPU check", *environment(), "", sep="\n", flush=True)
    candidates("auto", place)

    checkpoint = untrained_checkpoint(recipe.architecture, recipe.preprocessing)
    pixels = synthetic_pixels(max(BATCHES), recipe.preprocessing.size, seed=7)
    with torch.no_grad():
        expected = torch.stack(checkpoint.network(pixels)).softmax(dim=2).numpy()
    lines, verdicts = [], Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "untrained.safetensors")
        checkpoint.save(weights)
        for precision in TOLERANCES:
            bundle = Path(folder, precision)
            export_bundle(weights, bundle, precision, max_batch=8, device="cpu")
            for backend in BACKENDS:
                verdict, grounds = check(bundle, backend, place, pixels.numpy(), expected)
                verdicts[verdict] += 1
                lines.append(f"{backend:12}{precision:6}{verdict:9}{grounds}")
    print(*lines, sep="\n")
    if verdicts["FAILED"] or not verdicts["ok"]:
        sys.exit(1)


if __name__ == "__main__":
    run_program(lambda: typer.run(gpu_check))
