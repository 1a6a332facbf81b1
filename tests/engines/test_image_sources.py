"""Folders, shards and lists: what is found in them, and how a sample is drawn."""

import gc
import os
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image
from scipy.stats import chisquare

from dfbnet.engines import DfbnetError, ImageError
from dfbnet.engines.images import source_file
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.images.formats import begins_as_image
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.sources.archives import members
from dfbnet.engines.sources.labelled import labelled_images
from dfbnet.engines.sources.listing import find_sources
from dfbnet.engines.sources.sampling import shuffled_images
from helpers import CAT, encode, metadata_of
from stored_images import tar_of, write_files

PHOTO = Image.open(CAT).convert("RGB").resize((32, 32))
JPEG = encode(PHOTO, "JPEG")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names_in(source):
    return [file.name for item in find_sources(source) for file in item.files()]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"])
def test_every_format_is_known_by_its_first_bytes(kind):
    assert begins_as_image(encode(PHOTO, kind))


@pytest.mark.parametrize("text", [b"BMW, Audi, Fiat", b"P1 is late", b"RIFF....WAVE", b""])
def test_other_files_are_not(text):
    assert not begins_as_image(text)


def test_an_image_needs_no_suffix(tmp_path):
    images = {"a": JPEG, "b.2024": JPEG, "c.jpg?w=2": JPEG}
    write_files(tmp_path, images | {"README": b"words", "d.json": b"{}", "e.nef": b"II*\0"})
    (tmp_path / "latest").symlink_to("gone")
    assert [path.name for path in find_images(tmp_path)] == list(images)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    for name in ("huge.jpg", "huge"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(source_file.MAX_FILE_BYTES + 1)
    files = {file.name: file for file in find_sources(".")[0].files()}
    with pytest.raises(ImageError, match="the limit is 1 GiB"):
        files["huge.jpg"].read_bytes()
    with pytest.raises(source_file.Skipped):
        files["huge"].read_bytes()


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg\nsub/é b.jpg\n",
        "\ufeffa.jpg\r\nsub/é b.jpg",
        "a.jpg\rsub/é b.jpg\r",
        '\n  ./a.jpg \t\n\n"sub//é b.jpg"\n\n',
    ],
)
@pytest.mark.parametrize("name", ["photos/list.txt", "photos/listed"])
def test_a_list_as_people_save_it(tmp_path, text, name):
    write_files(tmp_path, {"photos/a.jpg": JPEG, "photos/sub/é b.jpg": JPEG, name: text.encode()})
    assert names_in(name) == ["photos/a.jpg", "photos/sub/é b.jpg"]


def test_a_list_may_start_from_the_current_folder(tmp_path):
    write_files(tmp_path, {"photos/a.jpg": JPEG, "lists/all.txt": b"photos/gone.jpg\nphotos/a.jpg"})
    assert names_in("lists/all.txt") == ["photos/gone.jpg", "photos/a.jpg"]


@pytest.mark.parametrize(
    ("content", "cause"), [("a.jpg".encode("utf-16"), "not UTF-8"), (b"a" * 10**4, "too long")]
)
def test_a_list_that_is_none_is_refused(tmp_path, content, cause):
    write_files(tmp_path, {"list.txt": content})
    with pytest.raises(DfbnetError, match=cause):
        names_in("list.txt")


def test_patterns_name_shards(tmp_path):
    shards = [f"s-{number:02}.tar" for number in (8, 9, 10)]
    write_files(tmp_path, dict.fromkeys(shards, tar_of({})))
    assert names_in("s-{08..10}.tar") == names_in("s-*.tar") == shards
    with pytest.raises(DfbnetError, match=r"s-11\.tar does not exist"):
        names_in("s-{08..11}.tar")


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_every_member_is_an_image_or_has_a_reason(tmp_path, mode):
    files = {"./0.jpg": JPEG, "0.cls": b"3", "1": JPEG, "2": b"words", "._0.jpg": b"", "b.tar": b""}
    write_files(tmp_path, {"a.tar": tar_of(files, mode)})
    found = {item.name: item.content for item in members(find_sources("a.tar")[0].file)}
    assert {name: item if item == JPEG else str(item) for name, item in found.items()} == {
        "a.tar/0.jpg": JPEG,
        "a.tar/0.cls": "not an image",
        "a.tar/1": JPEG,
        "a.tar/2": "not an image",
        "a.tar/._0.jpg": "hidden",
        "a.tar/b.tar": "it is an archive inside an archive; unpack the outer one",
    }


