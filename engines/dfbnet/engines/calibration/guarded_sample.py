"""What a guard does to images that were scored without it."""

from dataclasses import replace

from dfbnet.engines.bundle.task_spec import GuardSpec
from dfbnet.engines.evaluation.scored_images import ScoredImages
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.engines.runtime.thresholds import leaving_at
from dfbnet.engines.terminal import track


def under_guard(guard: GuardSpec | None, model: Model, sample: ScoredImages) -> ScoredImages:
    """A sample keeps no scores, so the early exits run again. The full model does not."""
    if guard is None:
        return sample
    task, answers = task_of(model.bundle.manifest.with_guard(guard)), sample.answers
    gates, early = answers.confidences.copy(), answers.exits - 1
    rows = model.run_files(sample.paths, leaving_at(early - 1, answers.exits))
    for n, row in zip(track(range(len(answers)), "Applying the guard"), rows, strict=True):
        own = gates[:, n : n + 1]
        for index, scores in enumerate(row.scores[:early]):
            earlier = own[index - 1] if index else None
            own[index] = task.guarded(own[index], scores[None], index, earlier)
    return replace(sample, answers=replace(answers, confidences=gates, task=task))
