"""The optimiser: sample, score, candidates, costs, plan, export, proof, summary.

Each entry point reads the sample once, and takes the other steps on the first back end that works.
`_make_exits` has them in order.
"""

from functools import partial
from pathlib import Path

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import require_writable
from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer import export, proof, time_left
from dfbnet.export.optimizer.candidates import KINDS
from dfbnet.export.optimizer.candidates.kind import Context
from dfbnet.export.optimizer.candidates.small_networks import load_small_networks
from dfbnet.export.optimizer.costs import BackendCosts, CostSource
from dfbnet.export.optimizer.incumbent import Incumbent, require_faster
from dfbnet.export.optimizer.inputs import Inputs, load_teacher, open_inputs
from dfbnet.export.optimizer.plan import Search, choose_plan
from dfbnet.export.optimizer.preprocessing.processor_check import check_processor
from dfbnet.export.optimizer.result import NoGainError, Optimized
from dfbnet.export.optimizer.runner import Runner
from dfbnet.export.optimizer.scarce_flags import require_flagged, search_share
from dfbnet.export.optimizer.scores import Scorer
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.summary import NO_DATA, Attached, Findings, describe, write_report
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.throughput import time_a_job
from dfbnet.export.optimizer.training_budget import TrainingBudget
from dfbnet.export.optimizer.work_folder import WorkFolder, work_folder
from dfbnet.export.staging import publish, staging_folder
from dfbnet.export.target import ServingTarget, on_first_that_works
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import Pretrained


def optimize(settings: OptimizerSettings, costs: CostSource | None = None) -> Optimized:
    """Writes a bundle with certified exits or, if none pays, falls back on the model as it is.

    Candidates are timed on the back end that will serve them, unless `costs` prices them.
    """
    if settings.data is None:
        return _optimize_without_data(settings)
    if settings.report:
        require_writable(settings.report)
    targets = _serving_targets(settings)
    with (
        staging_folder(settings.out) as staging,
        open_inputs(settings, targets[0].gpu, given_costs=costs) as inputs,
    ):
        return on_first_that_works(targets, partial(_optimize_on, inputs, staging))


def improve(settings: OptimizerSettings, incumbent: Incumbent) -> Optimized:
    """For the learner: writes a bundle that beats the one in service, or raises `NoGainError`."""
    targets = _serving_targets(settings)
    with (
        staging_folder(settings.out) as staging,
        open_inputs(settings, targets[0].gpu, served_scores=incumbent.scores) as inputs,
    ):
        inputs.work.forget_all_but(inputs.sample.digests)
        return on_first_that_works(targets, partial(_improve_on, inputs, staging, incumbent.bundle))


def attach(settings: OptimizerSettings) -> Attached:
    """Stops at the plan, and writes it as a checkpoint."""
    targets = _serving_targets(settings, int8_by_default=False)
    # A bundle with no certificate is served with Pillow's resizing.
    with open_inputs(settings, targets[0].gpu, exact_resize=True) as inputs:
        return on_first_that_works(targets, partial(_attach_on, inputs))


def _optimize_on(inputs: Inputs, staging: Path, target: ServingTarget) -> Optimized:
    settings, found = inputs.settings, Findings(target, has_given_costs=bool(inputs.given_costs))
    try:
        staged, _ = _make_exits(inputs, found, staging, provisional=False)
        bundle = publish(staged, settings.out)
    except NoGainError as error:
        found.no_gain_reason = str(error)
        bundle = _fall_back(inputs, found, staging)
    # Given costs are another machine's, so timing a job on this one would say nothing.
    if found.trial and bundle.manifest.certificate and not inputs.given_costs:
        found.end_to_end = time_a_job(bundle, found.target, found.trial.table, inputs.decode_on)
    result = describe(bundle, inputs.teacher, found)
    if settings.report and found.trial:
        write_report(settings.report, result, bundle, found.trial.table)
    return result


def _improve_on(
    inputs: Inputs, staging: Path, in_service: Bundle, target: ServingTarget
) -> Optimized:
    """No job is timed, since the server's load would be timed with it."""
    found = Findings(target)
    # The learner tries until it wins, so its certificate is provisional.
    staged, scorer = _make_exits(inputs, found, staging, provisional=True)
    require_faster(staged, in_service, scorer, found.search.used, inputs.goal, inputs.work)
    return describe(publish(staged, inputs.settings.out), inputs.teacher, found)


