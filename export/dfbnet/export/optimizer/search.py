"""Which exits to keep. The search reads images from the front of the sample, and no others.

The frozen candidates settle which networks the plan has, since every image can judge those by
cross-validation. Training then improves the chosen ones, and is judged on a held-out part.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.export.optimizer.candidates.fine_tuning import fine_tune, is_better, is_worth_tuning
from dfbnet.export.optimizer.candidates.heads import with_own_head
from dfbnet.export.optimizer.candidates.kind import (
    TOO_EXPENSIVE,
    Candidate,
    Context,
    Kind,
    PricedBody,
    TrainingSplit,
)
from dfbnet.export.optimizer.comparison import SearchRound, compare_bodies
from dfbnet.export.optimizer.plan import WORTHWHILE, Plan, rank_plans
from dfbnet.export.optimizer.result import NoGainError
from dfbnet.export.optimizer.scarce_flags import MOST_COMPARED
from dfbnet.export.optimizer.scores import finite
from dfbnet.export.optimizer.targets import Targets

log = logging.getLogger(__name__)

# The most logits of the model that training holds in memory.
_MOST_TARGETS = 10**8
# A sixth of the images is held out from training; or up to a quarter, to have this many.
_FEWEST_HELD_OUT = 200
# With fewer held-out images, tuned exits keep the gates of the frozen ones.
_ENOUGH_FOR_GATES = 600
# A new branch must win by this / sqrt(held-out images): 7% for 200.
_DOUBT_OF_TRAINING = 1


@dataclass(frozen=True)
class Search:
    # None if nothing is cheap enough to try.
    plan: Plan | None = None
    # Each candidate as the only early exit.
    tried: Sequence[Plan] = ()
    # The search took this many images from the front of the sample, and could not score these.
    used: int = 0
    skipped: tuple[ImageFile, ...] = ()
    # The model in int8 with no cascade: a baseline, and also a possible plan.
    int8_alone: Plan | None = None
    # The last round of frozen bodies, if a whole search chose the plan from it.
    compared: SearchRound | None = None
    # The digests of the images that tuned bodies were trained on.
    tuned_on: tuple[int, ...] = ()
    # After a warm start: the digests of all the images that the earlier exits learnt from.
    inherited: tuple[int, ...] = ()

    @property
    def is_warm_start(self) -> bool:
        return bool(self.inherited)

    def require_gain(self) -> None:
        if self.plan is None:
            raise NoGainError("no candidate exit is cheap enough, compared with your model")
        if self.plan.speedup < WORTHWHILE:
            raise NoGainError(
                f"the best exits would give only {self.plan.speedup:.2f}x, as they are too "
                "expensive or too seldom confident. More images, a larger --max-disagreement or "
                "--branch-from may help"
            )
        log.info("Keeping: %s", "; then ".join(item.description for item in self.plan.branches))


def choose_plan(
    context: Context, kinds: Sequence[Kind], bodies: Sequence[PricedBody], goal: Goal
) -> Search:
    if not (cheap := [body for body in bodies if body.cost < TOO_EXPENSIVE]):
        return Search()
    sample, logits = context.sample, context.scorer.logits
    wants_more = any(kind.needs_many_images() for kind in kinds)
    found = compare_bodies(cheap, context.share, logits, len(sample), goal, wants_more)
    targets, budget, used = found.targets, found.budget, found.used
    tried, usable, tuned_on = found.singles + found.dropped, set(targets.images), tuple[int, ...]()
    if not found.plans:
        return Search(skipped=skipped_images(context, {*range(used)} - usable))
    plan = found.plans[0]

    if used == min(context.share.images, MOST_COMPARED) and context.budget.seconds:
        end = max(used, min(context.share.images, _MOST_TARGETS // targets.logits.shape[1]))
        split = _split(context, found, end)
        if plan.has_small_network:
            plan, trained = _with_tuned_exits(context, found, split)
        else:
            plan, trained = _with_new_branches(kinds, found, split)
        tried += trained
        # Even training that diverged has influenced the plan, so the proof loses its images.
        if context.budget.has_trained:
            used, usable = end, usable | {*split.training.images}
        if any(item.priced.body.is_tuned for item in plan.branches):
            tuned_on = sample.digests_of({*split.training.images})

    skipped = skipped_images(context, {*range(used)} - usable)
    alone = _int8_alone(bodies, found.first_targets)
    # Settled before the proof, since proving both and keeping the better would void it.
    # A filter's kept images need the model's exact outputs.
    is_enough = alone and alone.branches[0].disagreement <= budget and not targets.task.spec.is_raw
    if alone and is_enough and alone.merit >= plan.merit:
        alone = alone.unbiased(1)
        return Search(alone, tried, used, skipped, alone)
    return Search(plan.unbiased(budget), tried, used, skipped, alone, found, tuned_on)


def skipped_images(context: Context, numbers: set[int]) -> tuple[ImageFile, ...]:
    for path in (skipped := tuple(context.sample.select(sorted(numbers)).paths)):
        log.warning("Skipped %s: its scores are not finite", path)
    return skipped


def _split(context: Context, found: SearchRound, end: int) -> TrainingSplit:
    """The images up to `end`, with the last of the frozen candidates' targets held out."""
    logits, task, frozen = context.scorer.logits, context.share.task, found.targets
    split = len(frozen) - max(len(frozen) // 6, min(len(frozen) // 4, _FEWEST_HELD_OUT))
    others = range(found.used, end)
    images = [*frozen.images[:split], *(finite(logits, others) if others else ())]
    return TrainingSplit(Targets.of(task, logits, images), frozen, frozen[split:])


def _with_tuned_exits(
    context: Context, found: SearchRound, split: TrainingSplit
) -> tuple[Plan, list[Plan]]:
    """The best plan, with each exit that tuning improves; and each tuned exit alone."""

    def replacing(frozen: Plan, tuned: dict[Candidate, Candidate]) -> Plan:
        held_out, branches = split.held_out, [tuned.get(item, item) for item in frozen.branches]
        gates_of = frozen if len(held_out) < _ENOUGH_FOR_GATES else None
        after = Plan.of(branches, held_out, found.budget, gates_of)
        # The ratio is of the same images, so it does not depend on how easy those happen to be.
        before = Plan.of(frozen.branches, held_out, found.budget, gates_of)
        return replace(after, speedup=frozen.speedup * after.speedup / before.speedup)

    plan, better, singles = found.plans[0], {}, []
    chosen = [item for item in plan.branches if is_worth_tuning(context, item)]
    for place, frozen in enumerate(chosen):
        if tuned := fine_tune(context, frozen, split, share_of_time=1 / (len(chosen) - place)):
            alone = next(item for item in found.singles if item.branches == (frozen,))
            singles.append(replacing(alone, {frozen: tuned}))
            if is_better(tuned, frozen, split):
                better[frozen] = tuned
    if not better:
        return plan, singles
    improved = replacing(plan, better)
    return replace(improved, speedup=max(improved.speedup, plan.speedup)), singles


def _with_new_branches(
    kinds: Sequence[Kind], found: SearchRound, split: TrainingSplit
) -> tuple[Plan, list[Plan]]:
    """The best plan, which has new branches only if they clearly win; and each of them alone."""
    plan, held_out, budget = found.plans[0], split.held_out, found.budget
    if trained := [new for kind in kinds for new in kind.trained_branches(split)]:
        to_beat = Plan.of(plan.branches, held_out, budget).speedup
        ranked = rank_plans([*found.promising, *trained], held_out, budget)
        challenger = next(item for item in ranked if {*item.branches} & {*trained})
        if challenger.speedup > (1 + _DOUBT_OF_TRAINING / len(held_out) ** 0.5) * to_beat:
            plan = challenger
    return plan, [Plan.of([item], held_out, budget) for item in trained]


def _int8_alone(bodies: Sequence[PricedBody], targets: Targets) -> Plan | None:
    """The plan whose one branch is the model in int8. At the threshold 0, nothing else runs."""
    priced = next((item for item in bodies if item.body.is_the_whole_model), None)
    if not priced or not (branch := with_own_head(priced, targets)):
        return None
    return replace(Plan.of([branch], targets, 0), speedup=1 / priced.cost)
