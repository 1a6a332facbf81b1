"""Migrates the account that release 5f0f3d1 kept in a sample folder."""

from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from dfbnet.engines.budget.rule import BudgetState, FlagState
from dfbnet.engines.bundle.files import write_atomically


class _FlagAccount(msgspec.Struct):
    credit: float
    kept: int
    lost: float


class _Account(msgspec.Struct):
    credit: float
    flags: list[_FlagAccount]
    had_starting_credit: bool
    min_audit_rate: float
    answers: int
    bypassed: int
    audits: int
    changed: float
    # The audits that were on their way, and how many answers they stood for.
    pending: int
    pending_weight: float
    subject: str
    exits: str


def take_released_account(
    folder: Path, subject: str, held: ExitStack, new: BudgetState
) -> BudgetState:
    """The first of this subject that no replica holds, or else `new`. `held` gets its lock."""
    for path in sorted(folder.glob("account-*.json")):
        if not (account := _read(path)) or account.subject != subject:
            continue
        # Even if its replica is still running, it has had the starting credit.
        new.limit_balances(0)
        with suppress(Timeout):
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=0, thread_local=False))
            state = _as_state(account := _read(path) or account)
            # Or a replica whose cache does not last would get this credit at every start.
            account.credit = min(account.credit, 0)
            for flag in account.flags:
                flag.credit = min(flag.credit, 0)
            write_atomically(path, msgspec.json.encode(account))
            return state
    return new


def _read(path: Path) -> _Account | None:
    record = path.read_bytes()
    return msgspec.json.decode(record, type=_Account) if record else None


def _as_state(account: _Account) -> BudgetState:
    """No one will finish its pending audits, so they count as changed answers and lost flags."""
    owed = account.pending_weight
    return BudgetState(
        account.credit - owed,
        [FlagState(flag.credit - owed, flag.kept, flag.lost + owed) for flag in account.flags],
        account.min_audit_rate,
        exits=account.exits,
        is_certified=account.had_starting_credit,
        answers=account.answers,
        bypassed=account.bypassed,
        audits=account.audits,
        changed=account.changed + owed,
    )
