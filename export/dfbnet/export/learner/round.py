"""One round: optimise the bundle on the sample, and publish the new version if it is faster."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from dfbnet.engines.budget.policy import goal_of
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
from dfbnet.export.learner.request import CANDIDATE, RoundRequest, RoundResult
from dfbnet.export.learner.sample import count_images, recent_images
from dfbnet.export.optimizer.incumbent import Incumbent
from dfbnet.export.optimizer.pipeline import improve
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.export.optimizer.sample import TooFewImagesError
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.staging import publish
from dfbnet.export.target import WITH_INT8


def learn_once(request: RoundRequest) -> RoundResult:
    require_own_manifests(request.bundle)
    with scratch_folder(request.bundle, CANDIDATE) as candidate:
        return _learn(request, candidate)


def _learn(request: RoundRequest, candidate: Path) -> RoundResult:
    present, folder = Bundle.open(request.bundle), TrafficFolder(request.sample)
    manifest, config = present.manifest, request.config
    resizing = manifest.served_resizing(config.exact_resize)
    search = request.search.model_copy(update={"device": request.device()})
    if source := request.source:
        images = count_images(source)
    else:
        images = _take_snapshot(folder, config.since, request.snapshot)

    def served_scores(image: ImageFile) -> Scores | None:
        if source:
            return None
        with suppress(FileNotFoundError):
            stored = Path(str(image)).with_suffix(".scores").read_bytes()
            return unpack_scores(stored, manifest, resizing)
        return None

    goal = goal_of(present, config.max_disagreement, config.min_recall)
    # The optimiser takes a bound on tags as the share of them in common.
    min_recall = round(1 - goal.bound, 12) if goal.risk == "tag_mismatch" else goal.min_recall
    floats = manifest.full_model_precision
    settings = OptimizerSettings(
        str(request.bundle.absolute()),
        source.name if source else request.snapshot,
        candidate,
        column=source.column if source else None,
        max_disagreement=goal.bound,
        min_recall=min_recall,
        precision=WITH_INT8[floats] if request.allows_int8 else floats,
        exact_resize=resizing == "exact",
        keep_scores=request.cache / "scores",
        **dict(search),
    )
    try:
        result = improve(settings, Incumbent(present, served_scores))
        new = _replace(present, Bundle.open(candidate))
    except (NoGainError, TooFewImagesError) as reason:
        return RoundResult(
            outcome=f"No new version from {images:,} images: {reason}", images=images
        )
    outcome = (
        f"Version {new.manifest.version}, from {images:,} images, is certified for {goal} "
        f"(provisionally, as one of repeated attempts), and gives {result.speedup:.2f}x"
    )
    return RoundResult(outcome=outcome, images=images)


def _take_snapshot(folder: TrafficFolder, since: int, snapshot: Path) -> int:
    """Copies each image with its scores beside it. Returns the number of images."""
    snapshot.mkdir(parents=True)
    count = 0
    for image in recent_images(folder, since):
        # The server may have removed it meanwhile, and most images have no scores.
        with suppress(FileNotFoundError):
            # Names keep their order, by which bursts are found.
            copy_file(image, copy := snapshot / f"{count:09}{image.suffix}")
            count += 1
            copy_file(folder.scores_of(image), copy.with_suffix(".scores"))
    return count


def _replace(present: Bundle, new: Bundle) -> Bundle:
    old = present.manifest
    # The new export would get an id of its own, and so lose an older bundle's error budget.
    same_model = {"main_stream_id": old.network_id}
    with FileLock(present.folder / LOCK):
        if read_manifest(present.folder / MANIFEST).version != old.version:
            raise DfbnetError(f"{present.folder} got another version during the round")
        new = replace(new, manifest=new.manifest.model_copy(update=same_model))
        # A rollback must lead to the version that was in service, even if that has no certificate.
        return publish(new, present.folder, keep_outgoing=True)
