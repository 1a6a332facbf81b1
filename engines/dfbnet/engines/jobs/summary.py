"""A job's summary, which covers the whole output, whichever runs made it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from pydantic import BaseModel

from dfbnet.engines import storage
from dfbnet.engines.bundle.certificate import Risk
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.jobs.bound.evidence import JobEvidence
from dfbnet.engines.jobs.journal import Containers
from dfbnet.engines.jobs.outcomes import StoredAnswer
from dfbnet.engines.jobs.tables import FIRST_FRAME_ONLY, Layout, Row
from dfbnet.engines.sources.listing import SkippedFiles
from dfbnet.engines.terminal import duration, printable

_CLASSES_SHOWN, _FAILURES_SHOWN = 10, 5


class ThisRun(BaseModel):
    # Including files that failed or turned out not to be images.
    files: int
    # From the first file to the last answer.
    seconds: float
    # Files that were read a second time, for the full model.
    read_again: int = 0


class Changed(BaseModel):
    """Answers that differ from the full model's or, under a bound on tags, tags that do."""

    audited: int
    found: int
    share: float
    # At 95%. Under a bound it is one-sided, and ends at the proved maximum.
    interval: tuple[float, float]
    lost_a_flag: int


class Bound(BaseModel):
    """What the output was held to, and what the audits show of it. The claims hold jointly."""

    risk: Risk
    bound: float
    min_recall: float | None
    confidence: float
    changed_at_most: float
    # By flag.
    recall_at_least: dict[str, float]


class Summary(BaseModel):
    out: str
    model: str
    version: str
    rows: int
    failed: int
    # The first few, by name.
    failures: dict[str, str]
    skipped: SkippedFiles
    # Animations and files of several pages.
    first_frame_only: int
    # An archive that could not be read to its end is also a failed row.
    archives: int
    failed_archives: int
    # An unlisted folder is also a failed row.
    unlisted_folders: int
    # By label, the commonest first: each row's top class, and its flags or tags.
    classes: dict[str, int]
    tags: dict[str, int] | None
    # With a confidence cut: the rows above the lowest.
    accepted: int | None
    # Fused last.
    exit_ratios: list[float]
    # The share of the full model's time, net of audits and revisits.
    compute_saved: float | None
    changed: Changed | None
    bound: Bound | None
    # An option turned off the bound that the output would have had.
    outside_bound: bool
    this_run: ThisRun

    def too_many_failed(self, share: float) -> str | None:
        """An archive may hide any number of files, so archives are held to the share as well."""
        if self.unlisted_folders and share < 1:
            return f"{self.unlisted_folders:,} of the folders could not be listed"
        counts = {
            "files": (self.failed, self.rows),
            "archives": (self.failed_archives, self.archives),
        }
        for kind, (failed, total) in counts.items():
            if failed and failed / total > share:
                return f"{failed:,} of {total:,} {kind} failed"
        return None

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        run = self.this_run
        yield f"Wrote {self.out}: {self.rows:,} rows, by {self.model}, version {self.version}."
        files = "1 file" if run.files == 1 else f"{run.files:,} files"
        rate = f" in {duration(run.seconds)}, {run.files / run.seconds:,.1f} a second"
        yield (f"This run: {files}{rate}." if run.files else "This run: nothing was left.")
        if run.read_again:
            yield f"Revisited: {run.read_again:,} of the files were read again, for the full model."
        for heading, counts in (("Classes", self.classes), ("Tags", self.tags)):
            if counts is not None:
                yield f"{heading}: {_commonest(counts)}."
        if self.accepted is not None:
            yield f"Accepted: {self.accepted:,}."
        yield f"Failed: {self.failed:,}."
        yield from (f"  {name}: {error}" for name, error in self.failures.items())
        yield f"Skipped: {self.skipped}."
        if count := self.first_frame_only:
            yield f"Animations and files of several pages: {count:,}. Of each, {FIRST_FRAME_ONLY}."
        if (saved := self.compute_saved) is not None:
            yield f"Compute saved: {saved:.0%} of the full model's time, net of audits."
        if self.bound:
            yield from self._bound_lines(self.bound)
        elif changed := self.changed:
            low, high = changed.interval
            yield (
                f"Changed answers: {changed.share:.1%} ({low:.1%} to {high:.1%}), from "
                f"{changed.found:,} of {changed.audited:,} audits. --audit-rate sets how many."
            )
            if changed.lost_a_flag:
                yield f"Flags: {changed.lost_a_flag:,} of those audits found one that was lost."
        elif saved is not None:
            yield "Changed answers: not measured. --audit-rate sets how many."
        if self.outside_bound:
            yield (
                "This output is outside any bound, since --fixed-thresholds, --thresholds or "
                "--main-only was given."
            )

    def _bound_lines(self, bound: Bound) -> Iterator[str]:
        goal = Goal(bound.risk, bound.bound, bound.confidence, bound.min_recall)
        yield f"Within the bound: {goal}."
        if changed := self.changed:
            yield (
                f"Changed answers: about {changed.share:.1%}, and at most "
                f"{bound.changed_at_most:.2%}. {changed.audited:,} audits found and fixed "
                f"{changed.found:,}."
            )
        for label, recall in bound.recall_at_least.items():
            yield f"Recall of {label}: at least {recall:.1%}."


