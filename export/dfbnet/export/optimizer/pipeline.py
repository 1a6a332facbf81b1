"""The optimiser: sample, score, candidates, costs, plan, export, proof, summary.

`optimize` takes every step, `improve` is its form for the learner, and `attach` stops at the plan.
Each reads the sample once, and takes the other steps on the first back end that works.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import require_writable
from dfbnet.engines.bundle.goal import NO_RULE
from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer import export, proof, time_left
from dfbnet.export.optimizer.candidates import KINDS
from dfbnet.export.optimizer.candidates.kind import Context
from dfbnet.export.optimizer.candidates.ladder import load_small_networks
from dfbnet.export.optimizer.costs import BackendCosts, CostSource
from dfbnet.export.optimizer.first_estimate import with_estimates
from dfbnet.export.optimizer.incumbent import Incumbent, require_faster
from dfbnet.export.optimizer.inputs import Inputs, load_teacher, open_inputs, serving_targets
from dfbnet.export.optimizer.preprocessing.processor_check import check_processor
from dfbnet.export.optimizer.result import NoGainError, Optimized
from dfbnet.export.optimizer.runner import Runner
from dfbnet.export.optimizer.scarce_flags import require_flagged, search_share
from dfbnet.export.optimizer.scores import Scorer, ServedScores
from dfbnet.export.optimizer.search import Search, choose_plan
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.summary import NO_DATA, Attached, describe, write_report
from dfbnet.export.optimizer.throughput import time_a_job
from dfbnet.export.optimizer.training_budget import TrainingBudget
from dfbnet.export.optimizer.warm_start import warm_start
from dfbnet.export.optimizer.work_folder import work_folder
from dfbnet.export.staging import publish, staging_folder
from dfbnet.export.target import ServingTarget, on_first_that_works
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions


def optimize(settings: OptimizerSettings, costs: CostSource | None = None) -> Optimized:
    """Writes a bundle with certified exits or, if none pays, falls back on the model as it is.

    Candidates are timed on the back end that will serve them, unless `costs` prices them.
    """
    if settings.data is None:
        return _write_model_alone(settings)
    if settings.report:
        require_writable(settings.report)
    with staging_folder(settings.out) as staging, open_inputs(settings) as inputs:
        return on_first_that_works(inputs.targets, partial(_optimize_on, inputs, costs, staging))


def _optimize_on(
    inputs: Inputs, costs: CostSource | None, staging: Path, target: ServingTarget
) -> Optimized:
    teacher, goal = inputs.teacher, inputs.goal
    out, report = inputs.settings.out, inputs.settings.report
    # Any step may give up. The summary then reports what the steps before it found.
    search, trial, reason, timed = Search(), None, "", None
    try:
        context = _score(inputs, target, costs=costs)
        search = _plan(inputs, context)
        staged, trial = _export_and_prove(inputs, context, search, staging)
        bundle = publish(trial.certified(staged, goal, provisional=False), out)
    except NoGainError as error:
        reason = str(error) + search.is_warm_start * ". Run this again for a whole search"
        earlier = export.certified_bundle_of(teacher, out, goal, target)
        if earlier and inputs.settings.name:
            earlier = export.renamed(earlier, inputs.settings.name)
        bundle = earlier or export.publish_model_alone(
            teacher, target, inputs.work, staging, out, search
        )
        if bundle.manifest.certificate or report:
            trial = proof.evaluate(bundle, target, inputs.sample)
    # Given costs are another machine's, so timing a job on this one would say nothing.
    if trial and bundle.manifest.certificate and not costs:
        timed = time_a_job(bundle, target, trial.table, inputs.decode_on)
    result = describe(bundle, teacher, target, search, trial, reason, timed, bool(costs))
    if report and trial:
        write_report(report, result, bundle, trial.table)
    return result


def improve(settings: OptimizerSettings, incumbent: Incumbent) -> Optimized:
    """Writes a bundle that beats the one in service, or raises `NoGainError`."""
    with staging_folder(settings.out) as staging, open_inputs(settings) as inputs:
        inputs.work.forget_all_but(inputs.sample.digests)
        return on_first_that_works(inputs.targets, partial(_improve_on, inputs, incumbent, staging))


def _improve_on(
    inputs: Inputs, incumbent: Incumbent, staging: Path, target: ServingTarget
) -> Optimized:
    context = _score(inputs, target, served=incumbent.scores)
    # No one reads what more images would give, which is all that the comparison is kept for.
    search = replace(_plan(inputs, context), compared=None)
    staged, trial = _export_and_prove(inputs, context, search, staging)
    # The learner tries until it wins, so its certificate is provisional.
    staged = trial.certified(staged, inputs.goal, provisional=True)
    require_faster(staged, incumbent.bundle, context.scorer, search.used, inputs.goal, inputs.work)
    # No job is timed, since the server's load would be timed with it.
    return describe(publish(staged, inputs.settings.out), inputs.teacher, target, search, trial)


def attach(settings: OptimizerSettings) -> Attached:
    """Writes the plan as a checkpoint."""
    with open_inputs(settings, will_prove=False) as inputs:
        return on_first_that_works(inputs.targets, partial(_attach_on, inputs))


def _attach_on(inputs: Inputs, target: ServingTarget) -> Attached:
    teacher, sample, goal = inputs.teacher, inputs.sample, inputs.goal
    search = _plan(inputs, _score(inputs, target))
    is_open = export.save_attached(teacher, sample, search, goal.min_recall, inputs.settings.out)
    return Attached(search, is_open, target, len(sample), teacher)


def _score(
    inputs: Inputs,
    target: ServingTarget,
    costs: CostSource | None = None,
    served: ServedScores | None = None,
) -> Context:
    """Builds the full model on the back end. An image is scored once a step asks for it."""
    settings, teacher, sample, goal = inputs.settings, inputs.teacher, inputs.sample, inputs.goal
    if teacher.task.spec.keeps_everything:
        raise (NoGainError if inputs.will_prove else DfbnetError)(NO_RULE)
    if inputs.will_prove:
        proof.require_images(sample, goal)
    sample.require_enough_to_search()
    small_networks = load_small_networks(settings.branch_from, teacher.multiply_adds)

    runner = Runner(target, sample, inputs.pixels, inputs.work.scratch)
    scorer = Scorer(runner, teacher, inputs.work, served)
    if inputs.will_prove:
        require_flagged(teacher.task, scorer.logits, len(sample), len(sample.drawn), goal)

    share = search_share(teacher.metadata, scorer.logits, len(sample), goal)
    budget = TrainingBudget.of(
        settings.train_minutes, settings.epochs, teacher.device.type == "cuda"
    )
    costs = costs or BackendCosts(runner, scorer.full_model)
    return Context(teacher, sample, scorer, share, costs, small_networks, budget)


def _plan(inputs: Inputs, context: Context) -> Search:
    """Candidates of every kind, each with its cost, and the best chain of them."""
    time_left.begin("Building candidates", context)
    warm = warm_start(context, inputs.earlier, inputs.goal) if inputs.earlier else Search()
    if warm.plan:
        return warm
    kinds = [kind(context) for kind in KINDS]
    built = (body for kind in kinds for body in kind.frozen_bodies())
    bodies = list(with_estimates(built, context, inputs.goal))
    time_left.begin("Choosing the exits", context)
    search = choose_plan(context, kinds, bodies, inputs.goal)
    # The images that ruled a warm start out have influenced the plan too.
    return replace(search, used=max(search.used, warm.used))


def _export_and_prove(
    inputs: Inputs, context: Context, search: Search, staging: Path
) -> tuple[Bundle, proof.Trial]:
    search.require_gain()
    scorer, goal, work = context.scorer, inputs.goal, inputs.work
    target = scorer.runner.target
    time_left.begin("Exporting", context)
    staged = export.stage(inputs.teacher, inputs.sample, search, target, work, staging)
    time_left.begin("Proving", context)
    return staged, proof.certify(
        staged, scorer, search, context.costs, goal, work, inputs.decode_on
    )


def _write_model_alone(settings: OptimizerSettings) -> Optimized:
    out, targets = settings.out, serving_targets(settings)
    with staging_folder(out) as staging, work_folder(out, settings.keep_scores) as work:
        teacher = load_teacher(settings, targets[0].gpu)
        check_processor(teacher, PreprocessingOptions.of(settings))

        def write(target: ServingTarget) -> Optimized:
            bundle = export.publish_model_alone(teacher, target, work, staging, out)
            reason = NO_RULE if teacher.task.spec.keeps_everything else NO_DATA
            return describe(bundle, teacher, target, Search(), None, reason)

        return on_first_that_works(targets, write)
