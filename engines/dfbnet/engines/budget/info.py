"""An auditor's figures, as `/model` and `Classifier.error_budget` report them."""

from copy import deepcopy

from pydantic import BaseModel, Field

from dfbnet.engines.budget.auditor import Auditor
from dfbnet.engines.budget.rule import CONFIDENCE
from dfbnet.engines.budget.sampling_bounds import interval
from dfbnet.engines.bundle.certificate import Certificate, Risk


class FlagBudgetInfo(BaseModel):
    label: str
    min_recall: float
    slack: float = Field(
        description="lost <= (1 - min_recall) * the full model's flags + slack + any lost among "
        "the answers in flight."
    )
    credit: float = Field(description="The balance, in lost flags. At 0 the exits close.")
    kept: int = Field(description="Answers that raised the flag.")
    lost: float = Field(description="How many more should have, as the audits estimate it.")
    recall: float | None


class BudgetInfo(BaseModel):
    """The error budget. Its counts persist through reloads and restarts."""

    risk: Risk = Field(description="What `bound`, `changed` and `disagreement` count.")
    bound: float
    slack: float = Field(description="changed <= bound * answers + slack + answers in flight.")
    in_flight: int = Field(description="The most answers given while an audit is pending.")
    confidence: float = Field(description="Of that inequality, and of `interval`.")
    credit: float = Field(description="The balance, in changed answers. At 0 the exits close.")
    cap: float = Field(description="The largest balance. Half of it gives certified thresholds.")
    alarm: bool = Field(description="Audits emptied a balance, which has not recovered yet.")
    answers: int
    bypassed: int
    audits: int
    pending: int
    changed: float = Field(description="How many answers changed, as the audits estimate it.")
    disagreement: float | None = Field(description="changed / answers.")
    interval: tuple[float, float] = Field(description="Of `disagreement`, and anytime-valid.")
    flags: list[FlagBudgetInfo]


class AuditInfo(BaseModel):
    """What the exits change before any audit corrects it, since the load."""

    rate: float = Field(description="The share of all answers that is sampled.")
    sampled: int
    audited: int = Field(description="Answers that were withheld for the full model's.")
    pending: int
    dropped: int = Field(description="Audits for which the full model failed.")
    disagreements: int = Field(description="Among the sampled answers.")
    disagreement: float | None
    interval: tuple[float, float] = Field(description="At 95%, however often it is read.")
    bound: float | None
    alarm: bool = Field(
        description="The budget's alarm. With no budget, `interval` is past `bound`."
    )


def budget_info(auditor: Auditor) -> BudgetInfo | None:
    if not (budget := auditor.budget):
        return None
    with auditor.lock:
        state, unsettled = deepcopy(budget.state), sum(1 / item.chance for item in auditor.pending)
    # All changes that the exits would have made, including those that audits prevented.
    estimate = state.changed + state.found
    ends = interval(estimate, estimate + unsettled, state.min_audit_rate)
    low, high = (min(1, max(0, end - state.found) / (state.answers or 1)) for end in ends)
    flags = [
        FlagBudgetInfo(
            label=label,
            min_recall=budget.goal.min_recall or 1,
            slack=budget.terms.slack,
            credit=flag.balance,
            kept=flag.kept,
            lost=flag.lost,
            recall=flag.kept / (flag.kept + flag.lost) if flag.kept or flag.lost else None,
        )
        for label, flag in zip(auditor.flag_labels, state.flags, strict=True)
    ]
    return BudgetInfo(
        risk=budget.goal.risk,
        bound=budget.goal.bound,
        slack=budget.terms.slack,
        in_flight=auditor.in_flight,
        confidence=CONFIDENCE,
        credit=state.balance,
        cap=budget.terms.cap,
        alarm=state.alarm,
        answers=state.answers,
        bypassed=state.bypassed,
        audits=state.audits,
        pending=state.pending,
        changed=state.changed,
        disagreement=state.changed / state.answers if state.answers else None,
        interval=(low, high),
        flags=flags,
    )


def audit_info(auditor: Auditor, certificate: Certificate | None) -> AuditInfo:
    with auditor.lock:
        sample, pending = deepcopy(auditor.sample), len(auditor.pending)
        answers, audited = auditor.findings.answers, auditor.findings.audits
    # Not over `sampled`, which would assume independent images.
    rate, found = auditor.audit_rate, sample.disagreements / auditor.audit_rate
    low, high = (min(1, end / (answers or 1)) for end in interval(found, found, rate))
    bound = certificate.bound if certificate and certificate.risk == "disagreement" else None
    budget = auditor.budget
    return AuditInfo(
        **vars(sample),
        rate=rate,
        audited=audited,
        pending=pending,
        disagreement=sample.disagreements / sample.sampled if sample.sampled else None,
        interval=(low, high),
        bound=budget.goal.bound if budget else bound,
        alarm=budget.state.alarm if budget else bound is not None and low > bound,
    )
