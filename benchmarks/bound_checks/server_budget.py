"""Replays a certified bundle's scores through a server's error budget, as the traffic changes.

Images are drawn with replacement. Requests come in groups that share their thresholds, and an
audit's result arrives one group late, as in a busy server. The bypass is left out, so closed exits
still pay for their branches.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines.budget.budget_file import BudgetFile
from dfbnet.engines.budget.opening import budget_of
from dfbnet.engines.budget.policy import goal_of
from dfbnet.engines.budget.rule import ErrorBudget
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.decision import outcomes
from dfbnet.engines.runtime.task import Classes, Floats, Mask, Scores
from dfbnet.engines.terminal import track
from support.stored_scores import (
    BranchCostOption,
    ClassShareOption,
    DataOption,
    DrawsOption,
    ScoresOption,
    StoredScores,
    with_swapped_early_scores,
)

GROUP = 32
# While an audit runs, the rest of its group and the next one are answered.
IN_FLIGHT = 2 * GROUP
# Numbers of images: unchanged traffic; easy traffic that fills the budget; and what follows it.
UNCHANGED, EASY, DRIFTED = 50_000, 10_000, 10_000
# The shares of the most confident answers that turn wrong.
WRONG = (0.1, 0.5, 1)


@dataclass(frozen=True)
class ReplayedRun:
    # For each image: the exit that answered, its loss, and which flags it had and lost.
    exits: Classes
    losses: Floats
    flagged: Mask
    lost_flags: Mask
    # The share of the groups during which the alarm was on.
    alarmed: float


def replay(
    budget: ErrorBudget, answers: ExitAnswers, images: Classes, seed: int, group: int = GROUP
) -> ReplayedRun:
    last, draws = answers.exits - 1, np.random.default_rng([seed, 1]).random(len(images)).tolist()
    exits, alarms = np.full(len(images), last), []
    raised = [np.flatnonzero(row).tolist() for row in answers.flagged]
    late: list[tuple[float, int, int]] = []
    for start in range(0, len(images), group):
        gates, audits = answers.confidences[:, images[start : start + group]], []
        for row, taken in enumerate(outcomes(gates, budget.thresholds()).tolist()):
            image = images[place := start + row]
            if taken >= last:
                budget.earn(raised[image])
            elif draws[place] < (chance := budget.audit_chance(taken, gates.item(taken, row))):
                audits.append((chance, taken, image))
            else:
                exits[place] = taken
                budget.earn()
        for chance, taken, image in late:
            budget.earn(raised[image])
            lost = np.flatnonzero(answers.lost_flags[taken, image]).tolist()
            budget.settle(chance, answers.losses.item(taken, image), lost)
        late = audits
        alarms.append(budget.state.alarm)
    answered = exits, images
    losses, lost_flags = answers.losses[answered], answers.lost_flags[answered]
    return ReplayedRun(exits, losses, answers.flagged[images], lost_flags, float(np.mean(alarms)))


def most_past(bound: float, losses: Floats) -> float:
    """The largest `changed - bound * n` over the first n answers, for any n."""
    return float((losses - bound).cumsum().max(initial=0))


def with_disguised_flags(scores: Scores, flagged: Mask, weights: Floats) -> Scores:
    """Appends a copy of the images, in which a flagged one has an unflagged one's early scores."""
    others = weights * ~flagged
    donors = np.random.default_rng(0).choice(len(others), len(others), p=others / others.sum())
    return with_swapped_early_scores(scores, np.where(flagged, donors, np.arange(len(others))))


