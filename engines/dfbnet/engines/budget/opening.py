"""Where a model's error budget starts: its thresholds, and whether they are certified."""

from dfbnet.engines.budget.budget_file import BudgetFile
from dfbnet.engines.budget.rule import ErrorBudget, Terms, new_state
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.thresholds import Thresholds

# With no certificate, the odds of a change at the base threshold are this many times the bound.
# The factor is well above 1, as most early answers are far more confident than the threshold.
_UNCERTIFIED_ODDS = 12


def budget_of(model: Model, goal: Goal, file: BudgetFile, audit_rate: float | None) -> ErrorBudget:
    """Resumes from `file`. Only a certified model gets a starting balance, and only once."""
    terms, flags = Terms.of(goal, audit_rate), len(model.chain.task.flag_labels)
    state = file.begin(new_state(terms, flags, is_certified(model, goal)))
    return ErrorBudget(goal, terms, state, base_thresholds(model, goal), lowest_thresholds(model))


def is_certified(model: Model, goal: Goal) -> bool:
    """Whether a certificate holds for this goal or a stricter one, on this device."""
    if not (proved := model.certificate):
        return False
    # An answer with the same tags has them all in common.
    is_comparable = proved.risk in (goal.risk, "disagreement")
    keeps_flags = (proved.min_recall or 0) >= (goal.min_recall or 0)
    return is_comparable and proved.bound <= goal.bound and keeps_flags


def base_thresholds(model: Model, goal: Goal) -> Thresholds:
    """The thresholds at half the cap. A certificate for another bound or device is scaled."""
    manifest = model.bundle.manifest
    if (proved := manifest.certificate) and proved.risk != "accuracy_loss":
        scale = goal.bound / proved.bound
        return tuple(max(0, 1 - scale * (1 - threshold)) for threshold in proved.thresholds)
    return (1 / (1 + _UNCERTIFIED_ODDS * goal.bound),) * manifest.exits


def lowest_thresholds(model: Model) -> Thresholds:
    """Below these thresholds a class collapses, or an exit raises a flag."""
    manifest, least = model.bundle.manifest, model.chain.task.least_threshold
    guarded = manifest.certificate and manifest.certificate.laxest_thresholds
    if guard := manifest.gate.guard:
        guarded = (*guard.floors, 0)
    return tuple(max(least, item) for item in guarded or (0.0,) * manifest.exits)
