"""The server's resizing against Pillow's: the CPU time of a photo, and the answers that change."""

from contextlib import closing
from pathlib import Path
from time import thread_time
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.resizing import resize_exactly, resize_quickly
from dfbnet.engines.model import Model
from dfbnet.engines.terminal import run_program, track
from photos import EnlargeOption, read_photos


def resizing(
    bundle: Path,
    data: Annotated[Path, typer.Option(help="Photos.")],
    enlarge: EnlargeOption = False,
    main_only: Annotated[bool, typer.Option("--main-only")] = False,
    count: Annotated[int, typer.Option(min=1, max=10_000)] = 800,
) -> None:
    """The two take turns on each photo, from its file's bytes to the model's pixels."""
    model = Model.load(bundle, main_only=main_only)
    recipe, thresholds = model.bundle.manifest.preprocessing, model.resolve(None)
    photos, ways = read_photos(data, count, enlarge), [resize_exactly, resize_quickly]
    seconds = dict.fromkeys(ways, 0.0)
    pairs: list[list[Pixels]] = []
    for photo in photos:
        pairs.append([])
        # Neither always finds the caches warm.
        ways.reverse()
        for way in ways:
            started = thread_time()
            pairs[-1].append(to_pixels(photo, recipe, resize=way))
            seconds[way] += thread_time() - started
    changed = 0
    with closing(model.chain):
        for pair in track(pairs, "Classifying"):
            one, other = model.chain.complete(pair, [thresholds] * 2)
            changed += one.answer().argmax() != other.answer().argmax()
    exact, quick = (1000 * time / len(photos) for time in seconds.values())
    levels = np.mean([abs(one.astype(int) - other).mean() for one, other in pairs])
    print(
        f"{quick:.2f} ms a photo against Pillow's {exact:.2f} ms, or {quick / exact:.0%}. Pixels "
        f"differ by {levels:.3f} levels on average, and {changed} of {len(photos)} answers change."
    )


if __name__ == "__main__":
    run_program(lambda: typer.run(resizing))
