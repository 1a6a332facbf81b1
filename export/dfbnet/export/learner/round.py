"""One round, in a process of its own: optimise the bundle on the sample, and publish a winner."""

import os
import pickle
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from dfbnet.engines.bundle.bundle import (
    LOCK,
    MANIFEST,
    Bundle,
    read_manifest,
    require_own_manifests,
)
from dfbnet.engines.bundle.files import copy_file
from dfbnet.engines.bundle.ownership import scratch_folder
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.learning.traffic_folder import TrafficFolder, unpack_scores
from dfbnet.engines.runtime.task import Scores
from dfbnet.engines.terminal import run_program
from dfbnet.export.learner.photos import recent_photos
from dfbnet.export.learner.request import CANDIDATE, Request, Result, goal_of
from dfbnet.export.optimizer.incumbent import Incumbent
from dfbnet.export.optimizer.pipeline import improve
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.export.optimizer.sample import TooFewImagesError
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.staging import publish
from dfbnet.export.target import WITH_INT8


def learn_once(request: Request) -> Result:
    require_own_manifests(request.bundle)
    with scratch_folder(request.bundle, CANDIDATE) as candidate:
        return _learn(request, candidate)


def _learn(request: Request, candidate: Path) -> Result:
    present, folder = Bundle.open(request.bundle), TrafficFolder(request.sample)
    manifest, brief = present.manifest, request.brief
    resizing = manifest.served_resizing(brief.exact_resize)
    tuning = request.tuning.model_copy(update={"device": request.device()})
    photos = _take_snapshot(folder, brief.since, request.snapshot)

    def served_scores(photo: ImageFile) -> Scores | None:
        with suppress(FileNotFoundError):
            stored = Path(str(photo)).with_suffix(".scores").read_bytes()
            return unpack_scores(stored, manifest, resizing)
        return None

    goal = goal_of(present, brief)
    floats = manifest.full_model_precision
    settings = OptimizerSettings(
        str(request.bundle.absolute()),
        request.snapshot,
        candidate,
        max_disagreement=goal.bound,
        min_recall=brief.min_recall if manifest.task.is_multi_label else goal.min_recall,
        precision=WITH_INT8[floats] if request.allows_int8 else floats,
        exact_resize=resizing == "exact",
        keep_scores=request.cache / "scores",
        **dict(tuning),
    )
    try:
        result = improve(settings, Incumbent(present, served_scores))
        new = _replace(present, Bundle.open(candidate))
    except (NoGainError, TooFewImagesError) as reason:
        return Result(outcome=f"No new version from {photos:,} photos: {reason}", photos=photos)
    outcome = (
        f"Version {new.manifest.version}, from {photos:,} photos, is certified for {goal} "
        f"(provisionally, as one of repeated attempts), and gives {result.speedup:.2f}x"
    )
    return Result(outcome=outcome, photos=photos)


def _take_snapshot(folder: TrafficFolder, since: int, snapshot: Path) -> int:
    """Each photo has its scores beside it. Returns how many there are."""
    snapshot.mkdir(parents=True)
    count = 0
    for photo in recent_photos(folder, since):
        # It may have made room meanwhile, and most have no scores.
        with suppress(FileNotFoundError):
            # Names keep their order, by which bursts are found.
            copy_file(photo, copy := snapshot / f"{count:09}{photo.suffix}")
            count += 1
            copy_file(folder.scores_of(photo), copy.with_suffix(".scores"))
    return count


def _replace(present: Bundle, new: Bundle) -> Bundle:
    old = present.manifest
    # The new export would get an id of its own, which an older bundle's account does not know.
    same_model = {"main_stream_id": old.network_id}
    with FileLock(present.folder / LOCK):
        if read_manifest(present.folder / MANIFEST).version != old.version:
            raise DfbnetError(f"{present.folder} got another version during the round")
        new = replace(new, manifest=new.manifest.model_copy(update=same_model))
        # The way back must lead to the version that was beaten, even if that has no certificate.
        return publish(new, present.folder, keep_outgoing=True)


def main() -> None:
    """The request comes on standard input, and the result goes to standard output."""
    request = pickle.load(sys.stdin.buffer)

    def end_with_the_learner() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_the_learner, daemon=True).start()
    # Libraries may print, and must not be taken for the result.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as reply:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            result = learn_once(request)
        except (DfbnetError, OSError, MemoryError) as error:
            result = Result(outcome=str(error) or "it ran out of memory", failed=True)
        reply.write(result.model_dump_json())


if __name__ == "__main__":
    run_program(main)
