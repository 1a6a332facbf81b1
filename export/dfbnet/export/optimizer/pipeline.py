"""The optimiser, from end to end. `attach` is the same line, stopped once there is a plan."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Literal, overload

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.files import require_writable
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.cli.options import decode_on_with
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.export.optimizer import export, proof
from dfbnet.export.optimizer.candidates import KINDS
from dfbnet.export.optimizer.candidates.kind import Context
from dfbnet.export.optimizer.candidates.small_networks import load_small_networks
from dfbnet.export.optimizer.costs import BackendCosts, CostSource
from dfbnet.export.optimizer.pixel_store import PixelStore
from dfbnet.export.optimizer.plan import Search, choose_plan
from dfbnet.export.optimizer.preprocessing_check import check_expected
from dfbnet.export.optimizer.processor_check import check_processor
from dfbnet.export.optimizer.race import Incumbent, require_faster
from dfbnet.export.optimizer.result import NoGainError, Optimized
from dfbnet.export.optimizer.runner import Runner
from dfbnet.export.optimizer.sample import read_sample
from dfbnet.export.optimizer.scarce_flags import require_flagged, search_share
from dfbnet.export.optimizer.scores import Scorer
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.summary import NO_DATA, Attached, describe, write_report
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.throughput import time_a_job
from dfbnet.export.optimizer.time_left import TimeLeft
from dfbnet.export.optimizer.training_budget import TrainingBudget
from dfbnet.export.optimizer.work_folder import work_folder
from dfbnet.export.staging import publish, staging_folder
from dfbnet.export.target import ServingTarget, needing_memory_on, on_first_that_works
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions


@overload
def run(
    settings: OptimizerSettings,
    prices: CostSource | None = None,
    incumbent: Incumbent | None = None,
) -> Optimized: ...
@overload
def run(settings: OptimizerSettings, *, stop_at_the_plan: Literal[True]) -> Attached: ...
def run(
    settings: OptimizerSettings,
    prices: CostSource | None = None,
    incumbent: Incumbent | None = None,
    *,
    stop_at_the_plan: bool = False,
) -> Optimized | Attached:
    """Costs are timed on the back end that will serve, unless `prices` gives them.

    With an `incumbent`, it writes a bundle that beats that one, or raises `NoGainError`. The
    learner tries again until it wins, so that certificate is provisional.
    """
    out, decode_on = settings.out, decode_on_with(settings.exact_resize, settings.decode_on)
    if settings.report:
        require_writable(settings.report)
    targets = ServingTarget.choices(
        *(settings.backend, settings.device, settings.precision),
        int8_by_default=not stop_at_the_plan,
        batch_size=settings.batch_size,
        threads=settings.threads,
    )
    if decode_on == "gpu" and targets[0].gpu is None:
        raise DfbnetError("--decode-on gpu needs a GPU, and this run is on the CPU")
    with (
        nullcontext(out) if stop_at_the_plan else staging_folder(out) as staging,
        work_folder(out, settings.keep_scores) as work,
        ExitStack() as resources,
    ):
        # 1. The sample, and the model that is to teach.
        teacher = Teacher.load(settings, targets[0].gpu)
        bounds = (settings.max_disagreement, settings.min_recall, settings.confidence)
        goal = Goal.for_task(teacher.metadata.task, *bounds)
        with needing_memory_on(targets[0].gpu):
            checked = check_expected(teacher, settings)

        def check_own_processor(photos: Sequence[ImageFile] = ()) -> None:
            # The answers of the user's pipeline outrank it.
            if not checked:
                check_processor(teacher, PreprocessingOptions.of(settings), photos)

        def as_it_is(target: ServingTarget) -> Bundle:
            return publish(export.stage(teacher, None, Search(), target, work, staging), out)

        if settings.data is None:
            check_own_processor()
            bundle, target = on_first_that_works(targets, lambda t: (as_it_is(t), t))
            return describe(bundle, target, Search(), None, NO_DATA, checked, teacher, False)
        # A bundle with no certificate is served with Pillow's resizing.
        resizing: Resizing = "exact" if settings.exact_resize or stop_at_the_plan else "quick"
        sample = read_sample(settings.data, teacher.preprocessing, resizing, settings.max_images)
        check_own_processor(sample.images.paths)
        pixels = resources.enter_context(closing(PixelStore(sample.images, work.scratch)))
        if incumbent:
            work.forget_all_but(sample.digests)

        def on(target: ServingTarget) -> Optimized | Attached:
            search, trial, obstacle = Search(), None, ""
            try:
                if not stop_at_the_plan:
                    proof.require_images(sample, goal)
                sample.require_enough_to_search()
                small_networks = load_small_networks(settings.branch_from)
                teacher.use_gpu(target.gpu)

                # 2. Scores, by the back end. An image is scored only once a step asks for it.
                served = incumbent.scores if incumbent else None
                scorer = Scorer(Runner(target, sample, pixels, work.scratch), teacher, work, served)
                target = scorer.runner.target
                if not stop_at_the_plan:
                    require_flagged(
                        teacher.task, scorer.logits, len(sample), len(sample.drawn), goal
                    )
                share = search_share(teacher.metadata, scorer.logits, len(sample), goal)
                budget = TrainingBudget.of(settings.train_minutes, settings.epochs, share.images)
                time_left = TimeLeft(scorer, budget, share.images)

                # 3 and 4. Candidates of every kind, each with its cost.
                time_left.begin("Building candidates")
                costs = prices or BackendCosts(scorer.runner, scorer.full_model)
                context = Context(teacher, sample, scorer, share, costs, small_networks, budget)
                kinds = [kind(context) for kind in KINDS]
                bodies = [body for kind in kinds for body in kind.frozen_bodies()]

                # 5. The plan.
                time_left.begin("Choosing the exits")
                search = choose_plan(context, kinds, bodies, goal)
                if stop_at_the_plan:
                    opened = export.save_attached(teacher, sample, search, goal.min_recall, out)
                    return Attached(search, opened, target, len(sample), checked, teacher)
                search.require_gain()

                # 6 and 7. The export, and the proof. Only then is the bundle at `out` replaced.
                time_left.begin("Exporting")
                staged = export.stage(teacher, sample, search, target, work, staging)
                time_left.begin("Proving")
                trial = proof.certify(staged, scorer, search, costs, goal, work, decode_on)
                staged = trial.certified(staged, goal, provisional=incumbent is not None)
                if incumbent:
                    require_faster(staged, incumbent.bundle, scorer, search.used, goal, work)
                bundle = publish(staged, out)
            except NoGainError as reason:
                if stop_at_the_plan or incumbent:
                    raise
                obstacle = str(reason)
                bundle = export.certified_bundle_of(teacher, out, goal, target) or as_it_is(target)
                if bundle.manifest.certificate or settings.report:
                    trial = proof.evaluate(bundle, target, sample)

            # 8. The summary, of what is now at `out`.
            timed = None
            # A learner would time its server's load too, and a forecast is for another machine.
            if trial and bundle.manifest.certificate and not (incumbent or prices):
                timed = time_a_job(bundle, target, trial.table, decode_on)
            result = describe(
                bundle, target, search, trial, obstacle, checked, teacher, bool(prices), timed
            )
            if settings.report and trial:
                write_report(settings.report, result, bundle, trial.table)
            return result

        return on_first_that_works(targets, on)
