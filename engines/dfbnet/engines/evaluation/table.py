"""The paper's table, for a sample: a row per set of thresholds."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dfbnet.engines.bundle.certificate import FlagCount
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.scored_images import ScoredImages
from dfbnet.engines.runtime.thresholds import Thresholds, format_thresholds
from dfbnet.engines.terminal import printable

_SWEEP = (0.5, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99, 0.999)
_PAPERS_FUSION = 0.75


def default_sweep(own: Thresholds) -> list[Thresholds]:
    """The bundle's own thresholds, then permissive to strict, each without and with fusion."""
    early = [own[:-1], *((value,) * (len(own) - 1) for value in _SWEEP)]
    fusion = (0.0, own[-1] or _PAPERS_FUSION)
    return list(dict.fromkeys([own, *((*item, last) for item in early for last in fusion)]))


@dataclass(frozen=True)
class ThresholdResult:
    thresholds: Thresholds
    ms: float
    speedup: float
    disagreement: float
    exit_ratios: list[float]
    # These two are measured against the labels or, without them, the full model.
    wrong: float
    exit_wrong: list[float | None]
    flags: tuple[FlagCount, ...]
    # If multi-label: the mean of |A & B| / |A | B|, for the cascade's and the full model's tags.
    tag_overlap: float | None
    crossings: dict[float, float]

    @classmethod
    def of(cls, thresholds: Thresholds, sample: ScoredImages, costs: Costs) -> Self:
        answers = sample.answers
        taken, given = answers.replay(thresholds)
        costs = costs.made_possible(taken)
        wrong = sample.is_wrong(given)
        counts = np.bincount(taken, minlength=answers.exits + 1)
        mistakes = np.bincount(taken[wrong], minlength=answers.exits + 1)
        mismatch = float(answers.task.losses(given, answers.full_answers, "tag_mismatch").mean())
        return cls(
            thresholds,
            costs.ms(taken),
            costs.speedup(taken),
            float(answers.changed(given).mean()),
            (counts / len(answers)).tolist(),
            float(wrong.mean()),
            [
                float(m / count) if count else None
                for m, count in zip(mistakes, counts, strict=True)
            ],
            answers.flag_counts(taken),
            1 - mismatch if answers.task.spec.is_multi_label else None,
            answers.crossings(taken),
        )

    @property
    def recalls(self) -> dict[str, float | None]:
        return {f.label: 1 - f.lost / f.flagged if f.flagged else None for f in self.flags}

    def to_dict(self, labelled: bool) -> dict[str, Any]:
        return {
            "thresholds": self.thresholds,
            "error": self.wrong if labelled else None,
            "disagreement": self.disagreement,
            "ms": self.ms,
            "speedup": self.speedup,
            "exit_ratios": self.exit_ratios,
            "exit_errors": [share if labelled else None for share in self.exit_wrong],
            "recall": self.recalls,
            "tag_overlap": self.tag_overlap,
            "crossings": self.crossings,
        }

    def beats(self, other: Self) -> bool:
        mine, theirs = (
            (item.ms, item.wrong, item.disagreement, *(flag.lost for flag in item.flags))
            for item in (self, other)
        )
        return mine != theirs and all(map(operator.le, mine, theirs))


@dataclass(frozen=True)
class Table:
    sample: ScoredImages
    costs: Costs
    results: list[ThresholdResult]

    @classmethod
    def of(cls, sets: Sequence[Thresholds], sample: ScoredImages, costs: Costs) -> Self:
        return cls(
            sample, costs, [ThresholdResult.of(thresholds, sample, costs) for thresholds in sets]
        )

    @property
    def labelled(self) -> bool:
        return self.sample.truth is not None

    @property
    def measure(self) -> str:
        return "error" if self.labelled else "disagreement"

    @property
    def full_wrong(self) -> float:
        return float(self.sample.is_wrong(self.sample.answers.full_answers).mean())

    @property
    def outcome_names(self) -> list[str]:
        return [*(f"exit {index + 1}" for index in range(self.sample.answers.exits)), "fused"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "images": len(self.sample.paths),
            "groups": self.sample.group_count,
            "skipped": list(map(str, self.sample.skipped)),
            **self.sample.discounted,
            "main_error": self.full_wrong if self.labelled else None,
            "main_ms": self.costs.main_ms,
            "rows": [result.to_dict(self.labelled) for result in self.results],
        }

    def header(self) -> list[tuple[str, str]]:
        """Two lines for each column."""
        task = self.sample.answers.task
        return [
            *(("", "thresholds"), (self.measure, "%")),
            *([("changed", "%")] if self.labelled else []),
            *([("overlap", "%")] if task.spec.is_multi_label else []),
            *(("recall %", printable(label)) for label in task.flag_labels),
            *(("", "ms"), ("speed", "-up")),
            *(("share %", name) for name in self.outcome_names),
            *(("error %" if self.labelled else "differ %", name) for name in self.outcome_names),
        ]

    def cells(self) -> list[list[str]]:
        """The full model's row, then the results."""
        full = ["full model", _percent(self.full_wrong), *[_percent(0)] * self.labelled]
        task = self.sample.answers.task
        full += [_percent(1)] * (task.spec.is_multi_label + len(task.flag_labels))
        full += [f"{self.costs.main_ms:.3f}", "1.00"]
        rows = [full + [""] * (2 * len(self.outcome_names))]
        for result in self.results:
            row = [format_thresholds(result.thresholds), _percent(result.wrong)]
            row += [_percent(result.disagreement)] * self.labelled
            row += [_percent(result.tag_overlap)] * task.spec.is_multi_label
            row += map(_percent, result.recalls.values())
            row += [f"{result.ms:.3f}", f"{result.speedup:.2f}"]
            rows.append([*row, *map(_percent, [*result.exit_ratios, *result.exit_wrong])])
        return rows

    def __str__(self) -> str:
        lines = [*zip(*self.header(), strict=True), *self.cells()]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
            for name, *cells in lines
        )


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.2f}"
