"""A simulated GPU that computes nothing, and takes the time that a table gives.

It replaces the driver and the back end, and nothing above them. Each stream has a clock. A call
only advances that clock, and a wait sleeps until then.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from dfbnet.engines.backends import selection
from dfbnet.engines.backends.devices import cuda, discovery
from dfbnet.engines.backends.devices.bindings_driver import import_bindings
from dfbnet.engines.bundle.task_spec import GateWeights
from dfbnet.engines.images.decoder_processes import GROUP, GroupSlots, memory_file
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.probes import Probes

# A typical plan, by timm's table: MobileNetV4 at 160 pixels answers 77%, and ViT-B/16 the rest.
EARLY_SECONDS, FULL_SECONDS, EARLY_SHARE = (160 / 224) ** 2 / 55_113, 1 / 3_376, 0.77
SHAPE, CLASSES = (224, 224, 3), 6
# Bytes a second: 16 lanes of PCIe 4.0, and an RTX 4090's memory for a copy.
_BUS, _MEMORY = 25e9, 500e9
_DRAWN_ROWS = 100_003
# Far more than a core's caches hold, as decoders would leave them.
_DIFFERENT_IMAGES = 512


class TimedGpu:
    """Stands in for the driver, the kernels and the back end."""

    library, error = "timed", RuntimeError

    def __init__(self, scale: float) -> None:
        """At a `scale` of 0 the GPU costs nothing."""
        self._scale = scale
        # For streams and events alike: when all that is queued will be done.
        self._done_at: list[float] = []
        is_sure = np.random.default_rng(0).random(_DRAWN_ROWS + 1024) < EARLY_SHARE
        sure, unsure = [0.995] + [0.001] * 5, [0.5] + [0.1] * 5
        self._scores = np.where(is_sure[:, None], sure, unsure).astype(np.float32)
        self._drawn = 0

    def install(self) -> None:
        bindings = import_bindings()
        os.environ["DFBNET_CUDA_GRAPHS"] = "0"
        patch.object(discovery, "_load_driver", lambda: self).start()
        patch.object(selection, "unusable_reason", lambda *_: None).start()
        patch.object(selection, "open_backend", self._open_backend).start()
        patch.object(cuda, "Kernels", lambda *_: self, create=True).start()
        patch.object(bindings, "cuMemHostRegister", lambda *_: (0,)).start()
        patch.object(bindings, "cuDevicePrimaryCtxRetain", lambda *_: (0, None)).start()
        patch.object(Probes, "verify", _time_each_bucket).start()

    def _queue(self, stream: int, seconds: float) -> None:
        begins = max(self._done_at[stream], time.perf_counter())
        self._done_at[stream] = begins + self._scale * seconds

    def _open_backend(self, name: str, bundle: Any, graphs: Any, device: Any) -> "TimedGpu":
        self._stream = device.stream
        return self

    def prepare(self, binding: Any, batch: int) -> Callable[[], None]:
        stream = self._stream
        seconds = batch * (EARLY_SECONDS if binding.features else FULL_SECONDS)
        return lambda: self._queue(stream, seconds)

    def launch(self, name: str, elements: int, rows: int, stream: int, *_: object) -> None:
        self._queue(stream, elements * rows / _MEMORY)

    def copy_to_device(self, target: int, source: NDArray[Any], stream: int) -> None:
        self._queue(stream, source.nbytes / _BUS)

    def copy_to_host(self, target: NDArray[Any], source: int, stream: int) -> None:
        target[:] = self._scores[self._drawn : self._drawn + len(target)]
        self._drawn = (self._drawn + len(target)) % _DRAWN_ROWS
        self._queue(stream, target.nbytes / _BUS)

    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None:
        self._queue(stream, size / _MEMORY)

    def create_stream(self) -> int:
        self._done_at.append(0)
        return len(self._done_at) - 1

    def synchronize(self, stream: int) -> None:
        if (left := self._done_at[stream] - time.perf_counter()) > 0:
            time.sleep(left)

    create_event, await_event = create_stream, synchronize

    def is_idle(self, stream: int) -> bool:
        return self._done_at[stream] <= time.perf_counter()

    def record_event(self, event: int, stream: int) -> None:
        self._done_at[event] = self._done_at[stream]

    def queue_wait(self, stream: int, event: int) -> None:
        self._done_at[stream] = max(self._done_at[stream], self._done_at[event])

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        return np.ones(size, np.uint8)

    def allocate(self, size: int) -> int:
        return 0

    def version(self) -> int:
        return 13_000

    def gpu_count(self) -> int:
        return 1

    def gpu_name(self, index: int) -> str:
        return "timed by a table"

    def compute_capability(self, index: int) -> tuple[int, int]:
        return 8, 9

    def _nothing(self, *_: object) -> None:
        pass

    init = push_context = pop_context = release = _nothing


def _time_each_bucket(probes: Probes, chain: Any, _: object) -> None:
    """The scheduler learns what a launch costs from the probes."""
    for size in chain.workspace.buckets:
        chain.complete([probes.pixels[0]] * size, [(1.0,) * chain.workspace.segments] * size)


def decoded_images() -> list[Pixels]:
    """Random images in shared memory, where a job's decoders leave them."""
    images = np.random.default_rng(0).integers(0, 256, (_DIFFERENT_IMAGES, *SHAPE), np.uint8)
    slots = GroupSlots(memory_file(2 * images.nbytes), SHAPE)
    rows = [row for slot in range(len(images) // GROUP) for row in slots.pixels(slot)]
    for row, image in zip(rows, images, strict=True):
        row[:] = image
    return rows


def write_bundle(folder: Path) -> None:
    """A bundle with that plan, and empty graphs and weights."""

    def stored(name: str, content: bytes = b"") -> dict[str, str]:
        (folder / name).write_bytes(content)
        return {"name": name, "sha256": hashlib.sha256(content).hexdigest()}

    def tensor(name: str, dtype: str, shape: Sequence[int]) -> dict[str, Any]:
        return {"name": name, "dtype": dtype, "shape": shape}

    def graph(name: str, source: object, output: object, multiply_adds: float) -> dict[str, Any]:
        ends = {"input": source, "features": output, "multiply_adds": int(multiply_adds)}
        return {"file": stored(name), "scores": tensor("scores", "float32", [CLASSES]), **ends}

    pixels, features = tensor("pixels", "uint8", SHAPE), tensor("features", "float16", SHAPE[::-1])
    probes = Probes(np.zeros((8, *SHAPE), np.uint8), np.zeros((2, 8, CLASSES), np.float32))
    # A learned gate, as `optimize` writes, that equals the top probability.
    weights = dict.fromkeys(GateWeights.model_fields, 0) | {[*GateWeights.model_fields][1]: 1}
    manifest = {
        "format_version": 3,
        "name": "timed",
        "labels": [f"class {number}" for number in range(CLASSES)],
        "preprocessing": {"size": SHAPE[0], "mean": [0.5] * 3, "std": [0.5] * 3, "squash": True},
        "gate": {"kind": "learned", "weights": [weights]},
        "thresholds": [0.9, 0],
        "precision": "fp16",
        "tolerance": 0.02,
        "max_batch": 32,
        "checkpoint": stored("checkpoint", save({})),
        "probes": stored("probes", probes.to_bytes()),
        "segments": [graph("early", pixels, features, 1e8), graph("full", features, None, 17e9)],
        "main_stream": graph("main", pixels, None, 17e9),
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))


if __name__ == "__main__":
    from dfbnet.cli import main

    # With no driver, nvImageCodec makes no decoder, and the CPU decodes.
    TimedGpu(scale=0).install()
    main()
