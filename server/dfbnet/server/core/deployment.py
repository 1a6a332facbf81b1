"""One bundle in service: its chains, its error budget, and the counts of its answers."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from dfbnet.engines.budget.auditor import Auditor, route_of
from dfbnet.engines.budget.budget_file import BudgetFile
from dfbnet.engines.budget.findings import Findings
from dfbnet.engines.budget.info import AuditInfo, audit_info, budget_info
from dfbnet.engines.errors import BackendError, DfbnetError, ImageError, ScoreError
from dfbnet.engines.evaluation.savings import Prices, Savings, quick_prices
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.chain_pool import ChainPool
from dfbnet.engines.runtime.row import ImageRow, Route, cancel_rows, when_finished
from dfbnet.engines.runtime.thresholds import PartialThresholds, Thresholds, leaving_at
from dfbnet.server.core.counters import AnswerCounters
from dfbnet.server.core.history import Meter, Totals
from dfbnet.server.core.inputs import decode_image
from dfbnet.server.core.model_info import FlagInfo, ModelInfo, SteeringInfo
from dfbnet.server.core.model_state import ModelState
from dfbnet.server.core.shadow import Shadow
from dfbnet.server.core.time_budget import TimeBudget
from dfbnet.server.core.waiting import call_from_thread, resolve
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)

# A result for each image, or an error of the whole request.
Outcome: TypeAlias = list[Prediction | DfbnetError] | Exception


@dataclass(frozen=True)
class _Running:
    """A model, with a chain for each entry of `--device`."""

    model: Model
    chains: ChainPool


class Deployment:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        counters: AnswerCounters,
        state: ModelState,
        exits_held: bool = False,
        replaced: "Deployment | None" = None,
    ) -> None:
        """With `exits_held`, the exits are closed, whatever the model's own thresholds."""
        self.model = model
        self.manifest = manifest = model.bundle.manifest
        self.version = manifest.version
        self.exits_held = exits_held
        self.decodes_on_gpu = model.decode_on != "cpu"
        self.auditor: Auditor | None = None
        self.shadow: Shadow | None = None
        self.state = state
        self._counters = counters
        self._by_exit = [0] * (manifest.exits + 1)
        self._closed = leaving_at(manifest.exits - 1, manifest.exits)
        self._has_exits = model.chain.workspace.segments > 1
        # A GPU that the old version keeps busy cannot be timed as well as it was at the start.
        prices = replaced._prices if replaced and _costs_the_same(model, replaced.model) else None
        if settings.exact_resize and manifest.resizing("exact") != "exact":
            log.warning(
                "The certificate of %s was proved without --exact-resize, which rounds "
                "differently. An error budget still holds its bound; "
                "`dfbnet calibrate --exact-resize` proves it with that option",
                manifest.name,
            )
        with ExitStack() as on_failure:
            copies = [on_failure.enter_context(model)]
            copies += (on_failure.enter_context(model.copy_on(on)) for on in settings.devices[1:])
            groups = [copies]
            goal = settings.goal_for(model.bundle)
            if goal and self._has_exits and not settings.shadow:
                groups += _bypasses(copies, on_failure)
            if len(groups) > 1:
                prices = prices or Prices.measure(model, groups[1][0])
            elif self._has_exits:
                prices = prices or quick_prices(model)
            self._time = TimeBudget(prices.costs) if prices else None
            if goal or (settings.audit_rate and not model.main_only):
                file = state.budget_file(model.bundle, goal) if goal else BudgetFile()
                self.auditor = Auditor(model, goal, file, settings.audit_rate, len(copies))
            self._budget = self.auditor.budget if self.auditor else None
            if settings.shadow:
                self.shadow = Shadow(model, self._time, self.auditor)
            # The cascade and, under a budget, the full model that bypasses it.
            on_cpu = partial(decode_image, manifest, settings) if self.decodes_on_gpu else None
            self._running = [
                _Running(
                    group[0],
                    ChainPool([copy.chain for copy in group], settings.longest_step, on_cpu),
                )
                for group in groups
            ]
            on_failure.pop_all()
        workspaces = [item.chains.workspaces for item in self._running]
        self.workspaces = workspaces[0]
        self._prices: Prices | None = prices
        self._savings = Savings(manifest.name, prices, *workspaces) if prices else None
        self._meter = Meter(manifest, self._totals())

    async def infer(
        self, images: Sequence[Prepared], thresholds: PartialThresholds | None, trial: bool = False
    ) -> list[Prediction | DfbnetError]:
        done: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        cancel = self.submit(images, thresholds, trial, partial(resolve, done))
        try:
            outcome = await done
        except asyncio.CancelledError:
            cancel()
            raise
        if isinstance(outcome, Exception):
            raise outcome.bare() if isinstance(outcome, DfbnetError) else outcome
        return outcome

    def submit(
        self,
        images: Sequence[Prepared],
        thresholds: PartialThresholds | None,
        trial: bool,
        on_done: Callable[[Outcome], None],
    ) -> Callable[[], None]:
        """`infer` without the cost of a task. Returns a function that cancels the request."""
        self.check_health()
        running, route = self._route(thresholds, trial)
        rows, loop = [*map(route.row, images)], asyncio.get_running_loop()
        when_finished(
            rows, partial(call_from_thread, loop, self._conclude, running.model, trial, on_done)
        )
        running.chains.submit(rows)
        return partial(cancel_rows, rows)

    def gpu_decoded(self) -> tuple[int, int]:
        """Since the load: the JPEGs that the GPUs decoded, and those that they declined."""
        decoders = [decoder for running in self._running for decoder in running.chains.decoders]
        return sum(item.decoded for item in decoders), sum(item.declined for item in decoders)

    @property
    def sample_chance(self) -> float:
        return self.state.samples.chance if self.state.samples else 0

    def close_period(self) -> None:
        """Adds what has happened since the last call to the model's history."""
        if period := self._meter.period_until(self._totals()):
            self.state.history.add(period)
            if self.state.learning and self._budget:
                level = self._budget.level()
                self.state.learning.observe(period.version, period.count, period.saved, level)

    @property
    def thresholds(self) -> Thresholds:
        """The thresholds that a request without its own would get now."""
        if not self._budget:
            return self.model.thresholds
        return self._closed if self._is_bypassing else self._budget.thresholds()

    def compute_saved(self) -> float | None:
        """The share of the full model's time since the load, net of branches and audits."""
        if self._savings:
            return self._savings.saved()
        return 0 if not self._has_exits and self.workspaces[0].rows_run(0) else None

    def steering_info(self) -> SteeringInfo | None:
        if not (info := self.auditor and budget_info(self.auditor)):
            return None
        return SteeringInfo(
            **dict(info),
            bypassing=self._is_bypassing or not self._has_exits,
            outside_bound=self._counters.outside_bound[self.manifest.name,],
            compute_saved=self.shadow.info().compute_saved if self.shadow else self.compute_saved(),
        )

    def audit_info(self) -> AuditInfo | None:
        return audit_info(self.auditor, self.model.certificate) if self.auditor else None

    def flags(self) -> list[FlagInfo]:
        name, labels = self.manifest.name, self.model.chain.task.flag_labels
        lost = self._totals().findings.lost_flags if self.shadow or self.auditor else None
        return [
            FlagInfo(
                label=label,
                above=flag.above,
                raised=self._counters.by_flag[name, label],
                found_lost=None if lost is None else lost[number],
            )
            for number, (flag, label) in enumerate(
                zip(self.manifest.task.flags, labels, strict=True)
            )
        ]

    def describe(self, models: list[str]) -> ModelInfo:
        model, manifest, by_exit = self.model, self.manifest, self._counters.by_exit
        return ModelInfo(
            name=manifest.name,
            version=self.version,
            labels=list(manifest.labels),
            task=manifest.task,
            flags=self.flags(),
            exits=manifest.exits,
            thresholds=list(self.thresholds),
            certificate=model.certificate,
            exits_held=self.exits_held,
            audit=self.audit_info(),
            steering=self.steering_info(),
            shadow=self.shadow.info() if self.shadow else None,
            learning=self.state.learning.info() if self.state.learning else None,
            answers=[
                by_exit[manifest.name, str(n)] for n in (*range(1, manifest.exits + 1), "fused")
            ],
            compute_saved=self.compute_saved(),
            step_seconds=max(running.chains.step_seconds() for running in self._running),
            backend=model.backend,
            device=", ".join(workspace.device.name for workspace in self.workspaces),
            decode_on=model.decode_on,
            precision=manifest.precision,
            main_only=model.main_only,
            max_batch=manifest.max_batch,
            image_size=manifest.preprocessing.size,
            models=models,
        )

    def check_health(self) -> None:
        for running in self._running:
            running.chains.check_health()

    def stop(self) -> None:
        for running in self._running:
            running.chains.stop()

    @property
    def _is_bypassing(self) -> bool:
        can_bypass = self.shadow or len(self._running) > 1
        return bool(
            can_bypass and self._budget and self._time and self._time.bypasses(self._budget)
        )

    def _totals(self) -> Totals:
        if self.shadow:
            by_exit, spent, findings = self.shadow.totals()
            return Totals(by_exit, None if spent is None else (spent, sum(by_exit)), findings)
        findings = Findings()
        if self.auditor:
            with self.auditor.lock:
                findings = self.auditor.findings.copy()
        times: tuple[float, float] | None = (sum(self._by_exit),) * 2
        if self._has_exits:
            times = self._savings.totals() if self._savings else None
        return Totals([*self._by_exit], times, findings)

    def _route(self, own: PartialThresholds | None, trial: bool) -> tuple[_Running, Route]:
        cascade = self._running[0]
        if trial:
            return cascade, Route(self.model.resolve(own))
        if self.shadow:
            return cascade, Route(self._closed, self.shadow.on_answer)
        route = route_of(self.model, self.auditor, own)
        if self.auditor and route.on_answer and self._is_bypassing:
            return self._running[1], Route((0.0,), self.auditor.on_bypassed, route.cpu_only)
        return cascade, route

    def _conclude(
        self, model: Model, trial: bool, on_done: Callable[[Outcome], None], rows: list[ImageRow]
    ) -> None:
        # A cancelled request has had its reply.
        if rows and rows[0].unwanted:
            return
        try:
            # Under a budget, exits that do not pay are bypassed, which needs no warning.
            if self._savings and not (self._budget or self.shadow or trial):
                self._savings.note(len(rows))
            answers = [self._answer(model, row, trial) for row in rows]
        except Exception as error:  # It fails this request alone.
            on_done(error)
        else:
            on_done(answers)

    def _answer(self, model: Model, row: ImageRow, trial: bool) -> Prediction | DfbnetError:
        """A row's answer, which this also counts."""
        if isinstance(row.result, ScoreError | ImageError):
            return row.result
        has_budget = self._budget is not None and not self.shadow
        answer, counters = model.predict(row, has_budget=has_budget), self._counters
        if trial:
            if self._savings:
                self._savings.set_aside(len(row.scores))
            return answer
        self._by_exit[outcome := answer.exit - 1 + row.fused] += 1
        if answer.outside_bound:
            counters.outside_bound[answer.model,] += 1
        elif has_budget and self._time:
            self._time.pay(None if model.main_only else outcome)
        name = answer.model
        counters.by_exit[name, "fused" if row.fused else str(answer.exit)] += 1
        for flag in (task := model.chain.task).flags_of(answer.scores):
            counters.by_flag[name, task.flag_labels[flag]] += 1
        return answer


def _bypasses(copies: Sequence[Model], on_failure: ExitStack) -> list[list[Model]]:
    """The full model alone on each device, as one group. With no memory for it, no group."""
    try:
        with ExitStack() as opened:
            group = [opened.enter_context(copy.load_full_model(copy.decode_on)) for copy in copies]
            on_failure.push(opened.pop_all())
    except BackendError as error:
        log.warning("Exits that do not pay cannot be bypassed: %s", error)
        return []
    return [group]


def _costs_the_same(*models: Model) -> bool:
    kinds = {(m.segment_hashes, m.bundle.manifest.max_batch, m.backend, m.device) for m in models}
    return len(kinds) == 1
