"""The fastest thresholds for which a goal can be proved: Learn-then-Test.

Angelopoulos et al., 2021. One part of the sample puts candidates in order. The rest tests them in
that order and stops at the first failure, so that however many pass, the chance that any bad one
does is that of a single test. A candidate must pass for the bound and for every flag (an
intersection-union test), so these claims need not divide the confidence either.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dfbnet.engines.bundle.certificate import Certificate, FlagCount
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.bounds import (
    fewest_flagged,
    fewest_tested,
    is_proved,
    is_recall_proved,
)
from dfbnet.engines.calibration.class_guard import ClassGuard, GuardedThresholds
from dfbnet.engines.calibration.evidence import Evidence
from dfbnet.engines.calibration.parts import ORDERING, Parts
from dfbnet.engines.calibration.search import candidates
from dfbnet.engines.calibration.trials import ThresholdTrial, until_one_fails
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.class_losses import ClassLoss
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes, Task
from dfbnet.engines.runtime.thresholds import Thresholds


@dataclass(frozen=True)
class Proof:
    chosen: GuardedThresholds
    tested: int
    tested_groups: int
    observed: float
    flags: tuple[FlagCount, ...]

    @property
    def thresholds(self) -> Thresholds:
        return self.chosen.thresholds

    def certificate(
        self, goal: Goal, model: Model, sample_size: int, groups: int, decoder: str | None
    ) -> Certificate:
        manifest = model.bundle.manifest
        return Certificate(
            **vars(goal),
            sample_size=sample_size,
            groups=groups,
            tested=self.tested,
            tested_groups=self.tested_groups,
            observed=self.observed,
            flags=self.flags,
            segments=model.segment_hashes,
            precision=manifest.precision,
            preprocessing=manifest.preprocessing,
            thresholds=self.thresholds,
            task=manifest.task,
            gate=manifest.gate.with_guard(self.chosen.guard),
            resizing=model.resizing,
            backend=model.backend,
            decoder=decoder,
        )

    def worst_classes(self, labels: Sequence[str]) -> tuple[ClassLoss, ...]:
        return self.chosen.worst_classes(labels)


def certify(
    answers: ExitAnswers,
    truth: Classes | None,
    costs: Costs,
    goal: Goal,
    parts: Parts | None = None,
) -> Proof | None:
    """Returns None if no thresholds that let an image leave early can be proved.

    For a bound on accuracy, if all proved thresholds collapse a class, the exits are closed.
    """
    parts = parts or Parts.at_random(np.arange(len(answers)))
    require_images(goal, parts.images, parts.groups)
    if shortage := flag_shortage(answers, parts.fresh, goal, parts.images, parts.groups):
        raise DfbnetError(shortage)
    assert truth is not None or goal.risk != "accuracy_loss"
    truth = truth if goal.risk == "accuracy_loss" else None
    answers = replace(answers, risk=goal.risk)

    def part(images: Classes) -> tuple[ExitAnswers, Classes | None]:
        return answers.select(images), None if truth is None else truth[images]

    ordering, labels = part(parts.ordering.images)
    guard = ClassGuard(*part(np.concatenate([parts.ordering.one_of_each, parts.fresh.one_of_each])))
    return prove(
        candidates(ordering, costs, labels), answers, truth, parts.tests, costs, goal, guard
    )


def prove(
    in_order: Sequence[Thresholds],
    answers: ExitAnswers,
    truth: Classes | None,
    tests: Sequence[Evidence],
    costs: Costs,
    goal: Goal,
    guard: ClassGuard,
) -> Proof | None:
    """A candidate must pass on each of `tests`, of which the first is the held-out test set."""
    answers, fresh = replace(answers, risk=goal.risk), tests[0].images
    flagged = [[test.among(mask) for mask in answers.flagged.T] for test in tests]

    def passes(trial: ThresholdTrial, test: Evidence, by_flag: list[Evidence]) -> bool:
        losses, weights = test.by_group(trial.losses)
        recalls = map(Evidence.by_group, by_flag, trial.lost_flags.T)
        return is_proved(goal.risk, losses, goal.bound, goal.confidence, weights) and all(
            is_recall_proved(lost, goal.min_recall, goal.confidence, sizes)
            for lost, sizes in recalls
            if goal.min_recall
        )

    proved = until_one_fails(
        in_order, answers, truth, lambda trial: all(map(partial(passes, trial), tests, flagged))
    )
    # The proof covers all that passed, so any may be chosen. Ties go to thresholds of 0, since the
    # first exit then needs no later segment.
    by_merit = sorted(
        (costs.ms(taken), trial.losses[fresh].mean(), any(trial.thresholds), place)
        for place, trial in enumerate(proved)
        if ((taken := trial.outcomes[fresh]) < answers.exits - 1).any()
    )
    fastest_first = [in_order[place] for *_, place in by_merit]
    if not fastest_first:
        return None
    chosen = guard.choose(fastest_first, goal.bound)
    best = ThresholdTrial.run(chosen.proved, answers, truth)
    observed = max(float(best.losses[test.images].mean()) for test in tests)
    flags = answers.select(fresh).count_flags(best.lost_flags[fresh])
    return Proof(chosen, len(fresh), len(tests[0]), observed, flags)


def require_images(goal: Goal, images: int, groups: int) -> None:
    tested = fewest_tested(goal.risk, goal.bound, goal.confidence)
    needed = max(ORDERING, tested + (tested - 1) // (ORDERING - 1))
    if groups < needed:
        raise DfbnetError(
            f"proving {goal} needs at least {needed} {_units(images, groups)} in all ({tested} to "
            f"test on, the rest to order the candidates), and {there_are(images, groups)}; more "
            "give more speed"
        )


def there_are(images: int, groups: int) -> str:
    """The end of a message that says that the images are too few."""
    if groups == images:
        return f"there are {images}"
    return (
        f"the {images} images form only {groups} group{'s' * (groups > 1)}: a burst, a video or "
        "the copies of an image count once, so add images of other scenes"
    )


def _units(images: int, groups: int) -> str:
    return "images" if groups == images else "groups of near-duplicates"


def flag_shortage(
    answers: ExitAnswers, fresh: Evidence, goal: Goal, images: int, groups: int
) -> str | None:
    """Why the scarcest flag cannot be proved on the fresh groups, if it cannot."""
    if not goal.min_recall:
        return None
    counts = [len(fresh.among(mask)) for mask in answers.flagged.T]
    if (count := min(counts)) >= fewest_flagged(goal.min_recall, goal.confidence):
        return None
    flag, tested = counts.index(count), len(fresh)
    return too_few_flagged(answers.task, flag, count, tested, tested, groups, images, goal)


def too_few_flagged(
    task: Task,
    flag: int,
    flagged: int,
    scored: int,
    tested: int,
    groups: int,
    images: int,
    goal: Goal,
) -> str:
    """`flagged` of `scored` groups had the flag, and the proof gets `tested` of all `groups`."""
    assert goal.min_recall
    needed = math.ceil(fewest_flagged(goal.min_recall, goal.confidence) * groups / tested)
    expected = flagged * groups / scored
    more = max(1, math.ceil(needed - expected))
    units, why = "images", ""
    if groups < images:
        units, why = "groups", f". Near-duplicates among the {images:,} images count as one group"
    advice = (
        f", which is about {math.ceil(more * scored / flagged):,} more {units} like these"
        if flagged
        else ""
    )
    finds, kind, share = f"the model flags {task.flag_labels[flag]!r} in", "flagged", "in about"
    if task.spec.is_raw:
        finds, kind, share = "the rules keep", "kept", "about"
    return (
        f"{finds} {flagged:,} of the {scored:,} {units} that were checked, so "
        f"{share} {expected:,.0f} of all {groups:,}, and proving {goal.min_recall * 100:g}% "
        f"recall takes {needed:,}{why}. At least {more:,} more {kind} {units} are needed{advice}; "
        "three times as many in all give far more speed. A lower --min-recall takes fewer"
    )
