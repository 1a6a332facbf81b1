"""What `attach` tells the user at the end."""

import shlex
from pathlib import Path

import numpy as np

from dfbnet.engines.calibration.bounds import fewest_tested
from dfbnet.engines.runtime.thresholds import format_thresholds
from dfbnet.engines.terminal import printable
from dfbnet.models.attach.pipeline import Attached
from dfbnet.models.attach.plan import Plan

_BOUNDS = (0.01, 0.02, 0.03, 0.05)
# With just the fewest images, one changed answer would fail the proof.
_ROOM_TO_SPARE = 4


def summarise(attached: Attached, data: Path, out: Path) -> str:
    best = attached.plans[0]
    lines = [f"{'Branches tried':<72}speed-up"]
    for plan in attached.plans:
        names = ", then ".join(option.description for option in plan.options)
        lines.append(f"  {names:<70}{plan.speedup:>7.2f}x")
    lines += ["", *_exits(best), ""]
    lines += [
        f"Expect about {speedup:.2f}x where {limit:.0%} of answers change "
        f"(thresholds {format_thresholds(thresholds)})."
        for limit, (thresholds, speedup) in best.fastest.items()
        if limit in _BOUNDS
    ]
    lines += ["A proved bound needs a margin, so it gives somewhat less.", "", f"Wrote {out}."]
    export = f"  export-engines {shlex.quote(str(out))} --out bundle"
    if attached.pays:
        lines += ["Next:", export, _calibrate(attached.unused_images, data)]
    else:
        lines += [
            "Exits would not pay for this model on these images, so they are closed. More images,",
            "or a small network for --branch-from, may change that. To serve the model as it is:",
            export,
            "  dfbnet serve bundle --main-only",
        ]
    return "\n".join(map(printable, lines))


def _exits(plan: Plan) -> list[str]:
    record = plan.record
    names = [*(option.description for option in plan.options), "the main stream"]
    lines = [f"{f'Kept, on {len(record)} held-out images':<60}{'cost':>8}{'agreement':>12}"]
    for index, name in enumerate(names):
        agreement = np.mean(record.classes[index] == record.main_answers)
        cost = plan.costs.outcome_ms[index]
        lines.append(f"  exit {index + 1}: {name:<50}{cost:>8.0%}{agreement:>12.1%}")
    return lines


def _calibrate(unused: int, data: Path) -> str:
    for bound in _BOUNDS:
        if unused >= _ROOM_TO_SPARE * fewest_tested("disagreement", bound, 0.95):
            folder = shlex.quote(str(data))
            return f"  dfbnet calibrate bundle --data {folder} --max-disagreement {bound:g}"
    return "  dfbnet calibrate bundle --data MORE_IMAGES --max-disagreement 0.02"
