"""One machine's part of a job: from files to their outcomes."""

import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from math import prod

import numpy as np

from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.savings import quick_prices
from dfbnet.engines.images.source_file import Skipped, StorageError
from dfbnet.engines.jobs.auditing import Auditing, Policy, auditing_for
from dfbnet.engines.jobs.labeller import LabelSettings, Work
from dfbnet.engines.jobs.outcomes import Assignment, Extent, Outcome, StoredAnswer
from dfbnet.engines.jobs.shard_readers import NothingToDecode, ShardReaders
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.image_stream import ImageStream
from dfbnet.engines.runtime.row import ImageRow
from dfbnet.engines.runtime.task import ranked
from dfbnet.engines.sources.compression import DecompressionError

# Per thread. A larger batch overflows a CPU's caches, and can take twice as long per image.
_CPU_BATCH_PIXELS = 4 * 224 * 224
# The threads that feed a GPU need the GIL often, and by default would wait 5 ms for it each time.
_SWITCH_SECONDS = 0.0005


class LocalLabeller:
    """Labels files on this machine. It owns the model, and copies it to the other devices."""

    def __init__(
        self, model: Model, other_devices: Sequence[DeviceChoice], settings: LabelSettings
    ) -> None:
        self._model, self._top_k = _for_a_full_queue(model), settings.top_k
        self._has_exits = model.chain.workspace.segments > 1
        self._audit_rate = settings.audit_rate if self._has_exits else 0
        with ExitStack() as stack:
            stack.enter_context(self._model)
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_SECONDS)
            chains = [self._model.chain]
            for device in other_devices:
                chains.append(_for_a_full_queue(model.copy_on(device)).chain)
                stack.callback(chains[-1].close)
            preprocessing = model.bundle.manifest.preprocessing
            cores = settings.cores or usable_cores()
            decoders = settings.decoders or cores * (2 if settings.is_remote else 1)
            # All in processes, so that a file which crashes a decoder cannot stop every run.
            stream = ImageStream(
                chains,
                preprocessing,
                model.resizing,
                decoders,
                on_threads=0,
                decode_on=model.decode_on,
            )
            self._stream = stack.enter_context(stream)
            # A reader keeps two or three decoders busy.
            self._readers = ShardReaders(stream.pages, 1 + decoders // 2, settings.column)
            stack.callback(self._readers.close)
            self.close = stack.pop_all().close

    def process(self, work: Work, policy: Callable[[], Policy]) -> Generator[list[Outcome]]:
        if work.has_more():
            yield from self.label(work.take(), self.auditing(policy(), work.extent))

    def auditing(self, policy: Policy, extent: Callable[[], Extent]) -> Auditing:
        return auditing_for(policy, self._model, self._audit_rate, extent)

    def label(
        self, assignments: Iterable[Assignment], auditing: Auditing
    ) -> Generator[list[Outcome]]:
        """Outcomes in groups, with a shard's after its members'. Several threads may call it."""
        crcs: dict[int | None, int] = {}

        def note_crc(record: list[Outcome], crc: int) -> None:
            crcs[record[-1].number] = crc

        with closing(self._readers.records(assignments)) as records:
            for finished in self._stream.run(auditing.watch(records), auditing.route, note_crc):
                outcomes = self._outcomes(finished)
                for (*_, own), row in finished:
                    auditing.complete(own, row)
                    if own.answer:
                        own.answer.crc = crcs.get(own.number)
                crcs.clear()
                yield outcomes

    def gpu_decoded(self) -> int:
        return self._stream.gpu_decoded()

    def costs(self) -> Costs | None:
        """Times the exits, so call it only while nothing is being labelled."""
        prices = quick_prices(self._model) if self._has_exits else None
        return prices.costs if prices else None

    def _outcomes(self, finished: list[tuple[list[Outcome], ImageRow]]) -> list[Outcome]:
        outcomes, answered = [], []
        for record, row in finished:
            outcomes += record
            outcome = record[-1]
            if not isinstance(row.result, DfbnetError):
                answered.append((outcome, row))
            elif isinstance(row.result, Skipped):
                outcome.skipped = str(row.result)
            elif not isinstance(row.result, NothingToDecode):
                outcome.error = str(row.result)
                outcome.is_outage = isinstance(row.result, StorageError)
                outcome.is_corrupt = isinstance(row.result, DecompressionError)
        if answered:
            self._answer(answered)
        return outcomes

    def _answer(self, answered: list[tuple[Outcome, ImageRow]]) -> None:
        model, task = self._model, self._model.chain.task
        scores = np.array([task.probabilities(row.answer(), row.gate) for _, row in answered])
        best = ranked(scores, self._top_k)
        tops = zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)
        for (outcome, row), own, top in zip(answered, scores, tops, strict=True):
            tags = task.tags(row.answer())
            outcome.answer = StoredAnswer(
                *(model.exit_number(row), row.fused, *top),
                *(tags, own[tags].tolist() if tags else []),
            )
            outcome.answer.ran_twice = row.ran_twice
            outcome.answer.has_later_frames = row.has_later_frames
            if task.spec.is_raw and not np.isnan(row.answer()[0]):
                outcome.answer.outputs = row.answer().tobytes()


def _for_a_full_queue(model: Model) -> Model:
    """A GPU is fastest at its largest batch, and a CPU is not."""
    workspace = model.chain.workspace
    if not isinstance(workspace.device, HostDevice):
        return model
    pixels = prod(model.bundle.manifest.preprocessing.cut)
    batch = max(1, workspace.device.threads * _CPU_BATCH_PIXELS // pixels)
    return replace(model, chain=model.chain.with_batch_size(batch))
