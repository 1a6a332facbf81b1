"""From a folder of images to a checkpoint."""

import logging
from pathlib import Path

import numpy as np

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.evaluation.record import Record
from dfbnet.engines.thresholds import Thresholds, format_thresholds
from dfbnet.models.checkpoint import Checkpoint, Description
from dfbnet.models.dataset import Dataset, load_dataset
from dfbnet.models.defaults import choose_thresholds, fit_temperatures
from dfbnet.models.recipe import Preset
from dfbnet.models.resume import ResumeFile
from dfbnet.models.trainer import Trainer

log = logging.getLogger(__name__)


def train(preset: Preset, data: Path, out: Path, resume: bool = False) -> None:
    if out.is_dir():
        raise DfbnetError(f"{out} is a folder; --out takes a file, such as model.safetensors")
    state = out.with_name(f"{out.name}.resume")
    if state.exists() and not resume:
        raise DfbnetError(f"{state} holds an unfinished run; pass --resume, or delete it")
    if resume and not state.exists():
        if out.exists():
            raise DfbnetError(f"the run that wrote {out} has finished; there is nothing to resume")
        log.info("No epoch was saved in %s, so training starts from the beginning", state)
    out.parent.mkdir(parents=True, exist_ok=True)

    dataset = load_dataset(data, preset.preprocessing)
    identity = {"settings": preset.model_dump_json(), "images": dataset.fingerprint()}
    training, held_out = dataset.split(preset.held_out_share, preset.seed)
    del dataset
    trainer = Trainer(preset, training, held_out)
    trainer.fit(ResumeFile(state, identity))

    description = Description(
        name=f"dfb-{preset.name}",
        labels=training.labels,
        preprocessing=preset.preprocessing,
        thresholds=_default_thresholds(trainer, held_out, preset.max_accuracy_loss),
        architecture=preset.architecture,
    )
    Checkpoint(description, trainer.network).save(out)
    state.unlink()


def _default_thresholds(trainer: Trainer, held_out: Dataset, max_loss: float) -> Thresholds:
    logits = fit_temperatures(trainer.network, trainer.held_out_logits(), held_out.classes)
    record, truth = Record.from_scores(logits.softmax(dim=2).numpy()), held_out.classes.numpy()
    thresholds = choose_thresholds(record, truth, max_loss)
    taken, answers = record.replay(thresholds)
    early = np.mean(taken < record.exits - 1)
    log.info(
        f"Default thresholds {format_thresholds(thresholds)}: {early:.1%} of held-out images leave "
        f"early, at {np.mean(answers == truth):.2%} accuracy against the main stream's "
        f"{np.mean(record.main_answers == truth):.2%}"
    )
    if not early:
        log.warning(
            f"The defaults keep the early exits closed: {len(truth)} held-out images do not show "
            f"that they lose under {max_loss:.1%} of accuracy"
        )
    return thresholds
