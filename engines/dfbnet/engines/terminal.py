"""Progress and logs. Both go to standard error, which leaves standard output to the result."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from dfbnet.engines.errors import DfbnetError

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 20


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    # Imported here, since a server shows no progress and should start quickly.
    import rich.progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        return _logged(items, description)
    return rich.progress.track(items, description, console=console, transient=True)


def _logged(items: Sequence[Item], description: str) -> Iterator[Item]:
    """A line now and then, for a log file."""
    last = since = time.monotonic()
    done_then = 0
    for done, item in enumerate(items):
        if (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES and done:
            left = duration((now - since) / (done - done_then) * (len(items) - done))
            share = 100 * done / len(items)
            logging.getLogger("dfbnet").info("%s: %.0f%%, %s to go", description, share, left)
            last = now
            # The rate is from the first line on, since the first items may have been done before.
            if not done_then:
                since, done_then = now, done
        yield item


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} hours"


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
    except ModuleNotFoundError as error:
        logging.getLogger("dfbnet").error(
            "this needs %s, which a serving-only install lacks; use the full install", error.name
        )
        sys.exit(1)
