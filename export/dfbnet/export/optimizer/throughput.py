"""Times a batch job with the new bundle, from the user's files to answers, for the summary."""

import logging

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.jobs.end_to_end import JOB_FILES, EndToEnd, evenly_mixed, measure_end_to_end
from dfbnet.engines.model import Model
from dfbnet.export.target import ServingTarget

log = logging.getLogger(__name__)


def time_a_job(
    bundle: Bundle, target: ServingTarget, table: Table, decode_on: DecodeOn
) -> EndToEnd | None:
    """On the images of `table`. The bundle is published by now, so a failure here only warns."""
    log.info("Timing a batch job, from the files to their answers")
    outcomes, _ = table.sample.answers.replay(bundle.manifest.thresholds)
    try:
        model = Model.load(
            bundle.folder,
            backend=target.backend,
            device=target.device,
            threads=target.threads or usable_cores(),
            decode_on=decode_on,
        )
        files = evenly_mixed(table.sample.paths, outcomes)
        return measure_end_to_end(model, files, table.results[0].ms)
    except (DfbnetError, OSError) as error:
        log.warning("The bundle is ready, but a job could not be timed: %s", error)
        return None


def throughput_facts(timed: EndToEnd) -> dict[str, str]:
    """Lines of a summary, by heading."""
    before, after = timed.before, timed.after
    cores = "1 core" if timed.cores == 1 else f"{timed.cores} cores"
    hours = f"{before.core_hours:.3g} core-hours without exits, and {after.core_hours:.3g} with"
    if before.gpu_hours and after.gpu_hours:
        on_gpu = f"{before.gpu_hours:.3g} GPU-hours without exits, and {after.gpu_hours:.3g} with"
        hours = f"{on_gpu}; {hours}"
    decoding = f"{timed.decode_ms:.2g} ms of CPU time per file"
    if after.gpu_decoded:
        decoding += f", and the GPU decoded {after.gpu_decoded:.0%} of the files"
    if timed.cores_needed:
        decoding += f". This is the bottleneck: about {timed.cores_needed} cores would remove it"
    return {
        "End to end": (
            f"{timed.speedup:.2f}x from files to answers: {after.images_per_second:,.1f} images a "
            f"second, against {before.images_per_second:,.1f}. Timed as a batch job on {cores}, "
            f"at the audit rate of a job of {JOB_FILES:,} files"
        ),
        "Per million": hours,
        "Decoding": decoding,
    }
