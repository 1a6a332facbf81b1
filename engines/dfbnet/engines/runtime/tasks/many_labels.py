"""A tagger: a sigmoid and a threshold for each class."""

from typing import cast, final

import numpy as np

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.runtime.task import Classes, Decisions, Floats, Mask, Scores, sigmoid
from dfbnet.engines.runtime.tasks.tagging import Tagging, is_set

# The number of set bits in each byte. Triton's NumPy has no `bitwise_count`.
_BITS_SET = np.array([byte.bit_count() for byte in range(256)], np.uint8)


@final
class ManyLabels(Tagging):
    """The set of tags whose sigmoids are above their thresholds. A flag is one of them."""

    def __init__(self, metadata: ModelMetadata) -> None:
        cutoffs = np.broadcast_to(metadata.task.tag_thresholds, len(metadata.labels)).tolist()
        own = {flag.class_id: flag.above for flag in metadata.task.flags if flag.above}
        super().__init__(metadata, dict(enumerate(cutoffs)) | own)

    def _odds_of_a_change(self, scores: Scores, log_odds: Floats, sharpness: float) -> Floats:
        if self.gate_spec.kind == "same-decision":
            return cast(Floats, np.exp(-np.abs(log_odds)).sum(axis=-1))
        # Expected tags of only one model / expected tags of both. No tags at all is a full match.
        raised, flips = log_odds > 0, sigmoid(-np.abs(log_odds))
        both = np.where(raised.any(axis=-1), (raised * (1 - flips)).sum(axis=-1), 1)
        return cast(Floats, flips.sum(axis=-1) / both)

    def losses(self, these: Decisions, those: Decisions, risk: Risk) -> Floats:
        if risk != "tag_mismatch":
            return super().losses(these, those, risk)
        ours, theirs = these["raised"], those["raised"]
        one, either = (_BITS_SET[bits].sum(axis=-1) for bits in (ours ^ theirs, ours | theirs))
        return np.asarray(one / np.maximum(either, 1))

    def classes_in(self, decisions: Decisions) -> tuple[Classes, Classes]:
        images, bytes_ = np.nonzero(decisions["raised"])
        rows, bits = np.nonzero(np.unpackbits(decisions["raised"][images, bytes_, None], axis=-1))
        return images[rows], 8 * bytes_[rows] + bits

    def gives(self, decisions: Decisions, images: Classes, classes: Classes) -> Mask:
        return is_set(decisions["raised"][images, classes // 8], classes)

    def _answers_with(self, scores: Scores, classes: Classes) -> Mask:
        return scores[..., classes] > self._cutoffs[classes]

    def describe(self, decision: Decisions, labels: tuple[str, ...]) -> str:
        return self._names_raised(decision, labels) or "no tags"
