"""What `optimize` and `attach` tell the user at the end."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import write_atomically
from dfbnet.engines.bundle.manifest import QUANTISED
from dfbnet.engines.bundle.task_spec import TaskSpec
from dfbnet.engines.calibration.bounds import fewest_tested
from dfbnet.engines.calibration.uncertified import fastest_within
from dfbnet.engines.cli.settings import as_words
from dfbnet.engines.errors import DfbnetError, WriteError
from dfbnet.engines.evaluation.claims import RISKS, certificate_facts, crossing_facts
from dfbnet.engines.evaluation.class_losses import class_facts
from dfbnet.engines.evaluation.costs import TOO_BUSY
from dfbnet.engines.evaluation.report import render_report
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.jobs.end_to_end import EndToEnd
from dfbnet.engines.terminal import printable
from dfbnet.export.optimizer.filter_choice import as_typed
from dfbnet.export.optimizer.proof import Trial
from dfbnet.export.optimizer.result import BranchSummary, Optimized, early_exit_rate
from dfbnet.export.optimizer.search import Search
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.throughput import throughput_facts
from dfbnet.export.optimizer.trade_offs import trade_off_facts
from dfbnet.export.target import ServingTarget
from dfbnet.models.loaders.raw_outputs import listed

log = logging.getLogger(__name__)

NO_DATA = "there was no --data to learn from"
_NO_INT8_IF_WARM = "a warm start builds only the exits that the earlier version had"
_BOUNDS = (0.01, 0.02, 0.03, 0.05)
# With just the fewest images, one changed answer would fail the proof.
_MARGIN = 4


@dataclass(frozen=True)
class Attached:
    search: Search
    has_open_exits: bool
    target: ServingTarget
    # The number of groups of near-duplicates.
    groups: int
    teacher: Teacher


def describe(
    bundle: Bundle,
    teacher: Teacher,
    target: ServingTarget,
    search: Search,
    trial: Trial | None,
    reason: str = "",
    timed: EndToEnd | None = None,
    has_given_costs: bool = False,
) -> Optimized:
    """`reason` is why there are no new exits. If `bundle` is certified, `trial` is its own."""
    manifest = bundle.manifest
    plan = None if reason else search.plan
    row = trial.table.results[0] if trial and manifest.certificate else None
    is_earlier = bool(reason and manifest.certificate)
    branches, int8_ms = plan.branches if plan else (), trial.table.costs.int8_ms if trial else None
    profiles = tuple(item.priced.profile for item in branches if item.priced.profile)
    ratios = tuple(row.exit_ratios) if row else (1.0, 0.0)
    return Optimized(
        bundle=bundle.folder,
        thresholds=manifest.thresholds,
        speedup=row.speedup if row else 1.0,
        speedup_over_int8=int8_ms / row.ms if row and int8_ms else None,
        other_bounds=trial.other_bounds if trial and plan else (),
        speedup_with_twice_the_images=trial.speedup_with_twice_the_images
        if trial and plan
        else None,
        end_to_end_speedup=(timed.speedup if timed else None) if row else 1.0,
        end_to_end=timed,
        spared=None if is_earlier else early_exit_rate(profiles, ratios),
        int8_disagreement=search.int8_alone.branches[0].disagreement if search.int8_alone else None,
        int8_obstacle=target.no_int8_reason or (_NO_INT8_IF_WARM if search.is_warm_start else None),
        int8_alone=bool(plan and plan is search.int8_alone and not any(manifest.thresholds)),
        timing_is_steady=trial.table.costs.is_steady if trial else True,
        is_forecast=has_given_costs and not reason,
        certificate=manifest.certificate,
        obstacle=reason,
        kept_earlier_bundle=is_earlier,
        warm_start=bool(plan and search.is_warm_start),
        exits=tuple(item.description for item in branches),
        exit_profiles=profiles,
        exit_ratios=ratios,
        tried=_tried(search),
        backend=target.backend,
        device=trial.device if trial else str(target.device),
        precision=manifest.precision,
        batch_size=min(target.batch_size, manifest.max_batch),
        expected_answers=teacher.expected_answers,
        skipped_images=len({*search.skipped, *(trial.table.sample.skipped if trial else ())}),
        task=manifest.task,
        softmax_assumed=teacher.assumes_softmax,
        model_notes=teacher.model.notes,
        class_losses=trial.class_losses if trial and row else (),
        crossings=row.crossings if row else {},
    )


def write_report(path: Path, result: Optimized, bundle: Bundle, table: Table) -> None:
    part = "the sample" if result.obstacle else "the proof"
    setting = f"{bundle.manifest.name} on {len(table.sample.paths)} images of {part}"
    facts = _notices(result)
    if result.certificate:
        facts |= _comparisons(result) | class_facts(result.class_losses, result.task)
        facts |= crossing_facts(result.crossings)
    page = render_report(
        table,
        bundle.manifest,
        result.certificate,
        f"{setting}; {result.setting}",
        bundle.folder,
        facts,
        is_the_proof=not result.kept_earlier_bundle,
        is_forecast=result.is_forecast,
    )
    try:
        write_atomically(path, page.encode())
    except WriteError as error:
        raise DfbnetError(f"{error}. The bundle itself is ready, at {bundle.folder}") from error
    log.info("Wrote %s", path)


def summarise_optimize(result: Optimized) -> str:
    lines = _as_table(result.tried)
    if result.exits:
        names = (*result.exits, "your model")
        for number, (name, share) in enumerate(zip(names, result.exit_ratios, strict=False), 1):
            lines.append(f"Exit {number} answers {share:4.0%} of images: {name}")
        lines.append("")
    facts = _notices(result) | _filter_facts(result.task)
    if result.certificate:
        facts |= certificate_facts(result.certificate, not result.kept_earlier_bundle)
        facts |= class_facts(result.class_losses, result.task) | crossing_facts(result.crossings)
        facts["Speed-up"] = f"{result.speedup:.2f}x against your model as it is, {result.setting}"
        facts |= _comparisons(result)
        if not result.timing_is_steady:
            facts["Warning"] = TOO_BUSY
        facts["Compute saved"] = f"{1 - 1 / result.speedup:.0%}"
        if result.device != "cpu":
            gain = result.end_to_end_speedup or result.speedup
            facts["GPUs needed"] = f"{10 / gain:.1f} for every 10 in use now"
    if not result.task.is_raw:
        facts["Your answers"] = _checked(result.expected_answers)
    facts["Serve it"] = f"dfbnet serve {shlex.quote(str(result.bundle))}"
    if result.obstacle == NO_DATA:
        facts["Or learn exits"] = f"{facts['Serve it']} --learn sample"
    lines += (f"{name:<16}{fact}" for name, fact in facts.items())
    return "\n".join(map(printable, lines))


def _notices(result: Optimized) -> dict[str, str]:
    facts = {"Skipped": _skipped(result.skipped_images)} if result.skipped_images else {}
    if result.model_notes:
        facts["Your model"] = ". Also, ".join(result.model_notes)
    if result.warm_start:
        facts["Warm start"] = (
            "from the exits of your earlier model at --out. Run this again for a whole search"
        )
    if not result.certificate:
        facts["No early exits"] = f"{result.obstacle}. The bundle serves your model as it is"
    elif result.kept_earlier_bundle:
        facts["No new exits"] = result.obstacle
        facts["Kept"] = (
            "the certified bundle that was already at --out. The figures below are its own"
        )
    return facts


def _filter_facts(task: TaskSpec) -> dict[str, str]:
    facts = {"Keeps if": " and ".join(as_typed(task))} if task.rules else {}
    return facts | {"Outputs": listed([*task.outputs])} if task.is_raw else {}


def _comparisons(result: Optimized) -> dict[str, str]:
    """The figures that go with a certified bundle's speed-up."""
    facts = throughput_facts(result.end_to_end) if result.end_to_end else {}
    if result.int8_alone:
        facts["Int8 alone"] = (
            "your model in int8 is within the bound and no cascade beats it, so it is served"
        )
    elif result.speedup_over_int8 and result.int8_disagreement is not None:
        facts["Against int8"] = (
            f"{result.speedup_over_int8:.2f}x against your model in int8 alone, which changed "
            f"{result.int8_disagreement:.1%} of answers"
        )
    elif not result.kept_earlier_bundle:
        facts["Against int8"] = f"not timed: {result.int8_obstacle or 'the model has no int8 copy'}"
    if result.spared is not None:
        facts["Early-exit rate"] = (
            f"{result.spared:.0%} of images never reach your model or a copy of it. "
            "Unlike the timings, this holds on any hardware"
        )
    return facts | trade_off_facts(result)


