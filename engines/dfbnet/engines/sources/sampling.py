"""A uniform sample of all the images in a source, for the steps that read each several times."""

import heapq
import itertools
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dfbnet.engines import storage
from dfbnet.engines.bundle.files import make_private_folder, write_private
from dfbnet.engines.errors import DfbnetError, ImageError, UnreadableError
from dfbnet.engines.images.digests import digest
from dfbnet.engines.images.folders import in_order, left_out, may_be_image
from dfbnet.engines.images.source_file import ImageFile, Skipped, SourceFile, require_image
from dfbnet.engines.sources.archive_members import NESTED
from dfbnet.engines.sources.archives import members
from dfbnet.engines.sources.listing import SkippedFiles, SourceName, find_sources
from dfbnet.engines.terminal import progress, track

log = logging.getLogger(__name__)

# Training holds each image's logits and embedding in memory: about 0.6 GB in all for a ViT-B.
MAX_IMAGES = 100_000


class _Scratch:
    """A temporary folder of copies, which lasts as long as any copy is referenced."""

    def __init__(self) -> None:
        private = Path(tempfile.mkdtemp(prefix="dfbnet-sample-"))
        weakref.finalize(self, shutil.rmtree, private, ignore_errors=True)
        make_private_folder(private)
        self.folder = private / "copies"
        self.folder.mkdir()


class _Copy(SourceFile, frozen=True):
    """A local copy of an image from storage or an archive, which keeps the original's name."""

    scratch: _Scratch | None = None


class Drawn(NamedTuple):
    file: SourceFile
    # Its path inside its archive. None for a file that is not in an archive.
    unpacked: str | None

    @property
    def image(self) -> ImageFile:
        file = self.file
        return file if isinstance(file, _Copy) or file.content else Path(file.name)


def shuffled_images(source: SourceName, max_images: int = MAX_IMAGES) -> list[ImageFile]:
    """In a random order that is the same for every command."""
    images = [item.image for item in Sampler(source, max_images).draw()]
    return [images[index] for index in np.random.default_rng(0).permutation(len(images))]


