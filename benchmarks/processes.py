"""The CPU time that an image costs the owner and the workers, with a back end that is free.

Few cores cannot show how a server scales, but these times say how many a GPU needs. Needs wrk.
"""

import os
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from time import thread_time
from typing import Annotated

import numpy as np
import typer

from baselines.contender import start
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.resizing import resize_quickly
from dfbnet.engines.terminal import run_program
from support.photos import EnlargeOption, read_photos
from support.raw_http import infer_request, post
from support.server_process import children_of

_PHOTOS = 256


def cpu_seconds(pids: list[int]) -> float:
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(row[11]) + int(row[12]) for row in fields) / os.sysconf("SC_CLK_TCK")


def decoding_alone(photos: list[bytes], preprocessing: Preprocessing) -> float:
    """The CPU seconds that a photo takes to its pixels, with no server around it."""
    started = thread_time()
    for photo in photos:
        to_pixels(photo, preprocessing, resize=resize_quickly)
    return (thread_time() - started) / len(photos)


def tensor_request(model: str, images: list[Pixels]) -> bytes:
    values = np.array(images)
    return infer_request(model, "pixels", "UINT8", values.shape, values.tobytes())


def processes(
    bundle: Path,
    data: Annotated[Path, typer.Option(help="Photos.")],
    enlarge: EnlargeOption = False,
    workers: Annotated[int, typer.Option(min=2, max=64)] = 2,
    seconds: Annotated[int, typer.Option(min=1, max=120, help="Of each run.")] = 5,
    rounds: Annotated[int, typer.Option(min=1, max=20)] = 3,
) -> None:
    """The loads take turns on one server, which shares all the cores with wrk."""
    manifest, photos = Bundle.open(bundle).manifest, read_photos(data, _PHOTOS, enlarge)
    name, full = manifest.name, manifest.max_batch
    pixels = [to_pixels(photo, manifest.preprocessing) for photo in photos]
    # For each: the requests, the images in one, and the connections.
    loads = {
        "a full batch of pixels": ([tensor_request(name, pixels[:full])], full, 2 * workers),
        "the pixels of one image": ([tensor_request(name, [item]) for item in pixels], 1, 64),
        "one photo": ([post("/classify", photo) for photo in photos], 1, 64),
    }
    totals = defaultdict[str, np.ndarray](lambda: np.zeros(3))
    alone = []
    cores, kind = sorted(os.sched_getaffinity(0)), f"free_backend --workers {workers}"
    with start(kind, bundle.resolve(), 1, cores, loads["one photo"][0]) as server:
        groups = ([server.process_group], children_of(server.process_group))
        for load, (requests, images, connections) in [*loads.items()] * rounds:
            alone.append(decoding_alone(photos, manifest.preprocessing))
            before = [cpu_seconds(pids) for pids in groups]
            run = server.sending(requests).wrk(connections, seconds)
            spent = np.subtract([cpu_seconds(pids) for pids in groups], before)
            totals[load] += [*spent, run["per_second"] * seconds * images]
    print(f"{'Each request is':26}{'images/s':>10}{'owner, us':>12}{'workers, us':>16}")
    for load, (owner, in_workers, count) in totals.items():
        rate, each = count / seconds / rounds, 1e6 / count
        print(f"{load:26}{rate:10.0f}{owner * each:12.0f}{in_workers * each:16.0f}")
    _, in_workers, count = totals["one photo"]
    print(
        f"Decoding and resizing alone take {1e6 * fmean(alone):.0f} us, "
        f"and a worker {in_workers / count / fmean(alone):.2f} times that"
    )


if __name__ == "__main__":
    run_program(lambda: typer.run(processes))
