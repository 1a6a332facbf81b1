"""Shards and folders that cannot be read whole: an error or a stop, and never a shorter list."""

import bz2
import gzip
import lzma
import random
import tarfile
import tracemalloc
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.errors import ImageError, ImageTooLargeError, UnreadableError
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.sources import archive_members, archives
from dfbnet.engines.sources.listing import find_sources
from dfbnet.engines.sources.sampling import shuffled_images
from helpers import CAT
from stored_images import close_folder, tar_of, write_files

FILES = {f"{n}.jpg": random.Random(n).randbytes(5119) + b"x" for n in range(8)}
WHOLE, STEP = tar_of(FILES), 512 + 5120
COMPRESSIONS = pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content):
    """The members' contents by name, and the archive's error."""
    Path("a.tar").write_bytes(content)
    found = {}
    try:
        for member in archives.members(SourceFile("a.tar", "a.tar")):
            found[member.name.removeprefix("a.tar/")] = member.content
    except UnreadableError as error:
        return found, str(error)
    return found, None


def zeroed(content, start, end):
    return content[:start] + bytes(len(content[start:end])) + content[end:]


def header(name, size=0, kind=tarfile.REGTYPE, **pax):
    info = tarfile.TarInfo(name)
    info.size, info.type, info.pax_headers = size, kind, pax
    return info.tobuf(tarfile.PAX_FORMAT if pax else tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("content", "whole_members", "cause"),
    [
        (WHOLE + WHOLE, 8, "several were joined"),
        (zeroed(WHOLE, 2 * STEP, 2 * STEP + 512), 2, "goes on after zeros"),
        (zeroed(WHOLE, 2 * STEP, 3 * STEP), 2, "goes on after zeros"),
        (zeroed(WHOLE, 0, 512), 0, "goes on after zeros"),
        (zeroed(WHOLE, 2 * STEP, len(WHOLE)), 2, "unfinished download"),
        (zeroed(WHOLE, 2 * STEP - 100, len(WHOLE)), 1, "unfinished download"),
        (bytes(len(WHOLE)), 0, "unfinished download"),
        (WHOLE[:STEP] + header("loop.txt", -1024) + WHOLE[STEP:], 1, "damaged"),
        (b"", 0, "damaged"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_damage_is_an_error_after_the_members_that_are_whole(content, whole_members, cause):
    found, error = read(content)
    assert cause in error
    images = [item for item in found.items() if isinstance(item[1], bytes)]
    assert images == [*FILES.items()][:whole_members]


def test_every_length_of_the_usual_padding_is_no_damage():
    for blocks in range(21):
        files = {"0.jpg": bytes(512 * blocks)}
        assert read(tar_of(files)) == (files, None)
    assert read(WHOLE[: 8 * STEP + 1024]) == (FILES, None)


@COMPRESSIONS
def test_several_streams_and_padding_are_one_archive(compress):
    files = FILES | {"plain.jpg": bytes(1 << 20)}
    whole = tar_of(files)
    assert read(compress(whole[:9000]) + bytes(8) + compress(whole[9000:]) + bytes(9000)) == (
        files,
        None,
    )


@COMPRESSIONS
def test_no_damage_to_a_compressed_shard_passes(compress):
    packed = compress(WHOLE)
    for at in (*range(0, len(packed), 997), *range(len(packed) - 40, len(packed))):
        assert read(packed[:at])[1]
        found, error = read(packed[:at] + bytes([packed[at] ^ 0x80]) + packed[at + 1 :])
        assert error or found == FILES
    for more in (packed, b"junk" + packed[4:], bytes(len(packed))):
        assert read(packed + more)[1]


def peak_bytes(content):
    tracemalloc.start()
    try:
        return read(content), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "start",
    [
        header("x", 30 << 20, tarfile.XHDTYPE),
        header("x", 30 << 20, tarfile.GNUTYPE_LONGNAME),
        header("0.jpg", 30 << 20, **{"GNU.sparse.major": "1", "GNU.sparse.minor": "0"})
        + b"99999999\n",
    ],
    ids=["pax", "long name", "sparse map"],
)
def test_a_huge_header_is_refused_in_little_memory(start):
    (_, error), peak = peak_bytes(gzip.compress(start + b"100000000\n" * (3 << 20), 1))
    assert "a header of over 1 MiB" in error
    assert peak < 16 << 20


def test_a_huge_member_is_refused_unread_and_the_next_is_read(monkeypatch):
    def sparse(name, size):
        pax = {"GNU.sparse.map": "0,512", "GNU.sparse.size": str(size)}
        return header(name, 512, **pax) + b"x" * 512

    monkeypatch.setattr(archive_members, "MAX_MEMBER_BYTES", 20 << 20)
    full = header("full.jpg", 21 << 20) + bytes(21 << 20)
    content = sparse("huge.jpg", 1 << 30) + sparse("small.jpg", 600) + full + WHOLE
    (found, error), peak = peak_bytes(gzip.compress(content, 1))
    assert "a sparse member of an archive is 16 MiB" in str(found.pop("huge.jpg"))
    assert isinstance(found.pop("full.jpg"), ImageTooLargeError)
    assert (found, error) == (FILES | {"small.jpg": b"x" * 512 + bytes(88)}, None)
    assert peak < 8 << 20


def test_names_members_and_dictionaries_have_limits(monkeypatch):
    assert "a name of over 4,096" in read(tar_of({"a" * 4097: b""}))[1]
    packed = bytearray(lzma.compress(WHOLE))
    # The first block's header: the size of the dictionary, and the header's CRC.
    packed[16] = 38
    packed[20:24] = zlib.crc32(packed[12:20]).to_bytes(4, "little")
    assert "Memory usage limit" in read(packed)[1]
    monkeypatch.setattr(archive_members, "MAX_MEMBERS", 7)
    assert "over 7 members" in read(WHOLE)[1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tar", WHOLE[: 3 * STEP]),
        ("a.tgz", gzip.compress(WHOLE)[:-8] + bytes(8)),
        ("a.tar.zst", b"\x28\xb5\x2f\xfd"),
        ("shard-1", WHOLE),
        ("shard.gz", gzip.compress(WHOLE)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_shard_that_is_not_read_whole_stops_a_sample(name, content):
    write_files(Path("in"), FILES | {name: content})
    with pytest.raises(DfbnetError, match=f"in/{name}: .*could bias the sample"):
        shuffled_images("in")


@pytest.mark.parametrize("find", [find_images, shuffled_images])
def test_a_folder_that_cannot_be_listed_stops_a_sample_or_a_data_set(monkeypatch, find):
    write_files(Path("in"), {"a.jpg": b"", "closed/b.jpg": b"", "lost+found/1": b""})
    close_folder(monkeypatch, "lost+found")
    assert len(find(Path("in"))) == 2
    close_folder(monkeypatch, "closed")
    with pytest.raises(DfbnetError, match="cannot list in/closed: Permission denied"):
        find(Path("in"))


def test_a_pattern_skips_no_folder(monkeypatch):
    write_files(Path("in"), {"open/a.tar": WHOLE, "closed/a.tar": WHOLE, "notes": b""})
    assert len(find_sources("in/*/*.tar")) == 2
    close_folder(monkeypatch, "closed")
    with pytest.raises(DfbnetError, match="cannot read in/closed: Permission denied"):
        find_sources("in/*/*.tar")


def test_no_remote_folder_is_skipped(monkeypatch):
    paths = ["a.tar", "b/a.tar", "b/closed/a.tar", "c/s-1.tar"]
    root = write_files(Path("in").absolute(), dict.fromkeys(paths, WHOLE)).as_uri()

    def listed(pattern):
        files = (file for source in find_sources(root + pattern) for file in source.files())
        return sorted(file.name.removeprefix(f"{root}/") for file in files)

    assert listed("") == listed("/**/*.tar") == listed("/*") == paths
    assert (listed("/*/a.tar"), listed("/c/s-*")) == (["b/a.tar"], ["c/s-1.tar"])
    close_folder(monkeypatch, "closed")
    for pattern in ("", "/*/*/*.tar"):
        with pytest.raises(DfbnetError, match="Permission denied"):
            listed(pattern)


def test_two_stars_reach_every_depth_once(monkeypatch):
    names = ["p/a.jpg", "p/x/b.jpg", "p/x/y/c.jpg"]
    write_files(Path(), dict.fromkeys(names, b""))
    for pattern in ("p/**/*.jpg", "p/**", "p/**/*"):
        assert sorted(f.name for source in find_sources(pattern) for f in source.files()) == names
    close_folder(monkeypatch, "y")
    with pytest.raises(DfbnetError, match="Permission denied"):
        find_sources("p/**/*.jpg")


def test_a_file_that_cannot_be_read_stops_a_sample_before_any_is_decoded():
    write_files(Path(), {"a.jpg": b"", "list.txt": b"a.jpg\ngone.jpg\ngone"})
    assert len(shuffled_images("list.txt")) == 3
    Path("gone.jpg").symlink_to("gone.jpg")
    with pytest.raises(DfbnetError, match=r"cannot read gone\.jpg"):
        shuffled_images("list.txt")


def test_a_linked_image_or_an_inner_archive_is_not_skipped():
    write_files(Path(), {"a.jpg": CAT.read_bytes(), "b.tar": tar_of({"c.tar": WHOLE})})
    Path("copy.jpg").hardlink_to("a.jpg")
    with tarfile.open("links.tar", "w") as archive:
        for name in ("a.jpg", "copy.jpg"):
            archive.add(name)
        (again := tarfile.TarInfo("a.jpg")).type, again.linkname = tarfile.LNKTYPE, "a.jpg"
        archive.addfile(again)
    image, link = read(Path("links.tar").read_bytes())[0].values()
    assert image == CAT.read_bytes()
    assert isinstance(read(tar_of({"inner": WHOLE}))[0]["inner"], UnreadableError)
    assert (type(link), "--hard-dereference" in str(link)) == (ImageError, True)
    assert isinstance(read(Path("b.tar").read_bytes())[0]["c.tar"], UnreadableError)
    with pytest.raises(DfbnetError, match=r"b\.tar/c\.tar is an archive inside an archive"):
        shuffled_images("b.tar")


def test_only_a_few_files_that_are_gone_or_no_images_may_be_skipped(bundle):
    from dfbnet.engines.evaluation.scored_images import score_folder
    from dfbnet.engines.model import Model
    from dfbnet.models.dataset import readable_images

    paths = [CAT, write_files(Path(), {"junk.jpg": b"words"}) / "junk.jpg", Path("gone.jpg")]
    Path("loop.jpg").symlink_to("loop.jpg")
    with closing((model := Model.load(bundle, device="cpu")).chain):
        preprocessing = model.bundle.manifest.preprocessing
        for kept in (
            lambda files: score_folder(model, files, None).everything.paths,
            lambda files: [path for path, _ in readable_images(files, preprocessing)],
        ):
            assert kept(paths) == [CAT]
            with pytest.raises(DfbnetError, match=r"cannot read loop\.jpg.*could bias the sample"):
                kept([*paths, Path("loop.jpg")])
            with pytest.raises(DfbnetError, match="over 10% of the 33 images had to be skipped"):
                kept(paths * 11)
