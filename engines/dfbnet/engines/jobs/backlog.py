"""What is left of a job. The sources are listed on a thread, while the work goes on."""

import threading
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Self

from dfbnet.engines.errors import ImageError
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.jobs.journal import Journal
from dfbnet.engines.jobs.outcomes import Assignment, Extent, Outcome
from dfbnet.engines.sources.listing import SkippedFiles, Source
from dfbnet.engines.storage import REQUESTS_AT_ONCE

# The size of a page of S3's listing.
_PAGE = 1000
# A tar file has a header for each member, and pads it by half as much on average.
MEMBER_OVERHEAD = 768


class Backlog:
    def __init__(self, journal: Journal, sources: Sequence[Source], run: int) -> None:
        # Files that their names rule out. They never reach the journal.
        self.skipped = SkippedFiles()
        # In this run, including archives' members.
        self.files_done = 0
        self._journal, self._sources, self._run = journal, sources, run
        self._counted, self._files, self._archive_bytes = journal.count_to_do(0)
        self._members_done = self._member_bytes_done = self._done_before = 0
        self._archives: set[int] = set()
        self._handed_out = 0
        self._changed = threading.Condition()
        self._is_listed = self._is_stopped = False
        self._listing_error: Exception | None = None
        threading.Thread(target=self._list, name="dfbnet-list", daemon=True).start()

    def take(self, wait: bool = True) -> Iterator[Assignment]:
        """Each file once. With `wait`, it ends only when the listing has."""
        while self.has_more() if wait else self._handed_out < self._counted:
            counted = self._counted
            if not (page := self._journal.to_do(self._handed_out)):
                self._handed_out = counted
            for item in page:
                self._handed_out = item.number
                if item.file.kind == "archive":
                    self._archives.add(item.number)
                    self._done_before += len(item.done)
                yield item

    def has_more(self) -> bool:
        """Waits until the answer is known, and raises if the listing failed."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_listed or self._handed_out < self._counted)
            if self._handed_out >= self._counted and self._listing_error:
                raise self._listing_error
            return self._handed_out < self._counted

    def wait_for_listing(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_listed, seconds)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        self._journal.finish(outcomes)
        for item in (item for item in outcomes if not item.is_unchanged):
            self.files_done += item.number not in self._archives
            if item.member:
                self._members_done += 1
                self._member_bytes_done += item.member.size + MEMBER_OVERHEAD

    def total(self) -> int | None:
        """This run's number of files, if archives hold members like those seen so far."""
        if not self._is_listed or not (self._files or self._members_done):
            return None
        members = self._archive_bytes * self._members_done // (self._member_bytes_done or 1)
        return max(self.files_done, self._files + members)

    def extent(self) -> Extent:
        return Extent(self._files, self._archive_bytes, self._done_before)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The thread may be waiting for storage, so it is not joined.
        with self._changed:
            self._is_stopped = True

    def _list(self) -> None:
        page: list[SourceFile] = []
        try:
            for file in (file for source in self._sources for file in source.files()):
                if file.kind == "other":
                    self.skipped.add(file.name, str(file.content))
                else:
                    page.append(file)
                if len(page) == _PAGE:
                    self._add(page)
                if self._is_stopped:
                    return
            self._add(page)
        except Exception as error:
            self._listing_error = error
        with self._changed:
            self._is_listed = True
            self._changed.notify_all()

    def _add(self, page: list[SourceFile]) -> None:
        # A copy or a `chmod` changes every file's times, and reading costs less than labelling.
        touched = self._journal.touched(page, self._run) if self._run > 1 else {}
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            same = set(compress(touched, pool.map(_has_crc, touched, touched.values())))
        with self._changed:
            if not self._is_stopped:
                self._journal.add(page, self._run, same)
                self._counted, files, size = self._journal.count_to_do(self._counted)
                self._files, self._archive_bytes = self._files + files, self._archive_bytes + size
                self._changed.notify_all()
        page.clear()


def _has_crc(file: SourceFile, crc: int) -> bool:
    try:
        return zlib.crc32(file.read_bytes()) == crc
    except ImageError:
        return False
