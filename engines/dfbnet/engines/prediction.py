"""One image's answer."""

from dataclasses import dataclass, field
from typing import Any

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.runtime.task import Scores, Task, ranked
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.engines.runtime.thresholds import Thresholds


@dataclass(slots=True, eq=False)
class Prediction:
    label: str
    class_id: int
    confidence: float
    # The last exit that ran, from 1.
    exit: int
    fused: bool
    thresholds: Thresholds
    model: str
    probabilities: Scores = field(repr=False)
    _labels: tuple[str, ...] = field(repr=False)
    _task: Task = field(default=ONE_LABEL, repr=False)
    # The caller gave its own thresholds, so the error budget does not cover this answer.
    outside_bound: bool = False

    @property
    def tag_ids(self) -> list[int]:
        """The classes of the flags or tags that are raised, the likeliest first."""
        return self._task.tags(self.probabilities)

    @property
    def tags(self) -> list[dict[str, Any]]:
        """The raised flags or tags, in the form of `top`."""
        return self._listed(self.tag_ids)

    def to_dict(self, top_k: int = 5) -> dict[str, Any]:
        """The answer as `POST /classify` gives it."""
        answer = {
            "label": self.label,
            "class_id": self.class_id,
            "confidence": self.confidence,
            "exit": self.exit,
            "fused": self.fused,
            "top": self._listed(ranked(self.probabilities, top_k).tolist()),
            "thresholds": list(self.thresholds),
            "model": self.model,
        }
        if self.outside_bound:
            answer["outside_bound"] = True
        return answer | {"tags": self.tags} if self._task.spec.has_tags else answer

    def _listed(self, classes: list[int]) -> list[dict[str, Any]]:
        return [
            {
                "label": self._labels[class_id],
                "class_id": class_id,
                "probability": self.probabilities.item(class_id),
            }
            for class_id in classes
        ]


def prediction_from(
    metadata: ModelMetadata,
    task: Task,
    probabilities: Scores,
    class_id: int,
    exit_number: int,
    fused: bool,
    thresholds: Thresholds,
    outside_bound: bool = False,
) -> Prediction:
    return Prediction(
        metadata.labels[class_id],
        class_id,
        probabilities.item(class_id),
        exit_number,
        fused,
        thresholds,
        metadata.name,
        probabilities,
        metadata.labels,
        task,
        outside_bound,
    )
