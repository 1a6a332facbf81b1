"""One bundle in service: its chains, and whatever watches or steers its answers."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from dfbnet.engines.audit.auditor import Findings
from dfbnet.engines.audit.drift_auditor import DriftAuditor
from dfbnet.engines.audit.savings import Prices, Savings, quick_prices
from dfbnet.engines.audit.shadow import Shadow
from dfbnet.engines.audit.steering import Steering, SteeringInfo
from dfbnet.engines.errors import DfbnetError, ImageError, ScoreError
from dfbnet.engines.evaluation.timing import THOROUGH
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.engines.model import Model
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.chain_pool import ChainPool
from dfbnet.engines.runtime.row import AnswerHook, ImageRow
from dfbnet.engines.runtime.thresholds import (
    PartialThresholds,
    Thresholds,
    leave_defaults,
    leaving_at,
    resolve_thresholds,
)
from dfbnet.server.core.counters import AnswerCounters
from dfbnet.server.core.history import Meter, Totals
from dfbnet.server.core.inputs import decode_image
from dfbnet.server.core.model_info import FlagInfo, ModelInfo
from dfbnet.server.core.model_state import ModelState
from dfbnet.server.core.pending import Outcome, Pending
from dfbnet.server.core.waiting import Mailbox, resolve
from dfbnet.server.settings import Settings

log = logging.getLogger(__name__)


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
        """With `exits_held`, the model's own thresholds were set aside for closed ones."""
        self.model = model
        self.manifest = manifest = model.bundle.manifest
        self.version = manifest.version
        self.exits_held = exits_held
        self.decodes_on_gpu = model.decode_on != "cpu"
        self._finished = Mailbox(Pending.settle)
        self.auditor: DriftAuditor | None = None
        self.steering: Steering | None = None
        self.shadow: Shadow | None = None
        self.state = state
        self._counters = counters
        self._by_exit = [0] * (manifest.exits + 1)
        self._closed = leaving_at(manifest.exits - 1, manifest.exits)
        self._work_up_to = list(accumulate(graph.multiply_adds for graph in manifest.segments))
        self._has_exits = model.chain.workspace.segments > 1
        # A card that the old version keeps busy cannot be timed as well as it was at the start.
        prices = replaced._prices if replaced and _costs_the_same(model, replaced.model) else None
        if settings.exact_resize and manifest.resizing("exact") != "exact":
            log.warning(
                "The certificate of %s was proved without --exact-resize, which rounds otherwise; "
                "`dfbnet calibrate --exact-resize` proves it with that",
                manifest.name,
            )
        with ExitStack() as on_failure:

            def opened(copy: Model) -> Model:
                on_failure.callback(copy.chain.close)
                return copy

            copies = [opened(model), *map(opened, map(model.copy_on, settings.devices[1:]))]
            groups = [copies]
            steers = settings.steers(manifest.task)
            if steers and self._has_exits and not settings.shadow:
                groups.append([opened(copy.load_main_stream(model.decode_on)) for copy in copies])
                prices = prices or Prices.measure(model, groups[1][0], THOROUGH)
            elif self._has_exits:
                prices = prices or quick_prices(model)
            costs = prices.costs if prices else None
            if steers:
                bounds = (settings.max_disagreement, settings.min_recall, settings.audit_rate)
                self.steering = Steering(model, costs, *bounds, state.ledger)
            elif settings.audit_rate and not model.main_only:
                self.auditor = DriftAuditor(model, settings.audit_rate)
            if settings.shadow:
                self.shadow = Shadow(model, costs, self.steering or self.auditor)
            # The cascade and, under steering, the main stream that bypasses it.
            on_cpu = partial(decode_image, manifest, settings) if self.decodes_on_gpu else None
            self._running = [
                _Running(
                    group[0],
                    ChainPool([copy.chain for copy in group], settings.step_timeout, on_cpu),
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
        finally:
            cancel()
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
        """`infer` with no task to pay for. The function that it returns gives the images up."""
        self.check_health()
        running, resolved, on_answer = self._route(thresholds, trial)
        on_rows = partial(self._conclude, running.model, trial, on_done)
        pending = Pending(images, resolved, on_answer, self._finished, on_rows)
        if images:
            running.chains.submit(pending.rows)
        else:
            on_done([])
        return pending.cancel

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
            if self.state.learning and self.steering:
                self.state.learning.observe(period, self.steering.level())

    @property
    def thresholds(self) -> Thresholds:
        """Those that a request without its own would get now."""
        if not self.steering:
            return self.model.thresholds
        return self.steering.thresholds() or self._closed

    def compute_saved(self) -> float | None:
        """The share of the main stream's time since the load, net of branches and audits."""
        if self._savings:
            return self._savings.saved()
        return 0 if not self._has_exits and self.workspaces[0].rows_run(0) else None

    def steering_info(self) -> SteeringInfo | None:
        if not self.steering:
            return None
        saved = self.shadow.info().compute_saved if self.shadow else self.compute_saved()
        return self.steering.info(saved)

    def flags(self) -> list[FlagInfo]:
        name, watcher = self.manifest.name, self.shadow or self.steering or self.auditor
        return [
            FlagInfo(
                label=label,
                above=flag.above,
                raised=self._counters.by_flag[name, label],
                found_lost=watcher.flags_lost[label] if watcher else None,
            )
            for flag, label in zip(
                self.manifest.task.flags, self.model.chain.task.flag_labels, strict=True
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
            audit=self.auditor.info() if self.auditor else None,
            steering=self.steering_info(),
            shadow=self.shadow.info() if self.shadow else None,
            learning=self.state.learning.info() if self.state.learning else None,
            answers=[
                by_exit[manifest.name, str(n)] for n in (*range(1, manifest.exits + 1), "fused")
            ],
            compute_saved=self.compute_saved(),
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

    def _totals(self) -> Totals:
        watcher = self.shadow or self.steering or self.auditor
        findings = watcher.findings() if watcher else Findings()
        if self.shadow:
            by_exit, spent = self.shadow.totals()
            return Totals(by_exit, None if spent is None else (spent, sum(by_exit)), findings)
        times: tuple[float, float] | None = (sum(self._by_exit),) * 2
        if self._has_exits:
            times = self._savings.totals() if self._savings else None
        return Totals([*self._by_exit], times, findings)

    def _route(
        self, own: PartialThresholds | None, trial: bool
    ) -> tuple[_Running, Thresholds, AnswerHook | None]:
        """Where a request goes, with which thresholds, and what watches its answers."""
        cascade, steering = self._running[0], self.steering
        if trial:
            return cascade, self.model.resolve(own), None
        if self.shadow:
            return cascade, self._closed, self.shadow.on_answer
        if not steering:
            resolved = self.model.resolve(own)
            auditor = self.auditor if resolved == self.model.thresholds else None
            return cascade, resolved, auditor.on_answer if auditor else None
        if own is not None and not leave_defaults(own):
            return cascade, resolve_thresholds(own, self.thresholds), None
        if live := steering.thresholds():
            return cascade, live, steering.on_answer
        bypass = self._running[-1]
        return bypass, (0.0,), steering.on_bypassed

    def _conclude(
        self, model: Model, trial: bool, on_done: Callable[[Outcome], None], rows: list[ImageRow]
    ) -> None:
        try:
            # Steering bypasses exits that do not pay, so it needs no warning.
            if self._savings and not (self.steering or self.shadow or trial):
                self._savings.note(len(rows))
            answers = [self._answer(model, row, trial) for row in rows]
        except Exception as error:  # It is this request's, and must not stop the others' replies.
            on_done(error)
        else:
            on_done(answers)

    def _answer(self, model: Model, row: ImageRow, trial: bool) -> Prediction | DfbnetError:
        """It also counts the answer."""
        if isinstance(row.result, ScoreError | ImageError):
            return row.result
        answer, counters = model.predict(row), self._counters
        if trial:
            if self._savings:
                self._savings.set_aside(len(row.scores))
            return answer
        self._by_exit[answer.exit - 1 + row.fused] += 1
        name, main_work = answer.model, self.manifest.main_stream.multiply_adds
        counters.by_exit[name, "fused" if row.fused else str(answer.exit)] += 1
        counters.by_version[name, self.version] += 1
        for flag in (task := model.chain.task).flags_of(answer.probabilities):
            counters.by_flag[name, task.flag_labels[flag]] += 1
        counters.main_work[name,] += main_work
        work = self._work_up_to[-1 if row.followed else answer.exit - 1]
        counters.work[name,] += main_work if model.main_only else work
        return answer


def _costs_the_same(*models: Model) -> bool:
    kinds = {(m.segment_hashes, m.bundle.manifest.max_batch, m.backend, m.device) for m in models}
    return len(kinds) == 1
