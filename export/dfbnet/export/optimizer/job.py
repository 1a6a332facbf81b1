"""What `attach` and `optimize` share: loading and checking the user's model, and the search."""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock
from torch import nn

from dfbnet.engines.bundle.card import ModelCard
from dfbnet.engines.bundle.files import cache_folder
from dfbnet.engines.calibration.certify import Goal
from dfbnet.engines.runtime.thresholds import Thresholds, leaving_at
from dfbnet.export.optimizer.bench import BackendBench
from dfbnet.export.optimizer.score_cache import ScoreCache
from dfbnet.export.target import ServingTarget
from dfbnet.models.attach.borrowed import load_small_networks
from dfbnet.models.attach.expectations import read_expectations
from dfbnet.models.attach.fidelity import check_answers
from dfbnet.models.attach.forks import Tapped, choose_forks
from dfbnet.models.attach.pipeline import Attached, assemble, find_exits
from dfbnet.models.attach.plan import Plan
from dfbnet.models.attach.teacher import Teacher
from dfbnet.models.attach.traffic import Traffic, read_traffic
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.sources.labels import choose_labels
from dfbnet.models.sources.loading import load_model
from dfbnet.models.sources.pretrained import ModelRequest
from dfbnet.models.sources.recipes import as_flags
from dfbnet.models.sources.torch_files import describe_module

log = logging.getLogger(__name__)

# Below this speed-up, the gain is within the error of the estimate.
WORTHWHILE = 1.1


@dataclass(frozen=True)
class Job:
    teacher: Teacher
    labels: tuple[str, ...]
    aliases: tuple[str, ...]
    traffic: Traffic
    # How many of the answers in `--expect` differ, and of how many.
    checked: tuple[int, int] | None

    @classmethod
    def open(
        cls,
        request: ModelRequest,
        module: nn.Module | None,
        data: Path,
        labels: Path | Sequence[str] | None,
        expect: Path | None,
        gpu: int | None,
    ) -> Self:
        model = load_model(request) if module is None else describe_module(module, request.recipe)
        log.info("Preprocessing: %s", as_flags(model.preprocessing))
        teacher = Teacher(model, gpu)
        names, aliases = choose_labels(teacher.classes, labels, model.labels)
        checked = None
        if expect:
            checked = check_answers(teacher, read_expectations(expect, data, names, aliases))
        return cls(teacher, names, aliases, read_traffic(data, model.preprocessing), checked)

    def search(
        self,
        branch_from: Sequence[str],
        target: ServingTarget,
        goal: Goal,
        epochs: int,
        folders: "WorkFolders",
    ) -> tuple[Attached, BackendBench]:
        teacher, traffic, small = self.teacher, self.traffic, load_small_networks(branch_from)
        main = Tapped(teacher, choose_forks(teacher))
        bench = BackendBench(target, main, traffic, folders.scores, folders.scratch)
        teacher.use_gpu(target.gpu)
        return find_exits(teacher, main, traffic, small, bench, goal, epochs), bench

    def checkpoint(
        self, plan: Plan | None, used_images: int, thresholds: Thresholds | None = None
    ) -> Checkpoint:
        """Without `thresholds`, no image leaves early. Without a plan, it is the model alone."""
        branches = plan.branches if plan else ()
        card = ModelCard(
            name=self.teacher.model.name,
            labels=self.labels,
            aliases=self.aliases,
            preprocessing=self.teacher.preprocessing,
            thresholds=thresholds or leaving_at(len(branches), len(branches) + 1),
        )
        return assemble(self.teacher, branches, card, self.traffic.seen(used_images))


@dataclass(frozen=True)
class WorkFolders:
    scores: ScoreCache
    scratch: Path


@contextmanager
def work_folders(out: Path, keep_scores: Path | None) -> Iterator[WorkFolders]:
    """Found by `out`, so that a run which did not finish leaves its scores to the next."""
    name = hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:16]
    folder = cache_folder() / "unfinished" / name
    scores, scratch = folder / "scores", folder / "scratch"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if scores.exists():
            log.info("Going on with the scores that an unfinished run left in %s", scores)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield WorkFolders(ScoreCache(keep_scores or scores), scratch)
        finally:
            shutil.rmtree(scratch)
        shutil.rmtree(scores, ignore_errors=True)
