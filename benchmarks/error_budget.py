"""Replays a certified bundle's real scores through the error budget, as traffic changes.

Images are drawn with replacement from `--data`. Requests come in groups that share their
thresholds, and an audit's result arrives one group late, as in a busy server. The bypass is left
out, so closed exits are charged for their branches.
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
from dfbnet.engines.evaluation.costs import measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.decision import outcomes
from dfbnet.engines.runtime.task import Classes, Floats, Mask, Scores
from dfbnet.engines.terminal import run_program, track
from support.stored_scores import exit_scores, traffic_shares, with_another_images_exits

GROUP = 32
# While an audit is on its way, the rest of its group and the next one are answered.
IN_FLIGHT = 2 * GROUP
# Images: of unchanged traffic; of easy traffic that fills the budget; and of what follows it.
UNCHANGED, EASY, TURNED = 50_000, 10_000, 10_000
# The shares of the surest answers that turn wrong.
WRONG = (0.1, 0.5, 1)


@dataclass(frozen=True)
class Run:
    # For each image: the exit that answered, its loss, and which flags it had and lost.
    exits: Classes
    losses: Floats
    flagged: Mask
    lost_flags: Mask
    # The share of the groups during which the alarm was on.
    alarmed: float


def replay(
    budget: ErrorBudget, record: ExitAnswers, images: Classes, seed: int, group: int = GROUP
) -> Run:
    last, draws = record.exits - 1, np.random.default_rng([seed, 1]).random(len(images)).tolist()
    exits, alarms = np.full(len(images), last), []
    raised = [np.flatnonzero(row).tolist() for row in record.flagged]
    late: list[tuple[float, int, int]] = []
    for start in range(0, len(images), group):
        gates, audits = record.confidences[:, images[start : start + group]], []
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
            lost = np.flatnonzero(record.lost_flags[taken, image]).tolist()
            budget.settle(chance, record.losses.item(taken, image), lost)
        late = audits
        alarms.append(budget.state.alarm)
    answered = exits, images
    losses, lost_flags = record.losses[answered], record.lost_flags[answered]
    return Run(exits, losses, record.flagged[images], lost_flags, float(np.mean(alarms)))


def most_past(bound: float, losses: Floats) -> float:
    """The most changed answers beyond the bound, at any moment from the first of these."""
    return float((losses - bound).cumsum().max(initial=0))


def with_disguised_flags(scores: Scores, flagged: Mask, weights: Floats) -> Scores:
    """Each image again. To every early exit, a flagged one looks like some image with no flag."""
    others = weights * ~flagged
    lenders = np.random.default_rng(0).choice(len(others), len(others), p=others / others.sum())
    return with_another_images_exits(scores, np.where(flagged, lenders, np.arange(len(others))))


@dataclass(frozen=True)
class Subject:
    model: Model
    scores: Scores
    weights: Floats
    # Up to each exit's answer, with the full model alone as 1.
    costs: Floats
    seeds: int

    def record(self, scores: Scores) -> ExitAnswers:
        found = ExitAnswers.from_scores(scores, self.model.chain.task)
        return replace(found, risk=goal_of(self.model.bundle).risk)

    def new_budget(self) -> ErrorBudget:
        budget = budget_of(self.model, goal_of(self.model.bundle), BudgetFile(), None)
        budget.state.has_opened = True
        return budget

    def runs(
        self, record: ExitAnswers, draw: Callable[[np.random.Generator], Classes]
    ) -> Iterable[Run]:
        for seed in track(range(self.seeds), "Replaying"):
            yield replay(self.new_budget(), record, draw(np.random.default_rng(seed)), seed)

    def draw(self, count: int, random: np.random.Generator) -> Classes:
        return random.choice(len(self.weights), count, p=self.weights)

    def show_unchanged(self) -> None:
        record = self.record(self.scores)
        taken = outcomes(record.confidences, self.model.thresholds).clip(max=record.exits - 1)
        fixed, losses = self.weights @ self.costs[taken], record.losses[taken, range(len(taken))]
        runs = [*self.runs(record, partial(self.draw, UNCHANGED))]
        cost = np.mean([self.costs[run.exits].mean() for run in runs])
        print(
            f"Unchanged traffic: {1 / cost:.2f}x, against {1 / fixed:.2f}x at the certified "
            f"thresholds, which is {fixed / cost:.0%}. Changed: "
            f"{np.mean([run.losses for run in runs]):.2%}, against {self.weights @ losses:.2%}. "
            f"The alarm was on for {np.mean([run.alarmed for run in runs]):.1%} of the time"
        )

    def show_turns(self) -> None:
        """The easy images are the surer half of those that exit 1 answers as the model does."""
        plain, budget = self.record(self.scores), self.new_budget()
        gates, tops = plain.confidences[0], self.scores.argmax(axis=2)
        agreed = (gates > self.model.thresholds[0]) & (plain.losses[0] == 0)
        easy = np.flatnonzero(agreed & (gates >= np.median(gates[agreed])))
        lenders = np.random.default_rng(0).choice(easy, len(plain))
        record = self.record(with_another_images_exits(self.scores, lenders))
        wrong = len(plain) + np.flatnonzero(tops[0, lenders] != tops[-1])

        def draw(share: float, random: np.random.Generator) -> Classes:
            images = random.choice(easy, EASY + TURNED)
            turned = EASY + np.flatnonzero(random.random(TURNED) < share)
            images[turned] = random.choice(wrong, len(turned))
            return images

        for share in WRONG:
            runs = self.runs(record, partial(draw, share))
            excess = np.array([most_past(budget.goal.bound, run.losses[EASY:]) for run in runs])
            passed = (excess > budget.terms.slack + IN_FLIGHT).sum()
            print(
                f"{share:.0%} confidently wrong: a median of {np.median(excess):.0f} changes past "
                f"the bound. {passed} of {self.seeds} runs "
                f"passed the slack of {budget.terms.slack:.0f} and the {IN_FLIGHT} in flight"
            )

    def show_disguises(self) -> None:
        budget, count = self.new_budget(), len(self.weights)
        flagged = self.record(self.scores).flagged.sum(axis=1) > 0
        record = self.record(with_disguised_flags(self.scores, flagged, self.weights))

        def draw(share: float, random: np.random.Generator) -> Classes:
            return self.draw(UNCHANGED, random) + count * (random.random(UNCHANGED) < share)

        for share in (0, 0.2, 1):
            runs = [*self.runs(record, partial(draw, share))]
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


def error_budget(
    bundle: Annotated[Path, typer.Argument(help="One that is certified.")],
    data: Annotated[Path, typer.Option(help="Images that it has not seen.")],
    scores: Annotated[Path, typer.Option(help="An .npz file that keeps their scores.")],
    cost: Annotated[
        list[float] | None,
        typer.Option(help="For each exit, as a share of the full model's. By default, timed here."),
    ] = None,
    class_share: Annotated[
        list[float] | None, typer.Option(help="Of the traffic, for each folder in --data.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 100,
) -> None:
    """Measure what the error budget costs, and how many answers change before it acts."""
    model, paths = Model.load(bundle), find_images(data)
    with model:
        if not model.certificate:
            raise DfbnetError(f"{bundle} has no certificate for this device")
        stored = exit_scores(model, paths, scores)
        if not cost:
            with model.load_full_model() as full:
                timed = measure_costs(model, full, batch_size=1)
            cost = (timed.outcome_ms[:-1] / timed.main_ms).tolist()
    weights = traffic_shares(paths, stored, class_share)
    subject = Subject(model, stored, weights, np.array(cost), seeds)
    subject.show_unchanged()
    subject.show_turns()
    if model.chain.task.flag_labels:
        subject.show_disguises()


if __name__ == "__main__":
    run_program(lambda: typer.run(error_budget))
