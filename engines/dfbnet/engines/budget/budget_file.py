"""Keeps an error budget across restarts, in the cache folder. No answer waits for the disk."""

import hashlib
import logging
import os
import threading
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec
from filelock import FileLock, Timeout

from dfbnet.engines.budget.migration import migrate_budget
from dfbnet.engines.budget.rule import BudgetState
from dfbnet.engines.bundle.files import cache_folder, write_atomically
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError

log = logging.getLogger(__name__)

_SAVE_SECONDS = 1
# How long `close` waits for a disk that hangs. The next start then finds the file in use.
_CLOSE_SECONDS = 3


class _SavedBudget(msgspec.Struct):
    state: BudgetState
    # True until the process saves for the last time. A restart that finds it true starts closed.
    in_use: bool
    format: int = 1


class BudgetFile:
    """A process takes the first file in the folder that no other holds, so it needs no name."""

    def __init__(
        self, folder: Path | None = None, subject: str = "", sample: Path | None = None
    ) -> None:
        """With no folder, the budget lasts as long as this object.

        `sample` is the folder where release 5f0f3d1 may have left a budget for this `subject`.
        """
        # For the state, which two versions of a model share while one replaces the other.
        self.lock = threading.Lock()
        self._folder, self._subject, self._sample = folder, subject, sample
        self._state: BudgetState | None = None
        self._number, self._locked_inode = 1, -1
        self._held = ExitStack()
        self._written = b""
        self._due = threading.Event()
        self._is_closing = self._has_warned = False
        self._writer = threading.Thread(target=self._keep_saving, name="dfbnet-budget", daemon=True)
        _FILES.add(self)

    @classmethod
    def of(
        cls, user: str, place: Path, manifest: Manifest, goal: Goal, sample: Path | None = None
    ) -> Self:
        """A separate budget for each kind of `user`, bundle's `place`, full model and goal."""
        subject = subject_of(manifest, goal)
        key = hashlib.sha256(os.fsencode(f"{place.absolute()}\0{subject}")).hexdigest()[:16]
        return cls(cache_folder() / "budgets" / f"{user}-{key}", subject, sample)

    def begin(self, new: BudgetState) -> BudgetState:
        """The state so far, or `new` if there has been none. The first call waits for the disk."""
        if self._state is None:
            self._state = new
            if self._folder:
                self._resume(new)
                self._writer.start()
        return self._state

    def save_soon(self) -> None:
        self._due.set()

    def close(self) -> None:
        self._is_closing = True
        self._due.set()
        if self._writer.is_alive() and self._writer is not threading.current_thread():
            self._writer.join(_CLOSE_SECONDS)

    def _resume(self, state: BudgetState) -> None:
        try:
            if (path := self._claim()).exists():
                saved = _read(path)
                self._state = state = saved.state
                if saved.in_use:
                    log.info("The last run did not save its error budget, so it starts empty")
                    state.limit_balances(0)
            else:
                # This process may replace one that is still running, as in Triton's reloads.
                for other in path.parent.glob("*.json"):
                    state.take_lower_balances(_read(other).state)
                if self._sample:
                    state = migrate_budget(self._sample, self._subject, self._held, state)
            self._state, state.pending = state, 0
            self._save(in_use=True)
        except (OSError, DfbnetError, msgspec.DecodeError) as error:
            # A file that cannot be read or written may hide a balance that was spent.
            log.warning("The error budget cannot be resumed, so the exits start closed: %s", error)
            self._has_warned = True
            state.limit_balances(0)

    def _claim(self) -> Path:
        """Locks the first free file, and locks it again if the folder has been deleted."""
        assert self._folder
        while True:
            lock = self._folder / f"{self._number}.lock"
            with suppress(FileNotFoundError):
                if lock.stat().st_ino == self._locked_inode:
                    return lock.with_suffix(".json")
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self._held.enter_context(FileLock(lock, timeout=0, thread_local=False))
                self._locked_inode = lock.stat().st_ino
            except Timeout:
                self._number += 1

    def _after_a_fork(self) -> None:
        """A child cannot save what it spends, so it earns its own balance."""
        self.lock = threading.Lock()
        if self._state:
            self._state.limit_balances(0)

    def _save(self, in_use: bool) -> None:
        assert self._state
        with self.lock:
            content = msgspec.json.encode(
                _SavedBudget(self._state, in_use or self._state.pending > 0)
            )
        path = self._claim()
        if content != self._written or not path.exists():
            write_atomically(path, content)
            self._written = content

    def _keep_saving(self) -> None:
        with self._held:
            in_use = True
            while in_use:
                self._due.wait(_SAVE_SECONDS)
                self._due.clear()
                try:
                    self._save(in_use := not self._is_closing)
                except (OSError, DfbnetError) as error:
                    if not self._has_warned:
                        log.warning("The error budget cannot be saved for a restart: %s", error)
                    self._has_warned = True


def _after_a_fork() -> None:
    for file in _FILES:
        file._after_a_fork()


_FILES = weakref.WeakSet[BudgetFile]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_a_fork)


def _read(path: Path) -> _SavedBudget:
    return msgspec.json.decode(path.read_bytes(), type=_SavedBudget)


def subject_of(manifest: Manifest, goal: Goal) -> str:
    """What a budget is for. Versions that differ only in their exits share a budget.

    It is a stored key, so its wording must not change.
    """
    claim = f"at most {goal.bound * 100:g}% {goal.risk.replace('_', ' ')}"
    if goal.risk == "tag_mismatch":
        claim = f"{100 - goal.bound * 100:g}% of tags in common"
    if goal.min_recall:
        claim += f" and {goal.min_recall * 100:g}% recall of each flag"
    return f"{manifest.model_id} {claim} at {goal.confidence * 100:g}% confidence"
