"""Progress and logs. Both go to standard error, which leaves standard output to the result."""

import errno
import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO, TypeAlias, TypeVar

from dfbnet.engines.errors import DfbnetError, writing

Item = TypeVar("Item")
# Called with the number done, and the total if it is known yet.
ShowProgress: TypeAlias = Callable[[int, int | None], None]

_SECONDS_BETWEEN_LINES = 20


def track(items: Sequence[Item], description: str) -> Iterator[Item]:
    with progress(description) as show:
        for done, item in enumerate(items):
            show(done, len(items))
            yield item


@contextmanager
def progress(description: str) -> Iterator[ShowProgress]:
    # Imported here, since a server shows no progress and should start quickly.
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        yield _ProgressLines(description).show
        return
    columns = bars.Progress.get_default_columns()
    with bars.Progress(*columns, bars.MofNCompleteColumn(), console=console, transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


class _ProgressLines:
    """Progress as an occasional log line, when there is no terminal."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._last = self._since = time.monotonic()
        self._done_then = 0

    def show(self, done: int, total: int | None) -> None:
        now = time.monotonic()
        if now - self._last < _SECONDS_BETWEEN_LINES or done == self._done_then:
            return
        text = f"{done:,} so far"
        if total:
            left = duration((now - self._since) / (done - self._done_then) * (total - done))
            text = f"{done / total:.0%}, {left} to go"
        logging.getLogger("dfbnet").info("%s: %s", self._description, text)
        self._last = now
        # Measure the rate from the first line on, since a resumed run skips its first items.
        if not self._done_then:
            self._since, self._done_then = now, done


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


class _NamedOutput:
    """Standard output whose write errors name it, since it may be a file on a full disk."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with writing("standard output"):
            return self._stream.write(text)

    def flush(self) -> None:
        with writing("standard output"):
            self._stream.flush()


@contextmanager
def _named_output() -> Iterator[None]:
    # A program may have been started with no standard output.
    stream = sys.stdout or io.StringIO()
    with redirect_stdout(output := _NamedOutput(stream)):
        try:
            yield
        finally:
            try:
                output.flush()
            except OSError as error:
                # If it stayed open, Python would flush it at exit and report the error again.
                with suppress(OSError):
                    stream.close()
                # A reader such as `head` has had all that it wants.
                if error.errno != errno.EPIPE:
                    raise


def run_program(main: Callable[[], object]) -> None:
    """Runs a command with its logs shown, and a failure as one line and a non-zero status."""
    show_logs(logging.INFO)
    # The decoders already fill the cores. Child processes inherit the setting.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    try:
        with _named_output():
            main()
    except (DfbnetError, OSError) as error:
        logging.getLogger("dfbnet").error("%s", error)
        sys.exit(1)
    except ModuleNotFoundError as error:
        logging.getLogger("dfbnet").error(
            "this needs %s, which a serving-only install lacks; use the full install", error.name
        )
        sys.exit(1)


def as_unicode(text: str) -> str:
    """A byte of a name that is not UTF-8 becomes an escape, as JSON and Parquet need."""
    if text.isascii():
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
