"""From files to answers, as a batch job does it: a cascade against its full model, interleaved."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter, process_time, thread_time

import numpy as np

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.timing import Effort
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.images.source_file import ImageFile, SourceFile
from dfbnet.engines.jobs.auditing import Auditing, Policy
from dfbnet.engines.jobs.bound.pacer import Pace
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.jobs.labeller import AUDIT_RATE, LabelSettings
from dfbnet.engines.jobs.local_labeller import LocalLabeller
from dfbnet.engines.jobs.outcomes import Assignment, Extent
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes
from dfbnet.engines.validation import Frozen

# For each of the two models. A run must be long beside the filling and draining of its queues.
STEADY = Effort(seconds=7.5, rounds=3)
# The timed files are audited as those of a job of this size are.
JOB_FILES = 100_000
_FEWEST_FILES, _MOST_GROWTH = 16, 8
_FILES_TO_DECODE, _DECODING_SECONDS = 200, 1
# A job that is this near to the chain's own rate is not held back by decoding.
_NEAR_THE_CHAIN = 0.85
_HOURS_A_MILLION = 1e6 / 3600


class Throughput(Frozen):
    images_per_second: float
    # For a million images: how long the GPU is held, and the CPU time of all processes.
    gpu_hours: float | None
    core_hours: float
    # The share of the files that the GPU decoded.
    gpu_decoded: float


class EndToEnd(Frozen):
    # The full model alone, and the cascade.
    before: Throughput
    after: Throughput
    cores: int
    # For one file, on one core.
    decode_ms: float
    # If decoding limits the cascade on a GPU: the cores with which it would not.
    cores_needed: int | None

    @property
    def speedup(self) -> float:
        return self.after.images_per_second / self.before.images_per_second


@dataclass
class _Job:
    labeller: LocalLabeller
    auditing: Auditing
    files: Iterator[SourceFile]
    run_size: int = _FEWEST_FILES
    # Totals over the timed runs.
    images: int = 0
    on_gpu: int = 0
    seconds: float = 0
    own_cpu_seconds: float = 0

    def warm_up(self, seconds: float) -> None:
        """Starts the decoders, and finds how many files take about this long.

        On many cores, a thousand large files take hardly longer than a hundred. So each size is
        extrapolated from the last two runs. The first run is left out, as it loads the libraries.
        """
        aim, last_size, last_taken = 1.2 * seconds, 0, 0.0
        while (taken := self._label()) < seconds:
            size, slope = self.run_size, (taken - last_taken) / (self.run_size - last_size)
            more = (aim - taken) / slope if slope > 0 else math.inf
            # Near the aim the steps are small, and noise can flatten the slope.
            growth = _MOST_GROWTH if taken < 2 / 3 * seconds else 2
            self.run_size = math.ceil(min(size + more, growth * size))
            if size > _FEWEST_FILES:
                last_size, last_taken = size, taken
        self.run_size = max(_FEWEST_FILES, math.ceil(self.run_size * min(1, aim / taken)))

    def run(self) -> None:
        on_gpu, used = self.labeller.gpu_decoded(), process_time()
        self.seconds += self._label()
        self.own_cpu_seconds += process_time() - used
        self.on_gpu += self.labeller.gpu_decoded() - on_gpu
        self.images += self.run_size

    def throughput(self, decode_seconds: float, has_gpu: bool) -> Throughput:
        decoding = decode_seconds * (self.images - self.on_gpu)
        return Throughput(
            images_per_second=self.images / self.seconds,
            gpu_hours=_HOURS_A_MILLION * self.seconds / self.images if has_gpu else None,
            core_hours=_HOURS_A_MILLION * (self.own_cpu_seconds + decoding) / self.images,
            gpu_decoded=self.on_gpu / self.images,
        )

    def _label(self) -> float:
        started, files = perf_counter(), islice(self.files, self.run_size)
        for outcomes in self.labeller.label((Assignment(0, file) for file in files), self.auditing):
            if error := next((item.error for item in outcomes if item.error), None):
                raise DfbnetError(error)
        return perf_counter() - started


def measure_end_to_end(
    model: Model, files: Sequence[ImageFile], chain_ms: float, effort: Effort = STEADY
) -> EndToEnd:
    """Closes the model when done. `chain_ms` is the cascade's time for a decoded image.

    The files must be readable. They are taken in order, again and again, so a slow model sees few.
    """
    sources, settings = [*map(_on_disk, files)], LabelSettings(5, AUDIT_RATE, None, False)
    with ExitStack() as stack:
        stack.enter_context(model)
        decode_seconds = decoding_seconds(model, sources)
        promise, jobs = Promise.of(model.bundle), []
        policies: list[Policy] = ["fixed", Pace.at_start(promise) if promise else "fixed"]
        models = model.load_full_model(model.decode_on), model
        for own, policy in zip(models, policies, strict=True):
            labeller = stack.enter_context(closing(LocalLabeller(own, (), settings)))
            auditing = labeller.auditing(policy, lambda: Extent(JOB_FILES))
            jobs.append(_Job(labeller, auditing, cycle(sources)))
        for job in jobs:
            job.warm_up(effort.seconds / effort.rounds)
        for job in jobs * effort.rounds:
            job.run()
    before, after = (job.throughput(decode_seconds, model.gpu is not None) for job in jobs)
    return EndToEnd(
        before=before,
        after=after,
        cores=(cores := usable_cores()),
        decode_ms=1000 * decode_seconds,
        cores_needed=cores_needed(after, cores, decode_seconds, 1000 / chain_ms),
    )


def cores_needed(
    job: Throughput, cores: int, decode_seconds: float, chain_rate: float
) -> int | None:
    """Cores to decode what the chain can take beyond the GPU's decoder, plus one for the job."""
    if job.gpu_hours is None or job.images_per_second >= _NEAR_THE_CHAIN * chain_rate:
        return None
    left = chain_rate - job.gpu_decoded * job.images_per_second
    needed = math.ceil(left * decode_seconds) + 1
    return needed if needed > cores else None


def decoding_seconds(model: Model, files: Sequence[ImageFile]) -> float:
    """The time to read, decode and resize one file, on one core."""
    preprocessing, resize = model.bundle.manifest.preprocessing, RESIZERS[model.resizing]
    started, count = thread_time(), 0
    for file in files[:_FILES_TO_DECODE]:
        to_pixels(file, preprocessing, resize=resize)
        count += 1
        if thread_time() - started > _DECODING_SECONDS:
            break
    return (thread_time() - started) / count


def evenly_mixed(files: Sequence[ImageFile], outcomes: Classes) -> list[ImageFile]:
    """The files, ordered so that any stretch, however short, has each exit's overall share."""
    places = np.empty(len(files))
    for outcome in np.unique(outcomes):
        own = np.flatnonzero(outcomes == outcome)
        places[own] = (np.arange(len(own)) + 0.5) / len(own)
    return [files[index] for index in places.argsort(kind="stable").tolist()]


def _on_disk(file: ImageFile) -> SourceFile:
    if isinstance(file, Path):
        return SourceFile(str(file), str(file.absolute()), size=file.stat().st_size)
    size = Path(file.location).stat().st_size if file.content is None else None
    return SourceFile(file.name, file.location, size=size, content=file.content)
