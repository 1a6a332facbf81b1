"""Where a job's output goes, with its journal beside it: on a disk, or in object storage."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from dfbnet.engines import storage
from dfbnet.engines.bundle.files import require_writable
from dfbnet.engines.bundle.ownership import scratch_folder
from dfbnet.engines.errors import DfbnetError, writing
from dfbnet.engines.jobs.journal import Journal

log = logging.getLogger(__name__)

_SUFFIX = ".progress"
# Between two uploads of the journal: at least this long, and this many times the last one's time.
_SAVE_SECONDS, _SAVE_PATIENCE = 30, 20


class Destination:
    """An output on a disk, which appears whole or not at all."""

    def __init__(self, out: str) -> None:
        self.out, self.journal_name = out, out + _SUFFIX
        self.location = out if storage.is_url(out) else str(Path(out).resolve())

    @staticmethod
    def at(out: str) -> "Destination":
        return _InStorage(out) if storage.is_url(out) else Destination(out)

    def has_output(self) -> bool:
        return bool(self._size(self.out))

    def check(self) -> None:
        if self.has_output() and not self._size(self.journal_name):
            raise DfbnetError(
                f"{self.out} exists, and without {self.journal_name} it cannot be resumed; "
                "remove it, or choose another --out"
            )

    @contextmanager
    def journal(self) -> Iterator[Journal]:
        require_writable(Path(self.out))
        with closing(Journal(Path(self.journal_name))) as journal:
            yield journal

    def save(self, journal: Journal) -> None:
        """On a disk, the journal saves itself."""

    def save_if_due(self, journal: Journal) -> None:
        """A failure is only logged."""

    def publish(self, write: Callable[[Path], None]) -> None:
        """The caller has the journal open, which keeps out any other job with this output."""
        path = Path(self.out)
        with self._writing(self.out), scratch_folder(path.parent, f"job {path.name}") as folder:
            write(unfinished := folder / "output")
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.replace(path)

    def _size(self, name: str) -> int:
        return path.stat().st_size if (path := Path(name)).exists() else 0

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            with storage.as_os_errors():
                yield
        except OSError as error:
            raise DfbnetError(
                f"cannot write {name}: {storage.reason(error)}. "
                "The same command resumes the job from its saved progress"
            ) from error


class _InStorage(Destination):
    """The journal is local, and uploaded now and then, so that any machine can resume the job."""

    @contextmanager
    def journal(self) -> Iterator[Journal]:
        with TemporaryDirectory(prefix="dfbnet-job-") as folder:
            self._copy = Path(folder, "journal")
            if self._size(self.journal_name):
                with writing(f"a copy of {self.journal_name} in {folder}"), storage.as_os_errors():
                    storage.filesystem(self.out).get_file(self.journal_name, str(self._copy))
            with closing(Journal(self._copy)) as journal:
                # At once, so that a bucket which cannot be written to costs no work.
                self.save(journal)
                try:
                    yield journal
                except BaseException:
                    self._try_to_save(journal)
                    raise
                self.save(journal)

    def save_if_due(self, journal: Journal) -> None:
        if monotonic() >= self._due:
            self._try_to_save(journal)

    def publish(self, write: Callable[[Path], None]) -> None:
        with self._writing(str(local := self._copy.with_name("output"))):
            write(local)
        self._upload(local, self.out)

    def _try_to_save(self, journal: Journal) -> None:
        try:
            self.save(journal)
        except DfbnetError as error:
            log.warning("%s", error)

    def save(self, journal: Journal) -> None:
        started = monotonic()
        try:
            journal.copy_out(partial(self._upload, name=self.journal_name))
        finally:
            self._due = monotonic() + max(_SAVE_SECONDS, _SAVE_PATIENCE * (monotonic() - started))

    def _upload(self, path: Path, name: str) -> None:
        with self._writing(name):
            storage.filesystem(name).put_file(str(path), name)

    def _size(self, name: str) -> int:
        try:
            return int(storage.details_of(name)["size"])
        except FileNotFoundError:
            return 0
        except OSError as error:
            raise DfbnetError(f"cannot read {name}: {storage.reason(error)}") from error
