"""The model in int8, with no cascade: what a user could do without us, and a plan of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from dfbnet.models.attach.answers import Targets
from dfbnet.models.attach.candidate import TimedBody
from dfbnet.models.attach.copies import MODEL_IN_INT8
from dfbnet.models.attach.heads import with_own_head
from dfbnet.models.attach.plan import Plan, preference


@dataclass(frozen=True)
class Int8Alone:
    # Its one branch is meant for the threshold 0, at which nothing else runs.
    plan: Plan
    # On the images of the search.
    disagreement: float

    @classmethod
    def among(cls, bodies: Sequence[TimedBody], targets: Targets) -> Self | None:
        copies = (timed for timed in bodies if timed.body.description == MODEL_IN_INT8)
        if not (timed := next(copies, None)) or not (branch := with_own_head(timed, targets)):
            return None
        plan = replace(Plan.of([branch], targets.classes, 0), speedup=1 / timed.cost)
        return cls(plan, float((branch.answers.classes != targets.classes).float().mean()))

    def unless_beaten_by(self, best: Plan, changed: float) -> Plan:
        """Settled before the proof, since proving both and keeping the better would void it."""
        # It is the simpler of equals, so it comes first.
        plans = (self.plan, best) if self.disagreement <= changed else (best,)
        return max(plans, key=preference)