def summarise_attach(attached: Attached, settings: OptimizerSettings) -> str:
    search, out, lines = attached.search, settings.out, _as_table(_tried(attached.search))
    if plan := search.plan:
        lines.append(f"Kept, on {len(plan.ordering)} held-out images:")
        lines += (f"  exit {n}: {item.description}" for n, item in enumerate(plan.branches, 1))
        fastest = fastest_within(plan.ordering, plan.costs, _BOUNDS[:3], settings.min_recall)
        for limit, (_, speedup) in fastest.items():
            lines.append(
                f"Expect about {speedup:.2f}x where {limit:.0%} of {RISKS[plan.record.risk]}."
            )
        lines += ["Certified thresholds need a safety margin, so expect a little less.", ""]
    lines.append(f"The images form {attached.groups:,} groups; near-duplicates count as one.")
    if search.skipped:
        lines.append(f"Skipped {_skipped(len(search.skipped))}.")
    lines += (f"Your model: {note}." for note in attached.teacher.model.notes)
    if not attached.teacher.task.spec.is_raw:
        lines.append(f"Your answers: {_checked(attached.teacher.expected_answers)}.")
    lines.append(f"Wrote {out}.")
    precision = attached.target.bundle_precision(bool(plan and plan.has_int8))
    folder = shlex.join([str(settings.data), *as_words({"column": settings.column})])
    unused_groups = attached.groups - search.used
    export = f"  export-engines {shlex.quote(str(out))} --out bundle"
    export += f" --precision {precision} --data {folder}" if precision in QUANTISED else ""
    if attached.has_open_exits:
        provable = (
            f"{folder} --max-disagreement {bound:g}"
            for bound in _BOUNDS
            if unused_groups >= _MARGIN * fewest_tested("disagreement", bound, 0.95)
        )
        goal = next(provable, "MORE_IMAGES --max-disagreement 0.02")
        if plan and settings.min_recall:
            goal = folder if plan.record.risk == "tag_mismatch" else goal
            goal += f" --min-recall {settings.min_recall:g}"
        lines += ["Next:", export, f"  dfbnet calibrate bundle --data {goal}"]
    else:
        lines += [
            "Exits would not speed this model up on these images, so they are closed. More images,",
            "or a small network for --branch-from, may help. To serve the model as it is:",
            export,
            "  dfbnet serve bundle --main-only",
        ]
    return "\n".join(map(printable, lines))


def _tried(search: Search) -> tuple[BranchSummary, ...]:
    return tuple(
        BranchSummary(
            description=plan.branches[0].description,
            cost=plan.costs.outcome_ms[0],
            agreement=1 - plan.branches[0].disagreement,
            speedup=plan.speedup,
        )
        for plan in sorted(search.tried, key=lambda plan: -plan.speedup)
    )


def _as_table(branches: Sequence[BranchSummary]) -> list[str]:
    if not branches:
        return []
    lines = [
        "Each candidate as the only early exit. Its cost is a share of your model's time.",
        "speed-up  cost  agrees  candidate",
    ]
    lines += (
        f"{item.speedup:7.2f}x{item.cost:6.0%}{item.agreement:8.1%}  {item.description}"
        for item in branches
    )
    return [*lines, ""]


def _skipped(count: int) -> str:
    return f"{count} of the images, whose scores are not finite"


def _checked(counts: tuple[int, int] | None) -> str:
    if counts is None:
        return "not checked against your own pipeline; --expect does that"
    return "{} of the {} answers in --expect differ from the full model's".format(*counts)
