"""`dfbnet learn`, as a user starts it and as a server does."""

import logging
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event, Thread
from typing import Annotated

from typer import Argument, BadParameter, Context, Option, Typer, echo

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import check_fractions, check_min_recall
from dfbnet.engines.bundle.manifest import MAX_BATCH_LIMIT
from dfbnet.engines.child_process import explain
from dfbnet.engines.cli import options
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.learning.messages import LearnerLaunch, check_learnable
from dfbnet.engines.learning.traffic_folder import TrafficFolder
from dfbnet.engines.sources.listing import WithColumn
from dfbnet.engines.terminal import printable
from dfbnet.export.optimizer.settings import BATCH_SIZE_HELP, BRANCH_FROM_HELP, TRAIN_MINUTES_HELP

log = logging.getLogger(__name__)

_DATA = f"The folder of `serve --learn`, or any other images. {options.SOURCE_HELP}"
_MAX_DISAGREEMENT = "The share of answers that may change. By default the server's."
_MIN_IMAGES = "The images that the first round needs. By default 20 / bound (1,000 at 2%)."


def learn(
    context: Context,
    bundle: Annotated[Path, Argument(help="The bundle that gets the new versions.")],
    data: Annotated[str, Option(help=_DATA, metavar="SOURCE")],
    once: Annotated[bool, Option("--once", help="Run one round now, and exit.")] = False,
    min_photos: Annotated[
        int | None, Option(min=1, envvar="DFBNET_MIN_PHOTOS", help=_MIN_IMAGES)
    ] = None,
    column: options.ColumnOption = None,
    max_disagreement: Annotated[float | None, Panel.BOUND.option(_MAX_DISAGREEMENT)] = None,
    min_recall: options.MinRecallOption = None,
    branch_from: Annotated[
        list[str] | None, Panel.SEARCH.option(BRANCH_FROM_HELP, envvar="DFBNET_BRANCH_FROM")
    ] = None,
    train_minutes: Annotated[
        float | None, Panel.SEARCH.option(TRAIN_MINUTES_HELP, min=0, envvar="DFBNET_TRAIN_MINUTES")
    ] = None,
    int8: Annotated[
        bool, Panel.SEARCH.option("Try branches in int8.", envvar="DFBNET_INT8")
    ] = True,
    batch_size: Annotated[
        int | None,
        Panel.HARDWARE.option(
            BATCH_SIZE_HELP, min=1, max=MAX_BATCH_LIMIT, envvar="DFBNET_BATCH_SIZE"
        ),
    ] = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Retrain a bundle's exits as its traffic changes. `serve --learn` starts this by itself."""
    from dfbnet.export.learner.loop import POLL_SECONDS, Learner
    from dfbnet.export.learner.request import SearchOptions
    from dfbnet.export.learner.sample import is_folder_of_images, locate_sample, state_folder

    check_fractions({"max-disagreement": max_disagreement, "min-recall": min_recall})
    search = SearchOptions(
        backend=backend,
        device=options.parse_device(device),
        threads=threads,
        batch_size=batch_size,
        branch_from=branch_from,
        train_minutes=train_minutes,
    )
    launch, stopping = context.find_object(LearnerLaunch), _stop_on_signals()
    _lower_priority(shares_cores=launch is not None)
    manifest = Bundle.open(bundle).manifest
    check_min_recall(manifest.task, min_recall)
    check_learnable(manifest)
    source = None if launch or is_folder_of_images(data) else WithColumn(data, column)
    if not (folder := state_folder(bundle) if source else locate_sample(Path(data), manifest.name)):
        if once:
            raise DfbnetError(f"{data} holds no images for {manifest.name}")
        log.info("Waiting for a server to sample images for %s in %s", manifest.name, data)
    while not (folder := folder or locate_sample(Path(data), manifest.name)):
        if stopping.wait(POLL_SECONDS):
            return
    goal = {"max_disagreement": max_disagreement, "min_recall": min_recall}
    overrides = {name: value for name, value in goal.items() if value}
    learner = Learner(bundle, folder, search, overrides, min_photos, int8, stopping, source)
    if launch:
        learner.set_up_logs = launch.set_up_logs
    if outcome := learner.run(once):
        echo(printable(outcome))


def learn_for_server(_link: Connection, launch: LearnerLaunch) -> None:
    """A server's child. It goes through the command, so that the same variables apply."""
    from dfbnet.export.learner.loop import record_fatal_error

    launch.set_up_logs()
    # Rich would draw progress bars over the server's log.
    os.environ["TTY_COMPATIBLE"] = "0"
    program = Typer(add_completion=False, pretty_exceptions_enable=False)
    program.command()(learn)
    try:
        program([], obj=launch, default_map=vars(launch), standalone_mode=False)
    except Exception as error:
        cause = error.format_message() if isinstance(error, BadParameter) else explain(error)
        log.error("%s", cause)
        record_fatal_error(TrafficFolder(launch.data), cause)
        sys.exit(1)


def _stop_on_signals() -> Event:
    stopping = Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # On a thread, since the handler may interrupt code that holds the event's lock.
        signal.signal(number, lambda *_: Thread(target=stopping.set).start())
    return stopping


def _lower_priority(shares_cores: bool) -> None:
    """The server gets the cores first, and the learner is killed first if memory runs out."""
    os.nice(19)
    if shares_cores and hasattr(os, "sched_setaffinity"):
        # Threads that wait for each other all stall whenever the server takes a core from one.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-max(1, usable_cores() // 2) :])
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
