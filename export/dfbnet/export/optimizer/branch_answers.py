"""A branch's decisions and gates on held-out images, once its gate is fitted."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dfbnet.engines.bundle.task_spec import Curve, GateWeights
from dfbnet.engines.calibration.logistic import fit_logistic
from dfbnet.engines.runtime import learned_gate
from dfbnet.engines.runtime.task import Classes, Confidences, Decisions, Floats, Task
from dfbnet.engines.runtime.tasks.confidence_cut import ConfidenceCut
from dfbnet.engines.runtime.tasks.tagging import Tagging
from dfbnet.export.optimizer.gate_curves import fit_curve
from dfbnet.export.optimizer.score_scale import (
    at_each_scale,
    at_scale,
    closest_scale,
    unbiased_scale,
)
from dfbnet.export.optimizer.targets import RuleTargets, Targets

_INVERSE_TEMPERATURES = torch.logspace(-3, 3, 25, base=2)
_SHARPNESSES = torch.logspace(-3, 4, 15, base=2)
# Keeps a learned gate near the top probability, until enough mistakes show a better one.
_GATE_PENALTY = 2
# The sharpness of a filter's rules, for fitting a gate and for comparing heads.
_NEARLY_STRICT, _LENIENT = 8, 3


@dataclass(frozen=True)
class BranchAnswers:
    """For the last `len(self)` images of the targets."""

    decisions: Decisions
    confidences: Confidences
    # What each answer loses, by the task's risk; and by the weights of the flags that it misses.
    losses: Floats
    flag_losses: Floats | float = 0
    # With one label, the gate is learned, from scores at the temperature that best predicts the
    # full model's top class.
    inverse_temperature: float = 1
    evidence: Floats | None = None
    weights: GateWeights | None = None
    # With flags or tags, the scores are left as they are.
    sharpness: float = 1
    # With a confidence cut or a filter. The curves are for one scale, which is then final.
    curves: tuple[Curve, ...] = ()
    # The two tables of `score_scale.at_each_scale`.
    excess: Floats | None = None
    missed: Floats | None = None

    @classmethod
    def calibrated(cls, logits: Callable[[], Iterable[Tensor]], targets: Targets) -> Self:
        """A gate is then the chance that the full model agrees. `logits` are read again."""
        task, full = targets.task, targets.decisions
        if isinstance(targets, RuleTargets):
            return cls._of_a_filter(logits, targets)
        if isinstance(task, ConfidenceCut):
            return cls._of_a_cut(logits, targets, task)
        scale = _likeliest_scale(task, _zero_if_not_finite(logits()), full)
        has_tags, decided, read, tables = isinstance(task, Tagging), [], [], []
        done = 0
        for rows in _zero_if_not_finite(logits()):
            scores = task.scores(rows if has_tags else rows * scale).numpy()
            decided.append(task.decide(scores))
            read.append(task.gate(scores, scale) if has_tags else learned_gate.own_evidence(scores))
            tables.append(at_each_scale(rows, decided[-1], targets, done))
            done += len(rows)
        decisions, found = np.concatenate(decided), np.concatenate(read)
        losses = task.losses(decisions, full, task.risk)
        excess, missed = np.concatenate(tables, axis=1)
        answers = cls(decisions, np.empty(0), losses, excess=excess, missed=missed)
        if has_tags:
            lost = _flag_losses(decisions, targets)
            return replace(answers, confidences=found, flag_losses=lost, sharpness=scale)
        return replace(answers, inverse_temperature=scale, evidence=found).after(None)

    @classmethod
    def _of_a_cut(
        cls, logits: Callable[[], Iterable[Tensor]], targets: Targets, task: ConfidenceCut
    ) -> Self:
        """The scale decides which answers are accepted, so it is fitted to the probabilities."""
        scale, _ = closest_scale(_zero_if_not_finite(logits()), targets)

        def scaled() -> Iterator[Tensor]:
            return (rows * scale for rows in _zero_if_not_finite(logits()))

        sharpness = _likeliest_scale(task, scaled(), targets.decisions) if task.flag_labels else 1
        decided, read, tables, done = [], [], [], 0
        for rows in _zero_if_not_finite(logits()):
            decided.append(task.decide(scores := task.scores(rows * scale).numpy()))
            read.append(task.clearance(scores))
            tables.append(at_each_scale(rows, decided[-1], targets, done)[1])
            done += len(rows)
        decisions, clearances = np.concatenate(decided), np.concatenate(read)
        losses = task.losses(decisions, targets.decisions, task.risk)
        sides = (decisions["band"] == 0, decisions["band"] > 0)
        curves = tuple(fit_curve(clearances[side], 1 - losses[side]) for side in sides)
        gates = [task.fitted_gate(task.scores(r).numpy(), sharpness, curves) for r in scaled()]
        answers = cls(
            decisions, np.concatenate(gates), losses, _flag_losses(decisions, targets), scale
        )
        return replace(answers, sharpness=sharpness, curves=curves, missed=np.concatenate(tables))

    @classmethod
    def _of_a_filter(cls, logits: Callable[[], Iterable[Tensor]], targets: RuleTargets) -> Self:
        """Kept images are too few to judge by, so each image counts by how nearly it is kept."""
        task = targets.task
        margins = np.concatenate([task.margins(r.numpy()) for r in _zero_if_not_finite(logits())])
        curves = tuple(map(fit_curve, margins.T, targets.degrees(_NEARLY_STRICT).numpy().T))
        # `losses` are those of the estimate, although an exit never keeps an image.
        losses = task.losses(np.all(margins > 0, axis=1), targets.decisions, task.risk)
        flag_losses = targets.degrees(_LENIENT).prod(dim=1).numpy() * task.flag_weights[0]
        gates = task.gate_of_margins(margins, curves)
        return cls(np.zeros_like(targets.decisions), gates, losses, flag_losses, curves=curves)

    def __len__(self) -> int:
        return len(self.decisions)

    def __getitem__(self, part: slice) -> Self:
        arrays = ((name, item) for name, item in vars(self).items() if isinstance(item, np.ndarray))
        return replace(self, **{name: item[part] for name, item in arrays})  # type: ignore[arg-type]

    def after(self, earlier: Self | None, given: GateWeights | None = None) -> Self:
        """With this exit's gate behind `earlier`, or as the first. It is fitted, unless `given`."""
        if self.evidence is None:
            return self
        tops, gates = (earlier.decisions, earlier.confidences) if earlier else (-1, 0.0)
        evidence = learned_gate.with_earlier(self.evidence, self.decisions == tops, gates)
        weights = (
            np.array([*dict(given).values()]) if given else _gate_weights(evidence, 1 - self.losses)
        )
        named = GateWeights(**dict(zip(GateWeights.model_fields, weights.tolist(), strict=True)))
        return replace(self, confidences=learned_gate.chance(evidence, weights), weights=named)

    def unbiased_on(self, leaving: Classes) -> Self:
        """With scores that are the full model's, on average over these images.

        The gate's sharpness undoes the change of scale, so the gate itself is unchanged.
        """
        if self.curves:
            return self
        assert self.excess is not None
        scale = unbiased_scale(self.excess[leaving])
        sharpness = self.sharpness * self.inverse_temperature / scale
        return replace(self, inverse_temperature=scale, sharpness=sharpness)

    @property
    def missed_scores(self) -> Floats:
        if self.missed is None:
            return np.ones(len(self))
        return at_scale(self.missed, self.inverse_temperature)

    @property
    def gate_loss(self) -> float:
        """The loss per answer, averaged over every threshold. Lower is better.

        It is steadier than the speed-up at one bound, which rests on a handful of mistakes.
        """
        surest_first = (self.losses + self.flag_losses)[(-self.confidences).argsort(kind="stable")]
        return float(surest_first.cumsum().mean()) / len(self)


