"""A forecast of a batch job on an RTX 4090, from JPEG to answer, against the full model.

A job runs at the slowest of three rates: the decoders', the chain's and its main process's.
"""

import io
import tempfile
from collections.abc import Iterator
from itertools import cycle, product
from pathlib import Path
from time import perf_counter, thread_time
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.resizing import resize_quickly
from dfbnet.engines.model import Model
from support.timed_gpu import TimedGpu, decoded_images, write_bundle

SIZES, CORES = ((500, 375), (1080, 1080), (1920, 1080), (4032, 3024)), (4, 16, 32)
# An A100 decodes about 7,000 ImageNet JPEGs a second in batches (pytorch/vision issue 8496). An
# RTX 4090's hardware is assumed to do as many pixels, and to take no time from the model.
GPU_PIXELS_A_SECOND = 7_000 * 500 * 375
_IMAGES_OF_A_SIZE, _QUEUE = 24, 16_384


def job_rate(
    chain: float, main_process: float, decode_seconds: float, cores: int, gpu: float
) -> float:
    """In images a second. One core is the main process's."""
    return min(chain, main_process, (cores - 1) / decode_seconds + gpu)


def mosaic(images: Iterator[Path], width: int, height: int) -> bytes:
    """Tiles images at their own size. An enlarged one would be smooth, and too quick to decode."""
    canvas, file = Image.new("RGB", (width, height)), io.BytesIO()
    for corner in product(range(0, width, 400), range(0, height, 400)):
        canvas.paste(Image.open(next(images)), corner)
    canvas.save(file, "JPEG", quality=90)
    return file.getvalue()


def decoding_seconds(files: list[bytes], preprocessing: Preprocessing) -> float:
    started = thread_time()
    for file in files:
        to_pixels(file, preprocessing, resize=resize_quickly)
    return (thread_time() - started) / len(files)


def chain_rate(model: Model) -> float:
    images = decoded_images()
    queue = images * (_QUEUE // len(images))
    started = perf_counter()
    model.chain.complete(queue, [model.resolve(None)] * len(queue))
    return len(queue) / (perf_counter() - started)


def forecast(
    data: Annotated[Path, typer.Option(help="Images of 400 pixels or more on each side.")],
    job_us: Annotated[float, typer.Option(help="The main process's time, as `shards` prints it.")],
    rates: Annotated[
        tuple[float, float] | None,
        typer.Option(help="Images/s of a full model and its cascade, in place of ViT-B/16's."),
    ] = None,
) -> None:
    """Forecast a job on an RTX 4090, from a simulated GPU and the decoding time on one core."""
    TimedGpu(scale=1).install()
    with tempfile.TemporaryDirectory() as folder:
        write_bundle(Path(folder))
        model = Model.load(folder, backend="tensorrt", device=0)
        models = model.load_full_model(), model
    chains = rates or np.median([[*map(chain_rate, models)] for _ in range(3)], axis=0).tolist()
    print(f"The cascade runs {chains[1]:,.0f} images/s, and the full model {chains[0]:,.0f}")
    print("Each cell: the speed-up, the cascade's rate, and the speed-up with no GPU decoder")
    images, preprocessing = cycle(find_images(data)), model.bundle.manifest.preprocessing
    for width, height in SIZES:
        files = [mosaic(images, width, height) for _ in range(_IMAGES_OF_A_SIZE)]
        seconds = float(np.median([decoding_seconds(files, preprocessing) for _ in range(5)]))
        cells = []
        for cores in CORES:
            (plain, ours), (plain_alone, ours_alone) = (
                [job_rate(chain, 1e6 / job_us, seconds, cores, gpu) for chain in chains]
                for gpu in (GPU_PIXELS_A_SECOND / (width * height), 0)
            )
            cells.append(
                f"{cores} cores {ours / plain:.2f}x, {ours:,.0f}, {ours_alone / plain_alone:.2f}x"
            )
        print(f"{width}x{height}, {1000 * seconds:.1f} ms:  " + " | ".join(cells))
