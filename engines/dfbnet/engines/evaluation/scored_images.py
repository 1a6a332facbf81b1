"""A user's folder of images, run once through every exit."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError, UnreadableError
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.digests import are_among, seen_images
from dfbnet.engines.images.folders import left_out, require_few_skipped
from dfbnet.engines.images.groups import group_files, thumbnail
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.row import ImageRow
from dfbnet.engines.runtime.task import Classes, Decisions
from dfbnet.engines.terminal import track

log = logging.getLogger(__name__)

_DECODED_FOR_EACH_DECLINED = 10


@dataclass(frozen=True)
class ScoredImages:
    paths: list[ImageFile]
    answers: ExitAnswers
    truth: Classes | None
    skipped: list[ImageFile]
    # For each image, a number that it shares with its near-duplicates.
    groups: Classes
    # How many readable images were no new evidence, by reason.
    discounted: dict[str, int] = field(default_factory=dict)

    @property
    def group_count(self) -> int:
        return len(np.unique(self.groups))

    def is_wrong(self, given: Decisions) -> NDArray[np.bool_]:
        """Compared with the labels or, without them, with the full model."""
        if self.truth is None:
            return self.answers.changed(given)
        return np.not_equal(self.answers.task.top(given), self.truth)


@dataclass(frozen=True)
class ScoredFolder:
    """Every readable file, with the training images marked: they would void a certificate."""

    everything: ScoredImages
    # Whether the exits were trained on the image, or on a near-duplicate of it.
    trained_on: NDArray[np.bool_]

    def fresh(self) -> ScoredImages:
        whole, trained_on = self.everything, int(self.trained_on.sum())
        if not len(kept := np.flatnonzero(~self.trained_on)):
            raise DfbnetError(
                "the exits were trained on all these images, or on near-duplicates; use others"
            )
        if trained_on:
            log.info("Skipped %d images that trained the exits, or are near them", trained_on)
        groups = whole.groups[kept]
        return ScoredImages(
            [whole.paths[index] for index in kept.tolist()],
            whole.answers.select(kept),
            None if whole.truth is None else whole.truth[kept],
            whole.skipped,
            groups,
            {"trained_on": trained_on, "duplicates": len(kept) - len(np.unique(groups))},
        )


def score_images(model: Model, paths: Sequence[ImageFile], truth: Classes | None) -> ScoredImages:
    folder = score_folder(model, paths, truth)
    if count := folder.trained_on.sum():
        log.warning("The exits were trained on %d of these images, which flatters them", count)
    return folder.everything


def score_files(
    model: Model, paths: Sequence[ImageFile], on_scored: Callable[[ImageFile, ImageRow], None]
) -> ExitAnswers:
    """Every exit's answer. A file that cannot be decoded or scored is logged, with NaN gates."""
    exits, task = model.bundle.manifest.exits, model.chain.task
    # Filled image by image, so that memory does not grow with the number of classes.
    gates = np.full((exits, len(paths)), np.nan)
    decisions = np.zeros((exits + 1, len(paths)), task.dtype)
    missed, tops = np.ones((exits - 1, len(paths))), np.zeros(decisions.shape, np.float32)
    numbers = track(range(len(paths)), "Scoring images")
    for index, row in zip(numbers, model.run_files(paths, (1.0,) * exits), strict=True):
        try:
            row.answer()
        except UnreadableError as error:
            raise left_out(paths[index], error) from error
        except (ImageError, ScoreError) as error:
            log.warning("Skipped %s: %s", paths[index], error)
            continue
        one = ExitAnswers.from_scores(np.array(row.scores)[:, None], task)
        gates[:, index], decisions[:, index] = one.confidences[:, 0], one.decisions[:, 0]
        missed[:, index : index + 1], tops[:, index : index + 1] = one.missed_scores, one.top_scores
        on_scored(paths[index], row)
    return ExitAnswers(gates, decisions, task, missed_scores=missed, top_scores=tops)


def with_gpu_decoding(
    answers: ExitAnswers, model: Model, paths: Sequence[ImageFile], decode_on: DecodeOn
) -> tuple[ExitAnswers, str | None]:
    """Adds the answers under the GPU's decoder, if it will be used, and returns its name."""
    if (on_gpu := model.for_gpu_proof(decode_on)) is None:
        return answers, None
    decoder = on_gpu.chain.decoder
    assert decoder
    log.info("Scoring the images again, as the GPU decodes them")
    decoded = score_files(on_gpu, paths, lambda *_: None)
    # The CPU decodes what the GPU declines, and too much of that is no proof of the GPU's.
    if decoder.decoded <= _DECODED_FOR_EACH_DECLINED * decoder.declined:
        counts = decoder.decoded, decoder.declined
        log.info(
            "Decoding will stay on the CPU: the GPU decoded %d files, and declined %d", *counts
        )
        return answers, None
    return replace(answers, gpu_decoded=decoded), decoder.name


def score_folder(model: Model, paths: Sequence[ImageFile], truth: Classes | None) -> ScoredFolder:
    seen = seen_images(model.bundle.path(model.bundle.manifest.checkpoint))
    thumbnails: list[Pixels] = []

    def recognise(path: ImageFile, row: ImageRow) -> None:
        assert isinstance(row.pixels, np.ndarray), "the model must decode on the CPU"
        thumbnails.append(thumbnail(row.pixels))

    answers = score_files(model, paths, recognise)
    scored = np.isfinite(answers.confidences[0])
    kept, skipped = np.flatnonzero(scored), np.flatnonzero(~scored)
    if not len(kept):
        raise DfbnetError(f"none of the {len(paths)} images could be scored")
    require_few_skipped(len(skipped), len(paths))
    if len(skipped):
        log.warning("Skipped %d of %d images", len(skipped), len(paths))
    readable = [paths[index] for index in kept.tolist()]
    groups = group_files(readable, thumbnails)
    everything = ScoredImages(
        readable,
        answers.select(kept),
        None if truth is None else truth[kept],
        [paths[index] for index in skipped.tolist()],
        groups,
    )
    is_seen = are_among(seen, readable, model.bundle.manifest.preprocessing)
    return ScoredFolder(everything, np.isin(groups, groups[is_seen]))