def _flag_losses(decisions: Decisions, targets: Targets) -> Floats:
    task = targets.task
    return (task.flagged(targets.decisions) & ~task.flagged(decisions)) @ task.flag_weights


def _zero_if_not_finite(logits: Iterable[Tensor]) -> Iterator[Tensor]:
    return (rows.where(rows.isfinite().all(dim=1, keepdim=True), 0) for rows in logits)


def _likeliest_scale(task: Task, logits: Iterable[Tensor], full: Decisions) -> float:
    """The scale of the logits that maximises the likelihood of the full model's answers."""
    scales = _SHARPNESSES if isinstance(task, Tagging) else _INVERSE_TEMPERATURES
    # A branch that made no mistake here would otherwise be sharpened without end.
    likelihood = -scales.log().square()
    for rows in logits:
        wanted, full = full[: len(rows)], full[len(rows) :]
        if isinstance(task, Tagging):
            scores = task.scores(rows).numpy()
            each = [task.log_likelihood(scores, wanted, scale) for scale in scales.tolist()]
            likelihood += torch.tensor(each)
        else:
            # In logarithms, since the probability of the wanted class may underflow.
            totals = torch.stack([(rows * scale).logsumexp(dim=1) for scale in scales], dim=1)
            own = rows.gather(1, torch.from_numpy(wanted)[:, None])
            likelihood += (own * scales - totals).sum(dim=0)
    return float(scales[likelihood.argmax()])


def _gate_weights(evidence: Floats, agrees: Floats) -> Floats:
    """A logistic correction to the top class's log-odds, which are column 1 of `evidence`."""
    mean, spread = evidence.mean(axis=0), np.maximum(evidence.std(axis=0), 0.1)
    mean[0], spread[0] = 0, 1
    penalties = np.full(len(mean), _GATE_PENALTY)
    weights = fit_logistic((evidence - mean) / spread, agrees, penalties, evidence[:, 1]) / spread
    weights[0] -= mean @ weights
    weights[1] += 1
    return np.asarray(weights.round(4))
