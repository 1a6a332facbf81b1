"""One stream of `steering.py` through a real server, under a load that never lets it idle."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.images.pixels import Pixels, to_image
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes
from dfbnet.engines.terminal import run_program
from dfbnet.export import default_bundle
from server_process import Server, server_process
from steering import BOUND, Pool, read_images

CLIENTS, IMAGES_PER_REQUEST = 4, 8


def as_base64(pixels: Pixels) -> str:
    to_image(pixels).save(file := io.BytesIO(), "BMP")
    return base64.b64encode(file.getvalue()).decode()


def classify(server: Server, files: list[str], images: Classes) -> list[int]:
    body = json.dumps({"images": [files[image] for image in images], "top_k": 1}).encode()
    results = server.ask("/classify/batch", body, {"Content-Type": "application/json"})["results"]
    return [result["class_id"] for result in results]


def steering_live(
    data: Annotated[Path, typer.Option(help="Clean images for the bundled model.")],
    length: Annotated[int, typer.Option(min=8, help="Images in each phase.")] = 50_000,
) -> None:
    """Compare what a steering server really changed with what it reports."""
    model = Model.load(default_bundle())
    with closing(model.chain):
        clean, harder = read_images(model, data, foreign=None)
        pool = Pool.of(model, clean, harder)
    files, changed = [as_base64(pixels) for pixels in (*clean, *harder)], []
    with (
        server_process(model.bundle.folder, "--max-disagreement", BOUND) as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for images in pool.stream(length, repeats=True, seed=0):
            requests = np.array_split(images, length // IMAGES_PER_REQUEST)
            answers = np.concatenate(list(clients.map(partial(classify, server, files), requests)))
            changed.append(pool.record.select(images).changed(np.array(answers)).mean())
        reported = server.ask("/model")["steering"]
    print(f"Changed: {np.mean(changed):.2%}; by phase", *(f"{share:.2%}" for share in changed))
    print(
        "The server says {disagreement:.2%} ({interval[0]:.2%} to {interval[1]:.2%}), from "
        "{audits} audits; {bypassed} of {answers} bypassed; {compute_saved:.0%} of the time "
        "saved; a slack of {slack:.0f}".format(**reported)
    )


if __name__ == "__main__":
    run_program(lambda: typer.run(steering_live))
