"""The exits that `--out` holds for an earlier version of the model, and the images they saw."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dfbnet.engines.bundle.bundle import MANIFEST, PREVIOUS, Bundle
from dfbnet.engines.bundle.files import sha256_of
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.errors import BundleError
from dfbnet.export.optimizer.export import has_the_model
from dfbnet.export.optimizer.sample import Sample
from dfbnet.export.optimizer.scarce_flags import for_the_proof
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.checkpoint import Checkpoint, ExitOrigin
from dfbnet.models.tracing.interpreter import Interpreter

log = logging.getLogger(__name__)

# Of the images that a proof usually gets, this share must be new to the earlier exits.
_ENOUGH_UNSEEN = 0.8


@dataclass(frozen=True)
class EarlierExit:
    origin: ExitOrigin
    # The model's steps before its fork.
    fork: int
    int8: bool
    # With its head, if it was tuned. Any other exit can be built again.
    network: Interpreter | None


@dataclass(frozen=True)
class EarlierExits:
    exits: tuple[EarlierExit, ...]
    # The checkpoint's digests.
    seen: tuple[int, ...]
    tuned_on: tuple[int, ...]
    # The sample, with the groups that the exits have seen at its front, where no proof reads them.
    sample: Sample
    seen_groups: int

    @classmethod
    def find(cls, out: Path, teacher: Teacher, sample: Sample, goal: Goal) -> Self | None:
        if not (checkpoint := _last_with_exits(out)) or has_the_model(checkpoint, teacher):
            return None
        reason = _unlike(checkpoint, teacher)
        seen = set() if reason else sample.groups_among({*checkpoint.seen})
        if len(sample) - len(seen) < _ENOUGH_UNSEEN * for_the_proof(len(sample), goal):
            reason = "they have learnt from too many of these images"
        if reason:
            log.info("The exits in %s cannot start the search: %s", out, reason)
            return None
        exits, fork, described = [], 0, checkpoint.description
        for place, origin in enumerate(described.exit_origins):
            stage, head = checkpoint.network.stages[place], checkpoint.network.heads[place]
            assert isinstance(stage, Interpreter)
            assert isinstance(head, Interpreter)
            fork, int8 = fork + len(stage.program.steps), place + 1 in described.int8_exits
            exits.append(EarlierExit(origin, fork, int8, head if origin.is_tuned else None))
        ordered = sample.starting_with(seen)
        return cls(tuple(exits), checkpoint.seen, checkpoint.tuned_on, ordered, len(seen))


def _last_with_exits(out: Path) -> Checkpoint | None:
    """The current version or, if that is a model alone, the one before."""
    try:
        for bundle in (Bundle.read(out / name) for name in (MANIFEST, PREVIOUS)):
            if (
                sha256_of(file := bundle.path(stored := bundle.manifest.checkpoint))
                != stored.sha256
            ):
                break
            checkpoint = Checkpoint.load(file)
            if bundle.manifest.exits > 1:
                return checkpoint
            if checkpoint.description.warm_start_failed:
                break
    except (FileNotFoundError, BundleError):
        pass
    return None


def _unlike(checkpoint: Checkpoint, teacher: Teacher) -> str:
    earlier = checkpoint.description
    if not earlier.exit_origins:
        return "the bundle does not record what they are made of"
    if earlier.preprocessing != teacher.preprocessing:
        return "the preprocessing has changed"
    if [*earlier.task.columns] != [*teacher.metadata.task.columns]:
        return "the outputs have changed"
    if 2 * len({*earlier.labels} & {*teacher.metadata.labels}) < len(earlier.labels):
        return "most of their classes are gone"
    return ""
