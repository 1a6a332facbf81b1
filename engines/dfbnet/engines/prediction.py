"""One image's answer."""

from dataclasses import dataclass, field
from typing import Any

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.bundle.task_spec import KEPT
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
    # The same as `probabilities`, except for raw outputs: see `Filter`.
    scores: Scores = field(repr=False)
    gate: float = field(repr=False)
    _labels: tuple[str, ...] = field(repr=False)
    _task: Task = field(default=ONE_LABEL, repr=False)
    # The caller gave its own thresholds, so the error budget does not cover this answer.
    outside_bound: bool = False

    @property
    def tag_ids(self) -> list[int]:
        """The classes of the flags or tags that are raised, the likeliest first."""
        return self._task.tags(self.scores)

    @property
    def tags(self) -> list[dict[str, Any]]:
        """The raised flags or tags, in the form of `top`."""
        return self._listed(self.tag_ids)

    @property
    def accepted(self) -> bool | None:
        """Whether `confidence` is above the lowest cut. None if the model has no cut."""
        return self._task.fields(self.scores).get("accepted")

    @property
    def band(self) -> int | None:
        """How many cuts `confidence` is above. None unless the model has several."""
        return self._task.fields(self.scores).get("band")

    @property
    def kept(self) -> bool | None:
        """Whether every rule of a filter holds. None if the model is no filter."""
        return self.class_id == KEPT if self._task.spec.is_raw else None

    @property
    def outputs(self) -> dict[str, Any] | None:
        """A filter's outputs by name, each a number or a list. None if the image left early."""
        return self._task.fields(self.scores).get("outputs")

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
        if self._task.spec.has_tags:
            answer["tags"] = self.tags
        answer.update(self._task.fields(self.scores))
        return answer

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
    scores: Scores,
    class_id: int,
    gate: float,
    exit_number: int,
    fused: bool,
    thresholds: Thresholds,
    outside_bound: bool = False,
) -> Prediction:
    probabilities = task.probabilities(scores, gate)
    return Prediction(
        metadata.labels[class_id],
        class_id,
        probabilities.item(class_id),
        exit_number,
        fused,
        thresholds,
        metadata.name,
        probabilities,
        scores,
        gate,
        metadata.labels,
        task,
        outside_bound,
    )
