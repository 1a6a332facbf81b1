"""The requested bound: proved by `optimize` and `calibrate`, or held by an error budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from dfbnet.engines.bundle.certificate import Certificate, Risk
from dfbnet.engines.bundle.task_spec import TaskSpec
from dfbnet.engines.errors import DfbnetError

MAX_DISAGREEMENT, MIN_RECALL = 0.02, 0.95
NO_RULE = (
    "every image needs the model's own outputs, so none can leave early. To rule some out, pass "
    "--keep-if to `dfbnet optimize`"
)


@dataclass(frozen=True)
class Goal:
    risk: Risk
    bound: float
    confidence: float
    # For each flag separately. None if there are no flags.
    min_recall: float | None = None

    @classmethod
    def for_task(
        cls,
        task: TaskSpec,
        max_disagreement: float | None,
        min_recall: float | None,
        confidence: float,
        earlier: Certificate | None = None,
    ) -> Self:
        """A value that is not given comes from the `earlier` certificate, or else the default."""
        recall = min_recall or (earlier and earlier.min_recall) or MIN_RECALL
        of_flags = recall if task.flags else None
        if task.is_multi_label and min_recall:
            return cls("tag_mismatch", round(1 - min_recall, 12), confidence, of_flags)
        certified = earlier.bound if earlier and earlier.risk == "disagreement" else None
        bound = max_disagreement or certified or MAX_DISAGREEMENT
        return cls("disagreement", bound, confidence, of_flags)

    def __str__(self) -> str:
        claim = f"at most {self.bound * 100:g}% {self.risk.replace('_', ' ')}"
        if self.risk == "tag_mismatch":
            claim = f"{100 - self.bound * 100:g}% of tags in common"
        if self.min_recall:
            claim += f" and {self.min_recall * 100:g}% recall"
        return f"{claim} at {self.confidence * 100:g}% confidence"


def check_fractions(by_option: Mapping[str, float | None]) -> None:
    for option, value in by_option.items():
        if value is not None and not 1e-9 <= value <= 1 - 1e-9:
            raise DfbnetError(f"--{option} must lie between 0 and 1 (0.01 is 1%), not {value:g}")


def check_min_recall(task: TaskSpec, min_recall: float | None) -> None:
    if min_recall and not task.has_recall:
        raise DfbnetError(
            "--min-recall is for flags and tags, or a filter's rules, and this model has none; "
            "`dfbnet optimize` takes --flag LABEL, --multi-label or --keep-if RULE"
        )