class OutputTally:
    """Counts the rows as they are written."""

    def __init__(
        self,
        layout: Layout,
        skipped: SkippedFiles,
        containers: Containers,
        evidence: JobEvidence | None,
    ) -> None:
        self._evidence = evidence
        self._containers = containers
        self.skipped = skipped
        self.failed = self._first_frame_only = 0
        # Further rows for files that a table names more than once.
        self.repeats = 0
        self._layout = layout
        self._failures: dict[str, str] = {}
        self._classes, self._tags = Counter[int](), Counter[int]()
        self._by_exit = [0] * (layout.metadata.exits + 1)
        # The runs of the chain that were made, by where they ended.
        self._runs_by_exit = [0] * (layout.metadata.exits + 1)
        self._audited = self._found = self._lost_a_flag = self._accepted = 0
        self._lowest_cut = min(layout.metadata.task.accept_above, default=1)
        # The audits that only measured, and left their row as it was.
        self._measured = self._measured_changes = 0
        # Runs may audit at different rates.
        self._weights = self._squared_weights = self._weighted_loss = 0.0

    @property
    def rows(self) -> int:
        return sum(self._by_exit) + self.failed + self.repeats

    def add_failure(self, row: Row) -> None:
        self.failed += 1
        if len(self._failures) < _FAILURES_SHOWN:
            self._failures[storage.redacted(row.file)] = str(row.error)

    def add(self, answer: StoredAnswer) -> None:
        self._classes[answer.classes[0]] += 1
        self._first_frame_only += answer.has_later_frames
        self._accepted += answer.probabilities[0] > self._lowest_cut
        for tag in answer.tags:
            self._tags[tag] += 1
        self._by_exit[way := answer.exit - 1 + answer.fused] += 1
        self._runs_by_exit[-1 if answer.audit else way] += 1
        self._runs_by_exit[-1] += answer.ran_twice
        if not (audit := answer.audit):
            return
        if audit.ran_twice:
            self._runs_by_exit[(audit.replaced or answer.exit) - 1] += 1
        self._audited += 1
        self._found += audit.loss > 0
        self._lost_a_flag += audit.lost_a_flag
        if not audit.replaced:
            self._measured += 1
            self._measured_changes += audit.loss > 0
            self._weights += audit.weight
            self._squared_weights += audit.weight**2
            self._weighted_loss += audit.weight * audit.loss

    def summary(
        self, out: str, relative_costs: list[float] | None, run: ThisRun, is_outside_bound: bool
    ) -> Summary:
        bound, changed = self._proved(self._evidence) if self._evidence else (None, self._changed())
        metadata, answers = self._layout.metadata, sum(self._by_exit)
        return Summary(
            out=printable(out),
            model=metadata.name,
            version=self._layout.version,
            rows=self.rows,
            failed=self.failed,
            failures=self._failures,
            skipped=self.skipped,
            first_frame_only=self._first_frame_only,
            **self._containers._asdict(),
            classes=self._by_label(self._classes),
            tags=self._by_label(self._tags) if metadata.task.has_tags else None,
            accepted=self._accepted if metadata.task.accept_above else None,
            exit_ratios=[count / (answers or 1) for count in self._by_exit],
            compute_saved=self._saved(relative_costs) if relative_costs and answers else None,
            changed=changed,
            bound=bound,
            outside_bound=is_outside_bound,
            this_run=run,
        )

    def _by_label(self, counts: Counter[int]) -> dict[str, int]:
        # Two classes may have one label.
        by_label = Counter[str]()
        for class_id, count in counts.items():
            by_label[self._layout.metadata.labels[class_id]] += count
        return dict(by_label.most_common())

    def _saved(self, costs: list[float]) -> float:
        spent = sum(count * cost for count, cost in zip(self._runs_by_exit, costs, strict=True))
        return 1 - spent / sum(self._by_exit)

    def _proved(self, evidence: JobEvidence) -> tuple[Bound, Changed]:
        metadata, goal, rows = self._layout.metadata, evidence.promise.goal, evidence.rows or 1
        # If the evidence was not enough, only the full model's answers have been written.
        changed, *lost = (evidence.most * evidence.is_enough).tolist()
        bound = Bound(
            **asdict(goal),
            changed_at_most=changed / rows,
            recall_at_least={
                metadata.labels[flag.class_id]: kept / (kept + most) if most else 1
                for flag, kept, most in zip(metadata.task.flags, evidence.kept, lost, strict=True)
            },
        )
        return bound, Changed(
            audited=self._audited,
            found=self._found,
            share=min(changed, evidence.estimate[0].sum()) / rows,
            interval=(0, bound.changed_at_most),
            lost_a_flag=self._lost_a_flag,
        )

    def _changed(self) -> Changed | None:
        if not self._weights:
            return None
        from scipy.special import betaincinv

        share = min(1, self._weighted_loss / self._weights)
        # The Clopper-Pearson interval, at the effective sample size of the weighted audits.
        audits = self._weights**2 / self._squared_weights
        changed, same = share * audits, (1 - share) * audits
        return Changed(
            audited=self._measured,
            found=self._measured_changes,
            share=share,
            interval=(
                betaincinv(changed, same + 1, 0.025) if changed else 0,
                betaincinv(changed + 1, same, 0.975) if same else 1,
            ),
            lost_a_flag=self._lost_a_flag,
        )


def _commonest(counts: dict[str, int]) -> str:
    shown = [f"{label} {count:,}" for label, count in [*counts.items()][:_CLASSES_SHOWN]]
    if (more := len(counts) - len(shown)) > 0:
        shown.append(f"and {more:,} more, which --json lists")
    return ", ".join(shown) or "none"
