"""Progress and logs. Both go to standard error, which leaves standard output to the result."""

import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dfbnet.engines.errors import DfbnetError

Item = TypeVar("Item")


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    # Imported here, since a server shows no progress and should start quickly.
    import rich.progress
    from rich.console import Console

    console = Console(stderr=True)
    return rich.progress.track(
        items, description, console=console, transient=True, disable=not console.is_terminal
    )


def printable(text: str) -> str:
    """Escapes control characters, so that a file name cannot forge a line or drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return level + printable(record.message)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar swaps the stream, to print above itself.
        print(self.format(record), file=sys.stderr, flush=True)


def show_logs(level: int) -> None:
    handler = _StandardError()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("dfbnet")
    logger.handlers = [handler]
    logger.setLevel(level)


def run_program(main: Callable[[], object]) -> None:
    """Runs a command with its logs shown, and a failure as one line and a non-zero status."""
    show_logs(logging.INFO)
    try:
        main()
    except (DfbnetError, OSError) as error:
        logging.getLogger("dfbnet").error("%s", error)
        sys.exit(1)
