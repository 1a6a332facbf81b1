"""A model's recent past, for the page. It outlasts reloads, and its size is bounded."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from operator import sub
from typing import Self

from pydantic import BaseModel, Field

from dfbnet.engines.budget.findings import Findings
from dfbnet.engines.bundle.manifest import Manifest

# Past this many periods, the older half is merged. Periods past this age are dropped.
_MAX_PERIODS = 600
_MAX_SECONDS = 24 * 3600
_MAX_CLASSES = 20


class Period(BaseModel):
    """What one version did in one period. Under `--shadow`, what it would have done."""

    ended: float = Field(description="In seconds since 1970.")
    version: str
    answers: list[int] = Field(description="How many each exit gave, with fusion last.")
    saved: float | None = Field(description="A share of the full model's time, net of audits.")
    watched: int = Field(description="The answers that could have been audited.")
    audits: int
    changed: float = Field(description="How many of `watched` changed, as the audits estimate it.")
    changed_by_class: dict[str, int] = Field(description="The same, by the full model's label.")

    @property
    def count(self) -> int:
        return sum(self.answers)

    def followed_by(self, later: Self) -> Self:
        saved = self.saved if later.saved is None else later.saved
        if self.saved is not None and later.saved is not None and self.count + later.count:
            total = self.saved * self.count + later.saved * later.count
            saved = total / (self.count + later.count)
        return type(self)(
            ended=later.ended,
            version=later.version,
            answers=[a + b for a, b in zip_longest(self.answers, later.answers, fillvalue=0)],
            saved=saved,
            watched=self.watched + later.watched,
            audits=self.audits + later.audits,
            changed=self.changed + later.changed,
            changed_by_class=_most_changed(
                Counter(self.changed_by_class) + Counter(later.changed_by_class)
            ),
        )


class History(BaseModel):
    periods: list[Period] = Field(default=[], description="Oldest first, without idle periods.")

    def add(self, period: Period) -> None:
        periods = [item for item in self.periods if period.ended - item.ended < _MAX_SECONDS]
        periods.append(period)
        if len(periods) > _MAX_PERIODS:
            half = len(periods) // 2
            periods[:half] = _coarser(periods[:half])
        self.periods = periods[-_MAX_PERIODS:]


@dataclass(frozen=True)
class Totals:
    """One version's totals since its load."""

    by_exit: list[int]
    # The time spent, and what the full model would have taken, if they were measured.
    times: tuple[float, float] | None
    findings: Findings


class Meter:
    """Cuts a version's totals into periods."""

    def __init__(self, manifest: Manifest, start: Totals) -> None:
        self._version, self._labels, self._last = manifest.version, manifest.labels, start

    def period_until(self, now: Totals) -> Period | None:
        """None if the version was idle."""
        last, found, found_then = self._last, now.findings, self._last.findings
        if now.by_exit == last.by_exit:
            if found.audits == found_then.audits:
                return None
            # Savings are weighted by answers, so this time waits for a period that has some.
            now = replace(now, times=last.times)
        self._last, saved, by_label = now, None, Counter[str]()
        if now.times and last.times and (alone := now.times[1] - last.times[1]) > 0:
            saved = 1 - (now.times[0] - last.times[0]) / alone
        for class_id, count in (found.by_class - found_then.by_class).items():
            by_label[self._labels[class_id]] += count
        return Period(
            ended=time.time(),
            version=self._version,
            answers=[*map(sub, now.by_exit, last.by_exit)],
            saved=saved,
            watched=found.answers - found_then.answers,
            audits=found.audits - found_then.audits,
            changed=found.changed - found_then.changed,
            changed_by_class=_most_changed(by_label),
        )


def _most_changed(by_class: Counter[str]) -> dict[str, int]:
    return dict(by_class.most_common(_MAX_CLASSES))


def _coarser(periods: list[Period]) -> list[Period]:
    """Joins neighbours of one version, up to twice the mean size, so that they stay even."""
    limit, joined = 2 * sum(item.count for item in periods) / len(periods), list[Period]()
    for _, (first, *others) in groupby(periods, key=lambda item: item.version):
        joined.append(first)
        for period in others:
            if joined[-1].count < limit:
                joined[-1] = joined[-1].followed_by(period)
            else:
                joined.append(period)
    return joined
