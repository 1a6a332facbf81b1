"""The processes that read a job's shards, and the pages in which they hand the images over."""

import os
import random
import resource
import select
import signal
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from dfbnet.engines.errors import WriteError
from dfbnet.engines.images.decoder_processes import HAS_SHARED_MEMORY, memory_file
from dfbnet.engines.images.shared_files import PAGE_BYTES, PagePool, SharedFile
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.jobs.outcomes import Assignment
from dfbnet.engines.jobs.shard_readers import NothingToDecode, ShardReaders
from stored_images import tar_of

pytestmark = pytest.mark.skipif(not HAS_SHARED_MEMORY, reason="needs Linux")


@pytest.fixture
def pages():
    yield (pool := PagePool(memory_file(0)))
    os.close(pool.descriptor)


@pytest.fixture
def readers(pages):
    with closing(ShardReaders(pages, shards_at_once=2)) as opened:
        yield opened


@pytest.fixture
def shard(tmp_path):
    """With no content it is a pipe, at which a reader waits as it would for storage."""

    def write(number, content=None):
        path = tmp_path / f"{number}.tar"
        os.mkfifo(path) if content is None else path.write_bytes(content)
        return Assignment(number, SourceFile(path.name, str(path), "archive"))

    return write


def random_files(count, size, seed=0):
    return {f"{n}.jpg": random.Random(f"{seed} {n}").randbytes(size + n) for n in range(count)}


def read(records):
    """The images by name, and each shard's error by its number."""
    images, ends = {}, {}
    for (*_, own), source in records:
        if isinstance(source, SharedFile):
            name = own.member.name.decode()
            assert int(name.partition(".")[0]) not in ends
            images[name] = source.read_bytes()
        elif not own.member:
            ends[own.number] = None if isinstance(source, NothingToDecode) else str(source)
    return images, ends


def inside(number, files):
    return {f"{number}.tar/{name}": content for name, content in files.items()}


def children():
    lists = Path("/proc/self/task").glob("*/children")
    return {int(pid) for path in lists for pid in path.read_text().split()}


def test_other_processes_read_any_shard_and_pages_in_use_are_kept(readers, shard, monkeypatch):
    large, small = random_files(9, 1 << 20), random_files(3, 10, seed=1) | {"empty.jpg": b""}
    shards = [shard(0, tar_of(large)), shard(1, tar_of(small, "w:xz")), shard(2, tar_of({}))]
    monkeypatch.delattr(tarfile, "open")
    images, ends = read(list(readers.records(shards)))
    assert images == inside(0, large) | inside(1, small)
    assert ends == dict.fromkeys(range(3))


def test_pages_and_readers_are_used_again(readers, pages, shard):
    files, before = random_files(9, 1 << 20), children()
    content = tar_of(files)
    images, _ = read(readers.records(shard(number, content) for number in range(6)))
    assert all(images[f"{n}.tar/{name}"] == files[name] for n in range(6) for name in files)
    # Of 18 batches: two for each reader, and the one that the caller still refers to.
    assert os.fstat(pages.descriptor).st_size <= 5 * PAGE_BYTES
    assert len(children() - before) == 2
    readers.close()
    assert children() <= before


def test_a_member_may_outgrow_a_page_and_its_memory_is_given_back(readers, pages, shard):
    files = random_files(2, 10) | {"huge.jpg": os.urandom(2 * PAGE_BYTES), "last.jpg": b"last"}
    assert read(list(readers.records([shard(0, tar_of(files))])))[0] == inside(0, files)
    pages.take(1)
    assert os.fstat(pages.descriptor).st_blocks * 512 < PAGE_BYTES


def test_a_shard_that_is_cut_short_keeps_the_members_before_the_cut(readers, shard):
    files = random_files(7, 1 << 20)
    images, ends = read(readers.records([shard(0, tar_of(files)[: -(1 << 19)])]))
    del files["6.jpg"]
    assert images == inside(0, files)
    assert ends == {0: "the archive is damaged, cut short or not a tar file"}


def test_a_reader_that_waits_holds_up_no_other_and_its_death_fails_only_its_shard(readers, shard):
    files, before, stuck = random_files(3, 10), children(), set()

    def shards():
        yield shard(0)
        stuck.update(children() - before)
        yield shard(1, tar_of(files))
        os.kill(stuck.pop(), signal.SIGKILL)
        yield from (shard(number, tar_of(files)) for number in (2, 3))

    images, ends = read(readers.records(shards()))
    assert images == inside(1, files) | inside(2, files) | inside(3, files)
    assert ends == {0: "the reader died on it, with status -9", 1: None, 2: None, 3: None}


def test_a_page_that_a_dead_reader_may_not_have_written_is_not_used(readers, shard, monkeypatch):
    before, take = children(), PagePool.take

    def kill_and_take(pool, size):
        (reader,) = children() - before
        os.kill(reader, signal.SIGKILL)
        return take(pool, size)

    monkeypatch.setattr(PagePool, "take", kill_and_take)
    images, ends = read(readers.records([shard(0, tar_of(random_files(3, 10)))]))
    assert (images, ends) == ({}, {0: "the reader died on it, with status -9"})


def test_a_run_that_is_left_ends_its_readers_and_harms_no_other(readers, shard):
    files, before = random_files(9, 1 << 20), children()
    with closing(readers.records([shard(0), shard(1, tar_of(files))])) as records:
        next(records)
    assert children() <= before
    assert read(readers.records([shard(2, tar_of(files))])) == (inside(2, files), {2: None})


def test_threads_share_the_readers_and_each_gets_its_own_shards(readers, shard):
    files = [random_files(9, 1 << 20, seed) for seed in range(6)]
    shards = [[shard(number, tar_of(own))] for number, own in enumerate(files)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(read, map(readers.records, shards)))
    assert found == [(inside(n, own), {n: None}) for n, own in enumerate(files)]


def test_a_limit_on_files_stops_the_job_and_blames_no_shard(readers, shard):
    shards, limits = (
        [shard(0, tar_of(random_files(1, 10)))],
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (PAGE_BYTES - 1, limits[1]))
    try:
        with pytest.raises(WriteError, match=r"shared memory.*ulimit -f"):
            read(readers.records(shards))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_reader_that_waits_for_storage_ends_when_the_job_is_killed(shard):
    location = shard(0).file.location
    script = f"""
from dfbnet.engines.images.decoder_processes import memory_file
from dfbnet.engines.images.shared_files import PagePool
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.jobs.outcomes import Assignment
from dfbnet.engines.jobs.shard_readers import ShardReaders
shard = Assignment(0, SourceFile("0.tar", {location!r}, "archive"))
next(ShardReaders(PagePool(memory_file(0)), 1).records([shard]))
"""
    job = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
    # The pipe opens once the reader has its other end.
    with job, Path(location).open("wb"):
        job.kill()
        # The reader has the job's standard output, which ends only when both have.
        assert select.select([job.stdout], [], [], 60)[0]
