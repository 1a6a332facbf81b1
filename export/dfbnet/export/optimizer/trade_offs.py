"""What a user would gain by another bound, or by more images. Neither figure is certified."""

from collections.abc import Callable
from dataclasses import replace

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.certify import Proof
from dfbnet.engines.calibration.uncertified import expected_speedup
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.thresholds import Thresholds
from dfbnet.export.optimizer.candidates.heads import with_best_head
from dfbnet.export.optimizer.comparison import SearchRound, changes_allowed
from dfbnet.export.optimizer.plan import Plan
from dfbnet.export.optimizer.result import Optimized, OtherBound
from dfbnet.export.optimizer.scarce_flags import for_the_proof
from dfbnet.export.optimizer.search import Search

# 1%, 3%, 5% and 10%, beside the usual 2%.
_MULTIPLES, _LOOSEST = (0.5, 1.5, 2.5, 5), 0.5
# Errors fall as a power of the images, so each doubling gains this share of what the last did.
_DIMINISHING = 0.8
# Half of fewer images is too few to fit a head to.
_FEWEST_TO_HALVE = 100


def at_other_bounds(
    prove: Callable[[Goal], Proof | None],
    answers: ExitAnswers,
    costs: Costs,
    goal: Goal,
    certified: Thresholds,
    speedup: float,
) -> tuple[OtherBound, ...]:
    """The proof again at each, scaled so that the `certified` thresholds give `speedup`."""

    def ms(thresholds: Thresholds) -> float:
        return costs.ms(answers.replay(thresholds)[0])

    found = []
    for multiple in _MULTIPLES:
        bound, recall = round(goal.bound * multiple, 12), None
        if answers.task.spec.is_raw and goal.min_recall:
            recall = round(1 - (1 - goal.min_recall) * multiple, 12)
        other = replace(goal, bound=bound, min_recall=goal.min_recall if recall is None else recall)
        if max(bound, 0 if recall is None else 1 - recall) <= _LOOSEST and (proof := prove(other)):
            gain = ms(certified) / ms(proof.thresholds)
            found.append(OtherBound(bound=bound, min_recall=recall, speedup=speedup * gain))
    return tuple(found)


def gain_from_twice_the_images(
    search: Search, answers: ExitAnswers, costs: Costs, images: int, goal: Goal
) -> float:
    """More images narrow the proof's margin, and teach the exits. `answers` are the proof's."""
    tested = images - search.used
    more = round(tested * for_the_proof(2 * images, goal) / for_the_proof(images, goal))
    now, then = (expected_speedup(answers, costs, changes_allowed(n, goal)) for n in (tested, more))
    learning = _gain_from_the_last_doubling(search.compared) if search.compared else 1
    return float(max(1, then / now) * max(1, learning) ** _DIMINISHING)


def trade_off_facts(result: Optimized) -> dict[str, str]:
    """Lines of a summary, by heading."""
    facts = {}
    if result.other_bounds:
        each = (
            f"{item.speedup:.2f}x at {100 * item.bound:g}%"
            + (f" and {100 * item.min_recall:g}% recall" if item.min_recall else "")
            for item in result.other_bounds
        )
        facts["Other bounds"] = (
            f"about {', '.join(each)}, with these exits. `dfbnet calibrate` certifies one"
        )
    if more := result.speedup_with_twice_the_images:
        facts["More images"] = (
            f"twice as many would be likely to give {more:.1f}x, "
            f"or {more / result.speedup - 1:.0%} more"
        )
    return facts


def _gain_from_the_last_doubling(compared: SearchRound) -> float:
    """The frozen plan, against the same with heads that have learnt from half of the images."""
    plan, targets = compared.plans[0], compared.targets
    if len(targets) < _FEWEST_TO_HALVE or not any(item.is_fitted for item in plan.branches):
        return 1
    gain = 1.0
    # Each half is judged on its own images, for both, so that their difficulty cancels.
    for half in (slice(len(targets) // 2), slice(len(targets) // 2, None)):
        own = targets[half]
        with_all = [replace(item, predictions=item.predictions[half]) for item in plan.branches]
        with_half = [with_best_head(item.priced, own) for item in plan.branches]
        more, fewer = (Plan.of(item, own, compared.budget) for item in (with_all, with_half))
        gain *= more.speedup / fewer.speedup
    return float(gain**0.5)
