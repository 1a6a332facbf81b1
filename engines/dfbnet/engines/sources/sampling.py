"""A uniform sample of all the images in a source, for the steps that read each several times."""

import heapq
import itertools
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dfbnet.engines import storage
from dfbnet.engines.bundle.files import make_private_folder, write_private
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.errors import DfbnetError, ImageError, UnreadableError
from dfbnet.engines.images.digests import digest
from dfbnet.engines.images.folders import (
    class_folders,
    in_order,
    left_out,
    match_labels,
    may_be_image,
)
from dfbnet.engines.images.source_file import ImageFile, Skipped, SourceFile, require_image
from dfbnet.engines.sources.archives import NESTED, members
from dfbnet.engines.sources.listing import Source, find_sources
from dfbnet.engines.terminal import progress, track

log = logging.getLogger(__name__)

SourceName: TypeAlias = str | os.PathLike[str]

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


class _Drawn(NamedTuple):
    file: SourceFile
    # Its path inside its archive. None for a file that is not in an archive.
    unpacked: str | None


def shuffled_images(source: SourceName, max_images: int = MAX_IMAGES) -> list[ImageFile]:
    """In a random order that is the same for every command."""
    images = [_as_image(item.file) for item in _Sampler(source, max_images).draw()]
    return [images[index] for index in np.random.default_rng(0).permutation(len(images))]


def labelled_images(
    source: SourceName,
    metadata: ModelMetadata,
    no_labels: bool = False,
    max_images: int = MAX_IMAGES,
) -> tuple[list[ImageFile], NDArray[np.intp] | None]:
    """The images and, if they are in class folders, their class ids."""
    drawn, truth = (sampler := _Sampler(source, max_images)).draw(), None
    # One folder cannot say which tags an image has, and a filter has no classes of its own.
    if not (no_labels or metadata.task.is_multi_label or metadata.task.is_raw):
        loose = [item for item in drawn if item.unpacked is None]
        try:
            if names := _classes(sampler.sources, loose or drawn):
                truth = np.array(match_labels(names, metadata.labels, metadata.aliases), np.intp)
        except DfbnetError as error:
            hint = "If the folders are not classes, pass --no-labels"
            raise DfbnetError(f"{error}. {hint}") from error
        if names and 0 < len(loose) < len(drawn):
            member = next(item for item in drawn if item.unpacked is not None)
            raise DfbnetError(
                f"{sampler.name} has both class folders and tar files, with images such as "
                f"{member.file}. Unpack them into the class folders, move them out, "
                "or pass --no-labels"
            )
    return [_as_image(item.file) for item in drawn], truth


def _classes(sources: list[Source], drawn: list[_Drawn]) -> list[str] | None:
    if [source.kind for source in sources] == ["folder"] and drawn[0].unpacked is None:
        names = [PurePath(item.file.name) for item in drawn]
        return class_folders(PurePath(sources[0].file.name), names)
    # The classes are the first folders in which the paths differ.
    places = [PurePath("/", item.unpacked or _absolute(item.file.name)) for item in drawn]
    return class_folders(PurePath(os.path.commonpath(place.parent for place in places)), places)


def _absolute(name: str) -> str:
    return name if storage.is_url(name) else str(Path(name).absolute())


def _as_image(file: SourceFile) -> ImageFile:
    return file if isinstance(file, _Copy) or file.content else Path(file.name)


class _Sampler:
    """Ranks each file by a hash of its path, so the order of a listing or a shard has no effect."""

    def __init__(self, source: SourceName, max_images: int) -> None:
        self.sources = find_sources(source)
        self.name, self._max_images = storage.redacted(os.fspath(source)), max_images
        # The sample is the files of the highest ranks.
        self._heap: list[tuple[int, str]] = []
        self._held: dict[str, _Drawn] = {}
        self._seen = 0
        self._numbers = itertools.count()

    def draw(self) -> list[_Drawn]:
        with progress("Listing images") as show:
            for file, unpacked in self._candidates():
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
            raise DfbnetError(f"{self.name} holds no images")
        return drawn

    def _candidates(self) -> Iterator[tuple[SourceFile, str | None]]:
        for file in (file for source in self.sources for file in source.files()):
            if file.kind != "archive":
                # A remote file of unknown kind is inspected only if it is drawn.
                is_unseen = file.kind == "unknown" and file.needs_fetching
                if (is_unseen or may_be_image(file)) and self._is_wanted(file):
                    yield file, None
                continue
            try:
                for member in members(file, self._is_wanted):
                    if not isinstance(member.content, Skipped):
                        yield member, member.name.removeprefix(f"{file.name}/")
            except UnreadableError as error:
                raise left_out(file, error) from error

    def _is_wanted(self, file: SourceFile) -> bool:
        if file.kind == "archive":
            raise UnreadableError(f"{file} is {NESTED}")
        if file.kind not in ("image", "unknown"):
            return False
        # Of an archive's members with one name, the last wins.
        if file.name in self._held:
            return True
        self._seen += 1
        return len(self._heap) < self._max_images or _rank(file) > self._heap[0][0]

    def _keep(self, file: SourceFile, unpacked: str | None) -> None:
        if file.name in self._held:
            self._drop(file.name)
        else:
            heapq.heappush(self._heap, (_rank(file), file.name))
        is_in_memory = unpacked is not None and isinstance(file.content, bytes)
        self._held[file.name] = _Drawn(self._copy(file) if is_in_memory else file, unpacked)
        if len(self._heap) > self._max_images:
            self._drop(heapq.heappop(self._heap)[1])

    def _drop(self, name: str) -> None:
        if isinstance(dropped := self._held.pop(name).file, _Copy):
            Path(dropped.location).unlink()

    def _made_local(self, drawn: list[_Drawn]) -> list[_Drawn]:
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
            return SourceFile(file.name, file.location, content=error.bare())

    def _copy(self, file: SourceFile) -> _Copy:
        content, path = file.read_bytes(), self._scratch.folder / str(next(self._numbers))
        try:
            write_private(path, content)
        except OSError as error:
            raise DfbnetError(
                f"cannot copy the sample to {path.parent}: {error.strerror}. "
                "Set TMPDIR to a folder with more space, or lower --max-images"
            ) from error
        return _Copy(file.name, str(path), scratch=self._scratch)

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
