"""Chooses the cheapest round that is likely to be the last. The bound does not rest on this."""

import random

import numpy as np

from dfbnet.engines.jobs.bound.evidence import JobEvidence, net_charge
from dfbnet.engines.jobs.bound.promise import chance_for
from dfbnet.engines.jobs.bound.rounds import DOUBTS, RISKS, RevisitRound
from dfbnet.engines.runtime.task import Floats

# Each round reads its shards again, so it aims past the bound by a margin, in standard deviations.
# After these rounds, a last one takes every row that is left.
_MARGINS = (1, 1.5, 2.5)
# A round that takes more of the unchecked rows would save too little to risk another.
_LARGEST_SHARE = 0.75
# The stakes that a round may add, as shares of the job's.
_ADDED = (0, *np.geomspace(0.1, 100, 25).tolist())
# The share of its allowance that an output is taken to use, until audits have told.
_ASSUMED_USE = 0.6


def next_round(evidence: JobEvidence, earlier: int) -> RevisitRound:
    """The round to run after `earlier` rounds that were not enough."""
    levels = sorted({level for level, _ in evidence.unchecked}) or [0]
    counts = np.zeros((len(levels), DOUBTS))
    for (level, doubt), count in evidence.unchecked.items():
        counts[levels.index(level), doubt] = count
    best = RevisitRound(evidence.last, random.getrandbits(63), evidence.stake, 0, cut=1)
    if earlier >= len(_MARGINS) or not counts.any():
        return best
    losses, error = _losses_left(evidence, counts, has_unaudited=not levels[0])
    fewest, margin = _LARGEST_SHARE * counts.sum(), _MARGINS[earlier]
    for level in (levels[-1] + added for added in _ADDED):
        added = evidence.stake * (level - np.array(levels))
        chances = np.array([*map(chance_for, added)])
        before = evidence.stake * np.array(levels)
        charges = np.array([*map(net_charge, chances, added, before)])
        # For each cut: the rows below it are drawn by chance, and the others all.
        rows = _by_cut(counts, chances, np.ones(len(levels)))
        mean = _by_cut(losses, chances * charges, -before)
        variance = _by_cut(losses, chances * charges**2, np.zeros(len(levels)))
        spread = np.sqrt(variance + (error[:, None] * mean) ** 2)
        expected = (evidence.promise.evidence + evidence.charges)[:, None] + mean + margin * spread
        capacity = [
            _capacity(evidence, evidence.stake * level, allowed) for allowed in evidence.allowed
        ]
        rows[(expected > np.array(capacity)[:, None]).any(0) | (rows == 0)] = np.inf
        if rows[cut := int(rows.argmin())] < fewest:
            fewest, best.level, best.cut = rows[cut], level, cut
    return best


def _losses_left(
    evidence: JobEvidence, counts: Floats, has_unaudited: bool
) -> tuple[Floats, Floats]:
    """The estimated losses by kind, level and doubt, and the relative error of each kind's total.

    Few changes are found at any one doubt, so half of the total is spread as the gates say.
    """
    by_doubt = counts.sum(0)
    found = evidence.estimate * (by_doubt > 0)
    total = found.sum(1)
    unknown = _ASSUMED_USE * evidence.allowed * counts[0].sum() / counts.sum() * has_unaudited
    by_gates = by_doubt * RISKS / (by_doubt @ RISKS)
    losses = found / 2 + (total / 2 + unknown)[:, None] * by_gates
    error = np.sqrt(evidence.variance.sum(1) + (unknown / 2) ** 2) / np.maximum(total + unknown, 1)
    return losses[:, None] * counts / np.maximum(by_doubt, 1), error


def _by_cut(values: Floats, below: Floats, from_cut: Floats) -> Floats:
    """Sums over the last two axes, level and doubt, with a weight for each level on each side."""
    before = np.concatenate([np.zeros((*values.shape[:-1], 1)), values.cumsum(-1)], -1)
    sums: Floats = below @ before + from_cut @ (before[..., -1:] - before)
    return sums


def _capacity(evidence: JobEvidence, stake: float, allowed: float) -> float:
    """The stakes of as many rows as may be changed, the unread ones first."""
    capacity = 0.0
    for own, count in sorted(evidence.unread_by_stake.items()):
        capacity += min(own, stake) * min(count, allowed)
        allowed = max(0, allowed - count)
    return capacity + stake * allowed