def _attach_on(inputs: Inputs, target: ServingTarget) -> Attached:
    teacher, sample, goal = inputs.teacher, inputs.sample, inputs.goal
    sample.require_enough_to_search()
    small_networks = load_small_networks(inputs.settings.branch_from)
    scorer = _score(inputs, target)
    search = _plan(inputs, _context(inputs, scorer, small_networks))
    is_open = export.save_attached(teacher, sample, search, goal.min_recall, inputs.settings.out)
    return Attached(search, is_open, scorer.runner.target, len(sample), teacher)


def _make_exits(
    inputs: Inputs, found: Findings, staging: Path, provisional: bool
) -> tuple[Bundle, Scorer]:
    """From the sample to a certified bundle in `staging`. Any step may raise `NoGainError`."""
    teacher, sample, goal, work = inputs.teacher, inputs.sample, inputs.goal, inputs.work
    proof.require_images(sample, goal)
    sample.require_enough_to_search()
    small_networks = load_small_networks(inputs.settings.branch_from)

    scorer = _score(inputs, found.target)
    found.target = target = scorer.runner.target
    require_flagged(teacher.task, scorer.logits, len(sample), len(sample.drawn), goal)

    context = _context(inputs, scorer, small_networks)
    found.search = search = _plan(inputs, context)
    search.require_gain()

    time_left.begin("Exporting", context)
    staged = export.stage(teacher, sample, search, target, work, staging)

    time_left.begin("Proving", context)
    found.trial = proof.certify(staged, scorer, search, context.costs, goal, work, inputs.decode_on)
    return found.trial.certified(staged, goal, provisional), scorer


def _score(inputs: Inputs, target: ServingTarget) -> Scorer:
    """Builds the full model on the back end. An image is scored once a step asks for it."""
    inputs.teacher.use_gpu(target.gpu)
    runner = Runner(target, inputs.sample, inputs.pixels, inputs.work.scratch)
    return Scorer(runner, inputs.teacher, inputs.work, inputs.served_scores)


def _context(inputs: Inputs, scorer: Scorer, small_networks: list[Pretrained]) -> Context:
    """What every kind of candidate is given."""
    settings, teacher, sample = inputs.settings, inputs.teacher, inputs.sample
    share = search_share(teacher.metadata, scorer.logits, len(sample), inputs.goal)
    budget = TrainingBudget.of(settings.train_minutes, settings.epochs, share.images)
    costs = inputs.given_costs or BackendCosts(scorer.runner, scorer.full_model)
    return Context(teacher, sample, scorer, share, costs, small_networks, budget)


def _plan(inputs: Inputs, context: Context) -> Search:
    """Candidates of every kind, each with its cost, and the best chain of them."""
    time_left.begin("Building candidates", context)
    kinds = [kind(context) for kind in KINDS]
    bodies = [body for kind in kinds for body in kind.frozen_bodies()]
    time_left.begin("Choosing the exits", context)
    return choose_plan(context, kinds, bodies, inputs.goal)


def _fall_back(inputs: Inputs, found: Findings, staging: Path) -> Bundle:
    """The bundle already at `--out`, if it proves the goal for this model; else the model alone."""
    teacher, out, target = inputs.teacher, inputs.settings.out, found.target
    earlier = export.certified_bundle_of(teacher, out, inputs.goal, target)
    bundle = earlier or export.publish_model_alone(teacher, target, inputs.work, staging, out)
    if bundle.manifest.certificate or inputs.settings.report:
        found.trial = proof.evaluate(bundle, target, inputs.sample)
    return bundle


def _optimize_without_data(settings: OptimizerSettings) -> Optimized:
    out, targets = settings.out, _serving_targets(settings)
    with staging_folder(out) as staging, work_folder(out, settings.keep_scores) as work:
        teacher = load_teacher(settings, targets[0].gpu)
        check_processor(teacher, PreprocessingOptions.of(settings))
        return on_first_that_works(targets, partial(_without_data_on, teacher, work, staging, out))


def _without_data_on(
    teacher: Teacher, work: WorkFolder, staging: Path, out: Path, target: ServingTarget
) -> Optimized:
    bundle = export.publish_model_alone(teacher, target, work, staging, out)
    return describe(bundle, teacher, Findings(target, no_gain_reason=NO_DATA))


def _serving_targets(
    settings: OptimizerSettings, int8_by_default: bool = True
) -> list[ServingTarget]:
    targets = ServingTarget.choices(
        settings.backend,
        settings.device,
        settings.precision,
        int8_by_default,
        settings.batch_size,
        settings.threads,
    )
    if settings.decode_on == "gpu" and targets[0].gpu is None:
        raise DfbnetError("--decode-on gpu needs a GPU, and this run is on the CPU")
    return targets
