"""Batch jobs without dfbnet. Each takes a list of images, and prints its seconds of work.

Loading a model and starting Ray are left out of that time.
"""

import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from PIL import Image

from dfbnet.engines.bundle.bundle import MANIFEST, read_manifest
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.resizing import RESIZERS, Resize

# On a CPU, a ViT-B is no faster at any other batch size.
_BATCH = 4
_CHUNK = 32


def _decode(paths: Sequence[str], preprocessing: Preprocessing, resize: Resize) -> None:
    for path in paths:
        to_pixels(Path(path).read_bytes(), preprocessing, resize=resize)


def bare_pool(paths: list[str], bundle: str) -> float:
    """A process for each core, with dfbnet's own decoding. The pixels are thrown away."""
    manifest = read_manifest(Path(bundle, MANIFEST))
    resize = RESIZERS[manifest.resizing("exact")]
    chunks = (paths[start : start + _CHUNK] for start in range(0, len(paths), _CHUNK))
    started = monotonic()
    with ProcessPoolExecutor(usable_cores()) as pool:
        list(
            pool.map(partial(_decode, preprocessing=manifest.preprocessing, resize=resize), chunks)
        )
    return monotonic() - started


class _TorchClassifier:
    """A transformers folder, in PyTorch."""

    def __init__(self, folder: str) -> None:
        import torch
        from transformers import AutoModelForImageClassification

        torch.set_num_threads(usable_cores())
        self._model = AutoModelForImageClassification.from_pretrained(folder).eval()
        self._loaded = monotonic()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        import torch

        with torch.inference_mode():
            classes = self._model(torch.tensor(np.asarray(batch["pixels"]))).logits.argmax(1)
        return {"class": classes.numpy(), "seconds": [monotonic() - self._loaded] * len(classes)}


def _prepare(processor: Any, row: dict[str, Any]) -> dict[str, Any]:
    return {"pixels": processor(row["image"], return_tensors="pt").pixel_values[0].numpy()}


def _processor(folder: str) -> Any:
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder)


def data_loader(paths: list[str], folder: str) -> float:
    from torch.utils.data import DataLoader, Dataset

    class ImageFiles(Dataset[dict[str, Any]]):
        def __len__(self) -> int:
            return len(paths)

        def __getitem__(self, index: int) -> dict[str, Any]:
            return _prepare(processor, {"image": Image.open(paths[index]).convert("RGB")})

    processor, network = _processor(folder), _TorchClassifier(folder)
    batches = DataLoader(ImageFiles(), _BATCH, num_workers=usable_cores())
    return float(max(network(batch)["seconds"][0] for batch in batches))


def ray_data(paths: list[str], folder: str) -> float:
    """Laid out as Ray's example of batch inference: read, map to tensors, then an actor."""
    import ray

    # The actor holds one CPU, and reading needs another, if only in Ray's accounting.
    ray.init(address="local", num_cpus=usable_cores() + 1, include_dashboard=False)
    try:
        images = ray.data.read_images(paths, mode="RGB").map(partial(_prepare, _processor(folder)))
        answers = images.map_batches(
            _TorchClassifier,
            fn_constructor_args=(folder,),
            batch_size=_BATCH,
            compute=ray.data.ActorPoolStrategy(size=1),
        ).take_all()
    finally:
        ray.shutdown()
    assert len(answers) == len(paths)
    return float(max(answer["seconds"] for answer in answers))


if __name__ == "__main__":
    name, listed, *arguments = sys.argv[1:]
    print(globals()[name](Path(listed).read_text().splitlines(), *arguments))
