"""What `optimize` and `attach` tell the user at the end."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dfbnet.engines.bundle.manifest import QUANTISED, Precision
from dfbnet.engines.evaluation.costs import TOO_BUSY
from dfbnet.engines.terminal import printable
from dfbnet.export.optimizer.result import BranchSummary, Optimized

if TYPE_CHECKING:
    from dfbnet.models.attach.pipeline import Attached

_BOUNDS = (0.01, 0.02, 0.03, 0.05)
# With just the fewest images, one changed answer would fail the proof.
_ROOM_TO_SPARE = 4


def summarise_optimize(result: Optimized) -> str:
    lines, facts = _tried(result.tried), {}
    if certificate := result.certificate:
        names = (*result.exits, "your model")
        for number, (name, share) in enumerate(zip(names, result.exit_ratios, strict=False), 1):
            lines.append(f"Exit {number} answers {share:4.0%}: {name}")
        lines.append("")
        facts["Certified"] = (
            f"at most {certificate.bound * 100:g}% of answers change, at "
            f"{certificate.confidence * 100:g}% confidence, on images like these "
            f"({certificate.observed:.1%} of {certificate.tested:,} did)"
        )
        facts |= comparisons(result)
        facts["Compute saved"] = f"{1 - 1 / result.speedup:.0%}"
        if result.device != "cpu":
            facts["GPUs needed"] = f"{10 / result.speedup:.1f} for every 10 in use now"
    else:
        facts["No early exits"] = f"{result.obstacle}. The bundle serves your model as it is"
    facts["Your answers"] = _checked(result.expected_answers)
    facts["Serve it"] = f"dfbnet serve {shlex.quote(str(result.bundle))}"
    lines += (f"{name:<16}{fact}" for name, fact in facts.items())
    return "\n".join(map(printable, lines))


def comparisons(result: Optimized) -> dict[str, str]:
    """The three figures, and whatever must be said with them."""
    facts = {"Speed-up": f"{result.speedup:.2f}x against your model as it is, {result.setting}"}
    if result.int8_alone:
        facts["Int8 alone"] = (
            "your model in int8 keeps the bound and no cascade beats it, so the bundle serves that"
        )
    elif result.speedup_over_int8 and result.int8_disagreement is not None:
        facts["Against int8"] = (
            f"{result.speedup_over_int8:.2f}x against your model in int8 alone, which changed "
            f"{result.int8_disagreement:.1%} of answers"
        )
    else:
        facts["Against int8"] = f"not timed: {result.int8_obstacle or 'the model has no int8 copy'}"
    facts["Spared"] = (
        f"{result.spared:.0%} of images never reach your model or a copy of it. "
        "Only this figure carries over to other hardware"
    )
    if not result.timing_is_steady:
        facts["Warning"] = TOO_BUSY
    return facts


def summarise_attach(
    attached: "Attached",
    pays: bool,
    checked: tuple[int, int] | None,
    unused_images: int,
    precision: Precision,
    data: Path,
    out: Path,
) -> str:
    from dfbnet.engines.calibration.bounds import fewest_tested
    from dfbnet.engines.calibration.uncertified import fastest_within

    lines = _tried(BranchSummary.of_all(attached.tried))
    if plan := attached.plan:
        lines.append(f"Kept, on {len(plan.record)} held-out images:")
        lines += (f"  exit {n}: {item.description}" for n, item in enumerate(plan.branches, 1))
        for limit, (_, speedup) in fastest_within(plan.record, plan.costs, _BOUNDS[:3]).items():
            lines.append(f"Expect about {speedup:.2f}x where {limit:.0%} of answers change.")
        lines += ["A proved bound needs a margin, so it gives somewhat less.", ""]
    lines += [f"Your answers: {_checked(checked)}.", f"Wrote {out}."]
    folder = shlex.quote(str(data))
    export = f"  export-engines {shlex.quote(str(out))} --out bundle"
    export += f" --precision {precision} --data {folder}" if precision in QUANTISED else ""
    if pays:
        provable = (
            f"{folder} --max-disagreement {bound:g}"
            for bound in _BOUNDS
            if unused_images >= _ROOM_TO_SPARE * fewest_tested("disagreement", bound, 0.95)
        )
        goal = next(provable, "MORE_IMAGES --max-disagreement 0.02")
        lines += ["Next:", export, f"  dfbnet calibrate bundle --data {goal}"]
    else:
        lines += [
            "Exits would not pay for this model on these images, so they are closed. More images,",
            "or a small network for --branch-from, may change that. To serve the model as it is:",
            export,
            "  dfbnet serve bundle --main-only",
        ]
    return "\n".join(map(printable, lines))


def _tried(branches: Sequence[BranchSummary]) -> list[str]:
    if not branches:
        return []
    lines = ["speed-up  cost  agrees  each branch, as the only early exit"]
    lines += (
        f"{item.speedup:7.2f}x{item.cost:6.0%}{item.agreement:8.1%}  {item.description}"
        for item in branches
    )
    return [*lines, ""]


def _checked(counts: tuple[int, int] | None) -> str:
    if counts is None:
        return "not checked against your own pipeline; --expect does that"
    return "{} of the {} in --expect differ from the main stream's".format(*counts)