def test_an_archive_never_ends_early_without_a_word(tmp_path):
    whole = tar_of({f"{number}.png": bytes(600) for number in range(3)})
    third = 6 * tarfile.BLOCKSIZE
    cut = [whole[: third + extra] for extra in (0, 100, 512, 700)]
    for content in (*cut, whole[:third] + b"junk" + whole[third + 4 :]):
        write_files(tmp_path, {"a.tar": content})
        found = []
        with pytest.raises(ImageError, match="damaged, cut short"):
            found.extend(item.name for item in members(SourceFile("a.tar", "a.tar")))
        assert found == ["a.tar/0.png", "a.tar/1.png"]


def test_a_sample_is_uniform_over_files_and_shards_of_any_size(tmp_path):
    sizes = {"data/a.tar": 1500, "data/b.tar.gz": 300, "data/c.tar": 50}
    for shard, size in sizes.items():
        files = {f"{number}.jpg": f"{shard}/{number}.jpg".encode() for number in range(size)}
        write_files(tmp_path, {shard: tar_of(files, "w:gz" if shard.endswith("gz") else "w")})
    write_files(tmp_path, {f"data/loose/{n}.jpg": b"data/loose/%d.jpg" % n for n in range(650)})
    sample = shuffled_images("data", 500)
    assert all(file.read_bytes() == str(file).encode() for file in sample)

    counts = Counter(str(Path(str(file)).parent) for file in sample)
    sizes["data/loose"] = 650
    assert (
        chisquare([counts[part] for part in sizes], [n / 5 for n in sizes.values()]).pvalue > 0.01
    )
    places = [int(Path(str(file)).stem) for file in sample if "a.tar" in str(file)]
    assert chisquare(list(Counter(place // 300 for place in places).values())).pvalue > 0.01

    # Only the chosen members are on the disk, and only while they are needed.
    copies = next(Path(file.location).parent for file in sample if not isinstance(file, Path))
    assert len(list(copies.iterdir())) == 500 - counts["data/loose"]
    del sample
    gc.collect()
    assert not copies.exists()


@pytest.mark.parametrize("source", ["test", "test.tar", "shards", "list.txt", "mixed.txt"])
def test_classes_are_the_folders_in_any_source(tmp_path, source):
    files = {"test/class 0/deep/a.jpg": JPEG, "test/class 2/b.jpg": JPEG}
    write_files(
        tmp_path, files | {"test.tar": tar_of(files), "list.txt": "\n".join(files).encode()}
    )
    for number, name in enumerate(files):
        write_files(tmp_path, {f"shards/{number}.tar": tar_of({name: JPEG})})
    Path("mixed.txt").write_text(os.fspath(tmp_path) + "/" + "\n".join(files))
    images, truth = labelled_images(source, metadata_of(3, "top-probability"))
    assert ([str(image)[-5:] for image in images], truth.tolist()) == (["a.jpg", "b.jpg"], [0, 2])


def test_archives_beside_class_folders_are_not_left_out(tmp_path):
    write_files(tmp_path, {"class 0/a.jpg": JPEG, "class 1/b.jpg": JPEG})
    write_files(tmp_path, {"class 1/more.tgz": tar_of({"c.jpg": JPEG}, "w:gz")})
    metadata = metadata_of(2, "top-probability")
    with pytest.raises(DfbnetError, match=r"both class folders and archives.*more\.tgz/c\.jpg"):
        labelled_images(tmp_path, metadata)
    with pytest.raises(DfbnetError, match=r"more\.tgz is an archive; unpack it"):
        find_images(tmp_path)
    assert len(labelled_images(tmp_path, metadata, no_labels=True)[0]) == 3


def test_a_sample_has_the_last_member_of_a_name(tmp_path):
    write_files(tmp_path, {"a.tar": tar_of({"0.jpg": b"old", "1.jpg": b"1", "./0.jpg": b"new"})})
    assert sorted(file.read_bytes() for file in shuffled_images("a.tar")) == [b"1", b"new"]