@dataclass(frozen=True)
class BudgetReplay:
    model: Model
    scores: Scores
    weights: Floats
    # Up to each exit's answer, with the full model alone as 1.
    costs: Floats
    seeds: int

    def answers_of(self, scores: Scores) -> ExitAnswers:
        found = ExitAnswers.from_scores(scores, self.model.chain.task)
        return replace(found, risk=goal_of(self.model.bundle).risk)

    def new_budget(self) -> ErrorBudget:
        budget = budget_of(self.model, goal_of(self.model.bundle), BudgetFile(), None)
        budget.state.has_opened = True
        return budget

    def runs(
        self, answers: ExitAnswers, draw: Callable[[np.random.Generator], Classes]
    ) -> Iterable[ReplayedRun]:
        for seed in track(range(self.seeds), "Replaying"):
            yield replay(self.new_budget(), answers, draw(np.random.default_rng(seed)), seed)

    def draw(self, count: int, random: np.random.Generator) -> Classes:
        return random.choice(len(self.weights), count, p=self.weights)

    def show_unchanged(self) -> None:
        answers = self.answers_of(self.scores)
        taken = outcomes(answers.confidences, self.model.thresholds).clip(max=answers.exits - 1)
        fixed, losses = self.weights @ self.costs[taken], answers.losses[taken, range(len(taken))]
        runs = [*self.runs(answers, partial(self.draw, UNCHANGED))]
        cost = np.mean([self.costs[run.exits].mean() for run in runs])
        print(
            f"Unchanged traffic: {1 / cost:.2f}x, against {1 / fixed:.2f}x at the certified "
            f"thresholds, which is {fixed / cost:.0%}. Changed: "
            f"{np.mean([run.losses for run in runs]):.2%}, against {self.weights @ losses:.2%}. "
            f"The alarm was on for {np.mean([run.alarmed for run in runs]):.1%} of the time"
        )

    def show_drift(self) -> None:
        """Easy images are the more confident half of those that exit 1 answers correctly."""
        plain, budget = self.answers_of(self.scores), self.new_budget()
        gates = plain.confidences[0]
        agreed = (gates > self.model.thresholds[0]) & (plain.losses[0] == 0)
        easy = np.flatnonzero(agreed & (gates >= np.median(gates[agreed])))
        donors = np.random.default_rng(0).choice(easy, len(plain))
        answers = self.answers_of(with_swapped_early_scores(self.scores, donors))
        wrong = len(plain) + np.flatnonzero(answers.losses[0, len(plain) :])

        def draw(share: float, random: np.random.Generator) -> Classes:
            images = random.choice(easy, EASY + DRIFTED)
            drifted = EASY + np.flatnonzero(random.random(DRIFTED) < share)
            images[drifted] = random.choice(wrong, len(drifted))
            return images

        for share in WRONG:
            runs = self.runs(answers, partial(draw, share))
            excess = np.array([most_past(budget.goal.bound, run.losses[EASY:]) for run in runs])
            passed = (excess > budget.terms.slack + IN_FLIGHT).sum()
            print(
                f"{share:.0%} confidently wrong: a median of {np.median(excess):.0f} changes past "
                f"the bound. {passed} of {self.seeds} runs "
                f"passed the slack of {budget.terms.slack:.0f} and the {IN_FLIGHT} in flight"
            )

    def show_disguises(self) -> None:
        budget, count = self.new_budget(), len(self.weights)
        flagged = self.answers_of(self.scores).flagged.sum(axis=1) > 0
        answers = self.answers_of(with_disguised_flags(self.scores, flagged, self.weights))

        def draw(share: float, random: np.random.Generator) -> Classes:
            return self.draw(UNCHANGED, random) + count * (random.random(UNCHANGED) < share)

        for share in (0, 0.2, 1):
            runs = [*self.runs(answers, partial(draw, share))]
            lost, of_model = np.array([(run.lost_flags, run.flagged) for run in runs]).swapaxes(
                0, 1
            )
            allowed = (1 - (budget.goal.min_recall or 1)) * of_model
            excess = (lost - allowed).cumsum(axis=1).max(axis=(1, 2))
            print(
                f"{share:.0%} of flagged images disguised: recall "
                f"{1 - lost.sum() / of_model.sum():.1%}, and a median of {np.median(excess):.0f} "
                f"lost past the bound. {(excess > budget.terms.slack).sum()} of {self.seeds} runs "
                f"passed the slack of {budget.terms.slack:.0f}"
            )


def server_budget(
    bundle: Annotated[Path, typer.Argument(help="A certified bundle.")],
    data: DataOption,
    scores: ScoresOption = None,
    branch_cost: BranchCostOption = None,
    class_share: ClassShareOption = None,
    draws: DrawsOption = 100,
) -> None:
    """Measure what the error budget costs a server, and how many answers change before it acts."""
    stored = StoredScores.load(bundle, data, cache=scores, branch_costs=branch_cost)
    if not (model := stored.model).certificate:
        raise DfbnetError(f"{bundle} has no certificate for this device")
    weights = stored.weights(class_share)
    replays = BudgetReplay(model, stored.scores, weights, stored.exit_costs, draws)
    replays.show_unchanged()
    replays.show_drift()
    if model.chain.task.flag_labels:
        replays.show_disguises()
