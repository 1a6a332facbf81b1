"""Comparing an answer with the full model's, and adding up what was found."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.runtime.task import Scores, Task


@dataclass(frozen=True)
class Finding:
    # 1 if the answer changed, or the share of its tags that did.
    loss: float
    # Indices into the task's flags.
    lost_flags: list[int]
    # The full model's top class or tags, where the answer lacks them.
    lost_classes: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, task: Task, risk: Risk, answer: Scores, full: Scores) -> Self:
        ours, theirs = task.decide(answer), task.decide(full)
        if not (loss := float(task.losses(ours, theirs, risk))):
            return cls(0, [])
        lost = np.flatnonzero(task.flagged(theirs) & ~task.flagged(ours)).tolist()
        images, classes = task.classes_in(np.asarray(theirs)[None])
        is_kept = task.gives(np.asarray(ours)[None], images, classes)
        return cls(loss, lost, classes[~is_kept].tolist())


@dataclass
class Findings:
    """Totals since a load. Each audit is weighted by the number of answers that it stands for."""

    answers: int = 0
    audits: int = 0
    changed: float = 0
    by_class: Counter[int] = field(default_factory=Counter)
    # By flag index: the audits that found the flag lost.
    lost_flags: Counter[int] = field(default_factory=Counter)

    def add(self, finding: Finding, weight: float) -> None:
        self.audits += 1
        if finding.loss:
            self.changed += weight * finding.loss
            self.by_class.update(dict.fromkeys(finding.lost_classes, round(weight)))
            self.lost_flags.update(finding.lost_flags)

    def copy(self) -> Self:
        return replace(self, by_class=self.by_class.copy(), lost_flags=self.lost_flags.copy())
