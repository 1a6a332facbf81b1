"""Which bundles run under an error budget, and for which bound."""

from safetensors import safe_open

from dfbnet.engines.budget.rule import CONFIDENCE
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.goal import MIN_RECALL, Goal
from dfbnet.engines.images.digests import SEEN


def default_goal(bundle: Bundle) -> Goal | None:
    """None for a model with one exit, and for the paper's networks until they are certified."""
    is_bounded = bundle.manifest.exits > 1 and (_claim_of(bundle) or _has_added_exits(bundle))
    return goal_of(bundle) if is_bounded else None


def goal_of(
    bundle: Bundle, max_disagreement: float | None = None, min_recall: float | None = None
) -> Goal:
    """A value that is not given comes from the bundle's certificate, or else is the default."""
    manifest, claim = bundle.manifest, _claim_of(bundle)
    if manifest.task.is_multi_label and not (max_disagreement or min_recall):
        if claim and claim.risk == "tag_mismatch":
            min_recall = round(1 - claim.bound, 12)
        elif not claim and manifest.gate.kind == "tag-overlap":
            min_recall = MIN_RECALL
    return Goal.for_task(manifest.task, max_disagreement, min_recall, CONFIDENCE, claim)


def _claim_of(bundle: Bundle) -> Certificate | None:
    """A certificate for another device, or a dropped one, still says what the user relies on."""
    found = bundle.last_certificate
    return found if found and found.risk != "accuracy_loss" else None


def _has_added_exits(bundle: Bundle) -> bool:
    """Only `optimize` and `attach` record the images that shaped a checkpoint."""
    with safe_open(bundle.path(bundle.manifest.checkpoint), "np") as file:
        return SEEN in set(file.keys())
