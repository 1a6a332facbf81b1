"""Migrates the error budget that release 5f0f3d1 kept in a sample folder."""

from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from dfbnet.engines.budget.rule import BudgetState, FlagState
from dfbnet.engines.bundle.files import write_atomically


class _OldFlagState(msgspec.Struct):
    credit: float
    kept: int
    lost: float


class _OldState(msgspec.Struct):
    credit: float
    flags: list[_OldFlagState]
    had_starting_credit: bool
    min_audit_rate: float
    answers: int
    bypassed: int
    audits: int
    changed: float
    # The audits that were pending, and how many answers they stood for.
    pending: int
    pending_weight: float
    subject: str
    exits: str


def migrate_budget(folder: Path, subject: str, held: ExitStack, new: BudgetState) -> BudgetState:
    """This subject's first stored budget that no replica holds, or `new`. `held` gets its lock."""
    for path in sorted(folder.glob("account-*.json")):
        if not (old := _read(path)) or old.subject != subject:
            continue
        # Even if its replica is still running, the starting balance has been given.
        new.limit_balances(0)
        with suppress(Timeout):
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=0, thread_local=False))
            state = _as_state(old := _read(path) or old)
            # Without this, a replica whose cache does not last gets the balance at every start.
            old.credit = min(old.credit, 0)
            for flag in old.flags:
                flag.credit = min(flag.credit, 0)
            write_atomically(path, msgspec.json.encode(old))
            return state
    return new


def _read(path: Path) -> _OldState | None:
    content = path.read_bytes()
    return msgspec.json.decode(content, type=_OldState) if content else None


def _as_state(old: _OldState) -> BudgetState:
    """No one will finish the pending audits, so they count as changed answers and lost flags."""
    owed = old.pending_weight
    return BudgetState(
        old.credit - owed,
        [FlagState(flag.credit - owed, flag.kept, flag.lost + owed) for flag in old.flags],
        old.min_audit_rate,
        exits=old.exits,
        is_certified=old.had_starting_credit,
        answers=old.answers,
        bypassed=old.bypassed,
        audits=old.audits,
        changed=old.changed + owed,
    )
