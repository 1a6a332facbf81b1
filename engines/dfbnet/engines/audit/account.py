"""Steering's account. It lasts as long as the promise does, through every version of a model."""

from dataclasses import dataclass, field


@dataclass
class FlagAccount:
    credit: float
    # Answers that raised it. They are all the main stream's own.
    kept: int = 0
    # An unbiased estimate of the images that the main stream would have flagged as well.
    lost: float = 0


@dataclass
class Account:
    credit: float
    flags: list[FlagAccount]
    # It began with credit, and the slack allows for that.
    had_starting_credit: bool
    # The lowest floor on an audit's probability so far, on which the slack rests.
    min_audit_rate: float
    answers: int = 0
    bypassed: int = 0
    audits: int = 0
    # An unbiased estimate of how many answers changed.
    changed: float = 0
    # The audits that are on their way, and how many answers they stand for.
    pending: int = 0
    pending_weight: float = 0
    # What it is an account of, and the exits that it last steered.
    subject: str = field(default="", kw_only=True)
    exits: str = field(default="", kw_only=True)

    def write_off_pending(self) -> None:
        """No one will finish these audits, so they count as changed answers and lost flags."""
        weight, self.pending, self.pending_weight = self.pending_weight, 0, 0
        self.changed += weight
        self.credit -= weight
        for flag in self.flags:
            flag.lost += weight
            flag.credit -= weight
