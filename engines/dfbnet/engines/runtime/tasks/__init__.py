"""A file for each task. `runtime/task.py` says what they all must do."""

from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.runtime.task import Task
from dfbnet.engines.runtime.tasks.confidence_cut import ConfidenceCut
from dfbnet.engines.runtime.tasks.filter import Filter
from dfbnet.engines.runtime.tasks.many_labels import ManyLabels
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL, LearnedOneLabel
from dfbnet.engines.runtime.tasks.top_with_flags import TopWithFlags


def task_of(metadata: ModelMetadata) -> Task:
    spec, gate = metadata.task, metadata.gate
    if spec == ONE_LABEL.spec:
        return LearnedOneLabel(gate) if gate.weights or gate.guard else ONE_LABEL
    if spec.is_raw:
        return Filter(metadata)
    if spec.accept_above:
        return ConfidenceCut(metadata)
    return ManyLabels(metadata) if spec.is_multi_label else TopWithFlags(metadata)
