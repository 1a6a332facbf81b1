"""From JPEG files to answers in a batch job: a cascade against its full model."""

from dataclasses import replace
from functools import partial

from dfbnet.engines.cores import usable_cores
from dfbnet.engines.evaluation.full_queue import mixed_exits
from dfbnet.engines.evaluation.timing import QUICK, Effort, Load, time_interleaved
from dfbnet.engines.jobs.end_to_end import STEADY, measure_end_to_end
from dfbnet.engines.model import Model
from dfbnet.export.doctor.report import JobTiming
from dfbnet.export.doctor.steps.context import Publish, StepContext
from dfbnet.export.doctor.steps.subject import Subject, open_subject
from dfbnet.export.target import ServingTarget

# There are two jobs, each with a warm-up, and the full model is yet to be loaded.
_SHARE_OF_THE_TIME = 1 / 9
_SECOND_ROW_SECONDS = 30


def run(context: StepContext, publish: Publish) -> None:
    context.on_best_backend(partial(_measure, context, publish))


def _measure(context: StepContext, publish: Publish, target: ServingTarget) -> None:
    subject = open_subject(context, target, usable_cores(), decode_on="auto")
    chain_ms = _chain_ms(subject)

    def timed(model: Model) -> JobTiming:
        seconds = min(STEADY.seconds, _SHARE_OF_THE_TIME * context.seconds_left())
        result = measure_end_to_end(model, subject.files, chain_ms, Effort(seconds, STEADY.rounds))
        return JobTiming(setup=subject.setup, decode_on=model.decode_on, end_to_end=result)

    publish((first := timed(subject.model),))
    if first.decode_on != "cpu":
        context.require_seconds(_SECOND_ROW_SECONDS, "a job that decodes on the CPU alone")
        publish((first, timed(replace(subject.model, decode_on="cpu").copy_on(target.device))))


def _chain_ms(subject: Subject) -> float:
    """The time for a decoded image. It shows whether decoding limits a GPU, so a CPU skips it."""
    chain = subject.model.chain
    if subject.model.gpu is None:
        return float("inf")
    exits = mixed_exits(subject.setup.exit_ratios, chain.workspace.max_batch, on_cpu=False)
    load = Load.through(chain, subject.pixels, exits, at_once=len(exits))
    return time_interleaved(chain.workspace.device, [load], effort=QUICK).ms[0]
