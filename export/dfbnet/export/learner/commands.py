"""`dfbnet learn`."""

import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Annotated

from typer import Argument, Option, echo

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import check_fractions, check_min_recall
from dfbnet.engines.bundle.manifest import MAX_BATCH_LIMIT
from dfbnet.engines.cli import options
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.learning.notes import check_learnable
from dfbnet.engines.terminal import printable
from dfbnet.export.optimizer.settings import BATCH_SIZE_HELP, BRANCH_FROM_HELP, TRAIN_MINUTES_HELP

log = logging.getLogger(__name__)

_BOUND = "The share of answers that may change. By default the server's."
_MIN_PHOTOS = "For the first round. By default 20 over the bound, which is 1,000 at 2%."


def learn(
    bundle: Annotated[Path, Argument(help="The bundle to improve, in its folder.")],
    data: Annotated[Path, Option(help="The folder of `serve --learn`, or any folder of images.")],
    once: Annotated[bool, Option("--once", help="Run one round now, and end.")] = False,
    max_disagreement: Annotated[float | None, Option(help=_BOUND)] = None,
    min_recall: options.MinRecallOption = None,
    min_photos: Annotated[
        int | None, Option(min=1, envvar="DFBNET_MIN_PHOTOS", help=_MIN_PHOTOS)
    ] = None,
    branch_from: Annotated[
        list[str] | None, Option(envvar="DFBNET_BRANCH_FROM", help=BRANCH_FROM_HELP)
    ] = None,
    train_minutes: Annotated[
        float | None, Option(min=0, envvar="DFBNET_TRAIN_MINUTES", help=TRAIN_MINUTES_HELP)
    ] = None,
    int8: Annotated[bool, Option(envvar="DFBNET_INT8", help="Try branches in int8.")] = True,
    batch_size: Annotated[
        int | None,
        Option(min=1, max=MAX_BATCH_LIMIT, envvar="DFBNET_BATCH_SIZE", help=BATCH_SIZE_HELP),
    ] = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
    supervised: Annotated[bool, Option("--supervised", hidden=True)] = False,
) -> None:
    """Keep a bundle's exits suited to its traffic. `serve --learn` starts this by itself."""
    from dfbnet.export.learner.loop import POLL_SECONDS, Learner
    from dfbnet.export.learner.photos import locate_sample
    from dfbnet.export.learner.request import Tuning

    check_fractions({"max-disagreement": max_disagreement, "min-recall": min_recall})
    tuning = Tuning(
        backend=backend,
        device=options.parse_device(device),
        threads=threads,
        batch_size=batch_size,
        branch_from=branch_from,
        train_minutes=train_minutes,
    )
    stopping = _stop_signal(supervised)
    _give_way(shares_cores=supervised)
    manifest = Bundle.open(bundle).manifest
    check_min_recall(manifest.task, min_recall)
    check_learnable(manifest)
    if not (folder := locate_sample(data, manifest.name)):
        if once:
            raise DfbnetError(f"{data} holds no images for {manifest.name}")
        log.info("Waiting for a server to keep photos for %s in %s", manifest.name, data)
    while not (folder := folder or locate_sample(data, manifest.name)):
        if stopping.wait(POLL_SECONDS):
            return
    goal = {"max_disagreement": max_disagreement, "min_recall": min_recall}
    overrides = {name: value for name, value in goal.items() if value}
    if outcome := Learner(bundle, folder, tuning, overrides, min_photos, int8, stopping).run(once):
        echo(printable(outcome))


def _stop_signal(supervised: bool) -> Event:
    """A server closes its learner's input to stop it, and so does that server's death."""
    stopping = Event()

    def until_closed() -> None:
        os.read(sys.stdin.fileno(), 1)
        stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: Thread(target=stopping.set).start())
    if supervised:
        Thread(target=until_closed, daemon=True).start()
    return stopping


def _give_way(shares_cores: bool) -> None:
    """The server comes first for the cores, and last for the kernel's killer if memory runs out."""
    if hasattr(os, "nice"):
        os.nice(19)
    if shares_cores and hasattr(os, "sched_setaffinity"):
        # Threads that wait for each other all stall whenever the server takes a core from one.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-max(1, usable_cores() // 2) :])
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
