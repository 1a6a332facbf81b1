"""Sends clean images to a real server, then spoiled ones, and counts the answers that changed."""

import base64
import io
import json
import random
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageFilter

from dfbnet.engines import Classifier
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.terminal import run_program
from support.server_process import Server, server_process

NOISE = np.random.default_rng(0)
CLIENTS, IMAGES_PER_REQUEST = 4, 8


def blurred(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(image.width / 32))


def noisy(image: Image.Image) -> Image.Image:
    values = NOISE.normal(np.asarray(image), 25)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def as_file(path: Path, spoil: Callable[[Image.Image], Image.Image]) -> bytes:
    spoil(Image.open(path).convert("RGB")).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def classify(server: Server, files: Sequence[bytes]) -> list[int]:
    body = json.dumps({"images": [base64.b64encode(file).decode() for file in files]}).encode()
    results = server.ask("/classify/batch", body, {"Content-Type": "application/json"})["results"]
    return [result["class_id"] for result in results]


def send(server: Server, files: Sequence[bytes], wanted: Sequence[int]) -> str:
    starts = range(0, len(files), IMAGES_PER_REQUEST)
    requests = (files[start : start + IMAGES_PER_REQUEST] for start in starts)
    with ThreadPoolExecutor(CLIENTS) as clients:
        answers = np.concatenate([*clients.map(partial(classify, server), requests)])
    changed = f"{np.mean(answers != wanted):.1%} changed"
    if budget := server.ask("/model")["steering"]:
        return f"{changed}; balance {budget['credit']:.0f}, alarm {budget['alarm']}"
    return changed


def drift(
    bundle: Annotated[Path, typer.Argument(help="Calibrated with --max-disagreement.")],
    data: Annotated[Path, typer.Option(help="Images like those it was calibrated on.")],
) -> None:
    """For blur and for noise, by default and with --fixed-thresholds, each from a fresh start."""
    paths = find_images(data)
    random.Random(0).shuffle(paths)
    spoils = {"clean": Image.Image.copy, "blurred": blurred, "noisy": noisy}
    files = {name: [as_file(path, spoil) for path in paths] for name, spoil in spoils.items()}
    with Classifier.load(bundle, main_only=True) as full:
        wanted = {name: [item.class_id for item in full.classify(files[name])] for name in files}
    for kind in ("blurred", "noisy"):
        for options in ((), ("--fixed-thresholds",)):
            with (
                tempfile.TemporaryDirectory() as cache,
                server_process(bundle, *options, DFBNET_CACHE=cache) as server,
            ):
                for name in ("clean", kind):
                    print(*options or ["By default"], name, send(server, files[name], wanted[name]))


if __name__ == "__main__":
    run_program(lambda: typer.run(drift))
