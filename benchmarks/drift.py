"""Sends clean images to an audited server, then spoiled ones, and shows when it warns."""

import io
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageFilter

from dfbnet.engines.images.folders import find_images
from dfbnet.engines.terminal import run_program
from server_process import Server, server_process

NOISE = np.random.default_rng(0)
# The alarm is looked at after this many images.
ROUND = 50


def blurred(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(image.width / 32))


def noisy(image: Image.Image) -> Image.Image:
    values = NOISE.normal(np.asarray(image), 25)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def send(server: Server, paths: Sequence[Path], spoil: Callable[[Image.Image], Image.Image]) -> str:
    before = server.finished_audit()
    for start in range(0, len(paths), ROUND):
        for path in paths[start : start + ROUND]:
            file = io.BytesIO()
            spoil(Image.open(path).convert("RGB")).save(file, "PNG")
            server.ask("/classify", file.getvalue())
        audit = server.finished_audit()
        if audit["alarm"]:
            break
    sampled, changed = (audit[key] - before[key] for key in ("sampled", "disagreements"))
    verdict = "alarm" if audit["alarm"] else "quiet"
    return f"{verdict} after {sampled} images, {changed / sampled:.1%} of answers changed"


def drift(
    bundle: Annotated[Path, typer.Argument(help="Calibrated with --max-disagreement.")],
    data: Annotated[Path, typer.Option(help="Images like those it was calibrated on.")],
) -> None:
    """For blur and for noise: all the clean images, then spoiled ones until the alarm."""
    paths = find_images(data)
    random.Random(0).shuffle(paths)
    for spoil in (blurred, noisy):
        with server_process(bundle, "--audit-rate", 1) as server:
            print(f"clean:        {send(server, paths, lambda image: image)}")
            print(f"then {spoil.__name__ + ':':9}{send(server, paths, spoil)}")


if __name__ == "__main__":
    run_program(lambda: typer.run(drift))