class Sampler:
    """Ranks each file by a hash of its path, so the order of a listing or a shard has no effect."""

    def __init__(
        self,
        source: SourceName,
        max_images: int,
        keeps: Callable[[SourceFile], bool] = lambda _: True,
    ) -> None:
        self._keeps = keeps
        # A file that a table names twice, with different labels.
        self.with_two_labels: SourceFile | None = None
        self.sources = find_sources(source)
        self.name, self._max_images = storage.redacted(os.fspath(source)), max_images
        # The sample is the files of the highest ranks.
        self._heap: list[tuple[int, str]] = []
        self._held: dict[str, Drawn] = {}
        self._seen, self._skipped = 0, SkippedFiles()
        self._numbers = itertools.count()

    def draw(self) -> list[Drawn]:
        with progress("Listing images") as show:
            for file, unpacked in self._candidates():
                if self._keeps(file):
                    self._keep(file, unpacked)
                show(self._seen, None)
        if self._seen > len(self._heap) == self._max_images:
            log.info(
                "%s",
                f"Took {self._max_images:,} of the {self._seen:,} images in {self.name}, "
                "at random; --max-images sets how many",
            )
        drawn = sorted(self._held.values(), key=lambda item: in_order(PurePath(item.file.name)))
        if not (drawn := self._made_local(drawn)):
            raise self._skipped.no_images_in(self.name)
        if self._skipped.counts:
            log.info("Skipped: %s", self._skipped)
        return drawn

    def _candidates(self) -> Iterator[tuple[SourceFile, str | None]]:
        for source in self.sources:
            for file in source.files():
                if file.kind == "archive":
                    yield from self._members(file, source.column)
                elif file.kind == "other":
                    self._skipped.add(file.name, str(file.content))
                # A remote file of unknown kind is inspected only if it is drawn.
                elif (file.kind == "unknown" and file.needs_fetching) or may_be_image(file):
                    yield from [(file, None)] if self._is_wanted(file) else []

    def _members(self, archive: SourceFile, column: str | None) -> Iterator[tuple[SourceFile, str]]:
        def is_wanted(member: SourceFile) -> bool:
            return member.kind == "other" or self._is_wanted(member)

        try:
            for member in members(archive, is_wanted, column):
                if isinstance(member.content, Skipped):
                    self._skipped.add(member.name, str(member.content))
                else:
                    yield member, member.name.removeprefix(f"{archive.name}/")
        except Skipped as reason:
            self._skipped.add(archive.name, str(reason))
        except UnreadableError as error:
            raise left_out(archive, error) from error

    def _is_wanted(self, file: SourceFile) -> bool:
        if file.kind == "archive":
            raise UnreadableError(f"{file} is {NESTED}")
        # Of an archive's members with one name, the last wins.
        if file.name in self._held:
            return True
        self._seen += 1
        return len(self._heap) < self._max_images or _rank(file) > self._heap[0][0]

    def _keep(self, file: SourceFile, unpacked: str | None) -> None:
        if held := self._held.get(file.name):
            if unpacked is None and held.file.label != file.label:
                self.with_two_labels = file
            self._drop(file.name)
        else:
            heapq.heappush(self._heap, (_rank(file), file.name))
        is_in_memory = unpacked is not None and isinstance(file.content, bytes)
        kept = self._copy(file) if is_in_memory else replace(file, extra=None)
        self._held[file.name] = Drawn(kept, unpacked)
        if len(self._heap) > self._max_images:
            self._drop(heapq.heappop(self._heap)[1])

    def _drop(self, name: str) -> None:
        if isinstance(dropped := self._held.pop(name).file, _Copy):
            Path(dropped.location).unlink()

    def _made_local(self, drawn: list[Drawn]) -> list[Drawn]:
        for item in drawn:
            if not item.file.needs_fetching:
                _require_readable(item.file)
        remote = [item.file for item in drawn if item.file.needs_fetching]
        copies: dict[str, SourceFile | None] = {}
        if remote:
            assert self._scratch  # Made now, before threads could each make one.
            pool = ThreadPoolExecutor(storage.REQUESTS_AT_ONCE)
            try:
                names = (file.name for file in track(remote, "Fetching the sample"))
                copies = dict(zip(names, pool.map(self._download, remote), strict=True))
            finally:
                pool.shutdown(cancel_futures=True)
        found = ((item, copies.get(item.file.name, item.file)) for item in drawn)
        return [item._replace(file=file) for item, file in found if file]

    def _download(self, file: SourceFile) -> SourceFile | None:
        try:
            return self._copy(file)
        except Skipped:
            return None
        except UnreadableError as error:
            raise left_out(file, error) from error
        except ImageError as error:
            # The file keeps its place, and is reported like any undecodable image.
            return SourceFile(file.name, file.location, content=error.bare(), label=file.label)

    def _copy(self, file: SourceFile) -> _Copy:
        content, path = file.read_bytes(), self._scratch.folder / str(next(self._numbers))
        try:
            write_private(path, content)
        except OSError as error:
            raise DfbnetError(
                f"cannot copy the sample to {path.parent}: {error.strerror}. "
                "Set TMPDIR to a folder with more space, or lower --max-images"
            ) from error
        return _Copy(file.name, str(path), label=file.label, scratch=self._scratch)

    @cached_property
    def _scratch(self) -> _Scratch:
        return _Scratch()


def _require_readable(file: SourceFile) -> None:
    """Fails now, and not after the earlier files have been scored."""
    try:
        if file.content is None:
            head = file.head()
            if file.kind == "unknown":
                require_image(head)
    except UnreadableError as error:
        raise left_out(file, error) from error
    except ImageError:
        pass  # Reported later, like any undecodable image.


def _rank(file: SourceFile) -> int:
    return digest(os.fsencode(file.location))
