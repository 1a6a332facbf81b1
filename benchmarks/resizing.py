"""The server's resizing against Pillow's: the CPU time of a photo, and the answers that change."""

from collections.abc import Sequence
from pathlib import Path
from time import thread_time
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.resizing import Resize, resize_exactly, resize_quickly
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes
from dfbnet.engines.terminal import run_program, track
from support.photos import EnlargeOption, read_photos


def answers(model: Model, pairs: Sequence[Sequence[Pixels]]) -> Classes:
    """For the first image of each pair, and for the second."""
    with model:
        thresholds = [model.resolve(None)] * 2
        rows = (model.chain.complete(pair, thresholds) for pair in track(pairs, "Classifying"))
        return np.array([[row.top for row in pair] for pair in rows]).T


def resizing(
    bundle: Path,
    data: Annotated[Path, typer.Option(help="Photos.")],
    enlarge: EnlargeOption = False,
    count: Annotated[int, typer.Option(min=1, max=10_000)] = 800,
) -> None:
    """The two take turns on each photo, from its file's bytes to the model's pixels."""
    cascade = Model.load(bundle)
    preprocessing = cascade.bundle.manifest.preprocessing
    photos, ways = read_photos(data, count, enlarge), [resize_exactly, resize_quickly]
    seconds = dict.fromkeys(ways, 0.0)
    pixels: dict[Resize, list[Pixels]] = {way: [] for way in ways}
    for photo in photos:
        # Neither always finds the caches warm.
        ways.reverse()
        for way in ways:
            started = thread_time()
            pixels[way].append(to_pixels(photo, preprocessing, resize=way))
            seconds[way] += thread_time() - started
    exact, quick = (1000 * time / len(photos) for time in seconds.values())
    pairs = list(zip(*pixels.values(), strict=True))
    levels = np.mean([abs(one.astype(int) - other).mean() for one, other in pairs])
    print(f"{quick:.2f} ms a photo against Pillow's {exact:.2f} ms, or {quick / exact:.0%}")
    print(f"Pixels differ by {levels:.3f} levels on average")

    full, served = (answers(model, pairs) for model in (cascade.load_full_model(), cascade))
    print(f"Of {len(photos)} answers, these differ from the full model's with Pillow:")
    print(f"  the full model's, resized quickly  {(full[1] != full[0]).sum()}")
    print(f"  the cascade's, with Pillow          {(served[0] != full[0]).sum()}")
    print(f"  the cascade's, resized quickly      {(served[1] != full[0]).sum()}")


if __name__ == "__main__":
    run_program(lambda: typer.run(resizing))
