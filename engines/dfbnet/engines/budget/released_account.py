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


def take_released_account(folder: Path, subject: str, held: ExitStack) -> BudgetState | None:
    """The first of this subject that no replica holds. It stays locked for as long as `held`."""
    for path in sorted(folder.glob("account-*.json")):
        with suppress(Timeout), ExitStack() as lock:
            lock.enter_context(FileLock(path.with_suffix(".lock"), timeout=0, thread_local=False))
            record = path.read_bytes()
            account = msgspec.json.decode(record, type=_Account) if record else None
            if account and account.subject == subject:
                state = _as_state(account)
                # Or a replica whose cache does not last would get this credit at every start.
                account.credit = min(account.credit, 0)
                for flag in account.flags:
                    flag.credit = min(flag.credit, 0)
                write_atomically(path, msgspec.json.encode(account))
                held.push(lock.pop_all())
                return state
    return None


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
