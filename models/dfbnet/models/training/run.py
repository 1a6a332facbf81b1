"""From labelled images to a checkpoint."""

import logging
import shlex
from pathlib import Path

import numpy as np

from dfbnet.engines.calibration.uncertified import most_permissive_shared
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.engines.runtime.thresholds import Thresholds, format_thresholds
from dfbnet.engines.sources.listing import SourceName
from dfbnet.models.checkpoint import Checkpoint, CheckpointMetadata, prepare_to_write
from dfbnet.models.dataset import Dataset, load_dataset
from dfbnet.models.training.distributed import join_processes
from dfbnet.models.training.presets.preset import Preset
from dfbnet.models.training.resume import ResumeFile
from dfbnet.models.training.temperatures import fit_temperatures
from dfbnet.models.training.trainer import Hardware, Trainer

log = logging.getLogger(__name__)


def train(
    preset: Preset,
    data: SourceName,
    out: Path,
    resume: bool = False,
    hardware: Hardware | None = None,
    start_from: Path | None = None,
) -> None:
    state = Path(f"{out}.resume")
    with join_processes() as processes:
        processes.from_leader(lambda: _check_start(out, state, resume))
        start = _starting_point(start_from, preset) if start_from else None
        dataset = processes.from_leader(lambda: load_dataset(data, preset.preprocessing))
        identity = {"settings": preset.model_dump_json(), "images": dataset.fingerprint}
        training, held_out = dataset.split(preset.held_out_share, preset.seed)
        trainer = Trainer(preset, training, held_out, processes, hardware or Hardware())
        if start:
            _check_labels(start, dataset)
            trainer.network.load_state_dict(start.network.state_dict())
        trainer.fit(ResumeFile(state, identity))
    if not processes.is_leader:
        return

    description = CheckpointMetadata(
        name=start.description.name if start else f"dfb-{preset.name}",
        labels=training.labels,
        preprocessing=preset.preprocessing,
        thresholds=_default_thresholds(trainer, held_out, preset.max_accuracy_loss),
        architecture=preset.architecture,
    )
    trained_on = {*training.digests.tolist(), *(start.trained_on if start else ())}
    Checkpoint(description, trainer.network, trained_on=tuple(sorted(trained_on))).save(out)
    state.unlink()
    print(f"Wrote {out}. Next: export-engines {shlex.quote(str(out))} --out bundle")


def _check_start(out: Path, state: Path, resume: bool) -> None:
    prepare_to_write(out)
    if state.exists() and not resume:
        raise DfbnetError(f"{state} holds an unfinished run; pass --resume, or delete it")
    if resume and not state.exists():
        if out.exists():
            raise DfbnetError(f"the run that wrote {out} has finished; there is nothing to resume")
        log.info("No epoch was saved in %s, so training starts from the beginning", state)


def _starting_point(path: Path, preset: Preset) -> Checkpoint:
    start = Checkpoint.load(path)
    for part in ("architecture", "preprocessing"):
        if getattr(start.description, part) != getattr(preset, part):
            raise DfbnetError(
                f"{path} and the preset {preset.name} differ in their {part}; "
                "--start-from needs a checkpoint of the same network"
            )
    return start


def _check_labels(start: Checkpoint, dataset: Dataset) -> None:
    if unshared := sorted(set(start.description.labels) ^ set(dataset.labels)):
        raise DfbnetError(
            f"--start-from and --data need the same classes, and only one has {unshared[0]!r}"
        )


def _default_thresholds(trainer: Trainer, held_out: Dataset, max_loss: float) -> Thresholds:
    logits = fit_temperatures(trainer.network, trainer.held_out_logits(), held_out.classes)
    record = ExitAnswers.from_scores(ONE_LABEL.scores(logits).numpy(), ONE_LABEL)
    truth = held_out.classes.numpy()
    thresholds = most_permissive_shared(record, truth, max_loss)
    taken, answers = record.replay(thresholds)
    early = np.mean(taken < record.exits - 1)
    log.info(
        f"Default thresholds {format_thresholds(thresholds)}: {early:.1%} of held-out images leave "
        f"early, at {np.mean(answers == truth):.2%} accuracy against the full model's "
        f"{np.mean(record.full_answers == truth):.2%}"
    )
    if not early:
        log.warning(
            f"The defaults keep the early exits closed: {len(truth)} held-out images do not show "
            f"that they lose under {max_loss:.1%} of accuracy"
        )
    return thresholds
