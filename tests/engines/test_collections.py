"""Collections as people have them: zip files, samples in shards, and lookalikes of photos."""

import io
import struct
import tracemalloc
import unicodedata
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from dfbnet.engines import DfbnetError, ImageError
from dfbnet.engines.images.decoding import MAX_PIXELS, decode, has_later_frames
from dfbnet.engines.images.formats import begins_as_image
from dfbnet.engines.sources.archives import members
from dfbnet.engines.sources.labelled import training_images
from dfbnet.engines.sources.listing import find_sources
from dfbnet.engines.sources.sampling import shuffled_images
from helpers import CAT, encode
from stored_images import parquet_of, tar_of, web_site, write_files, zip_of

PHOTO = Image.open(CAT).convert("RGB").resize((32, 32))
JPEG = encode(PHOTO, "JPEG")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sample_of(source):
    return sorted(map(str, shuffled_images(source)))


def inside(name, content):
    """Each member's bytes, or its reason."""
    write_files(Path(), {name: content})
    found = {item.name: item.content for item in members(find_sources(name)[0].file)}
    return {
        path.removeprefix(f"{name}/"): item if isinstance(item, bytes) else str(item)
        for path, item in found.items()
    }


def saved(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


@pytest.mark.parametrize("name", ["a.zip", "download"])
@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
def test_a_zip_file_is_read_as_a_tar_file_is(name, method):
    files = {"a/0.jpg": JPEG, "0.json": b"{}", "1": JPEG, "2": b"words", "__MACOSX/._0.jpg": b""}
    files |= {"b.zip": b"", "../up.jpg": JPEG, "t.parquet": b""}
    found = inside(name, zip_of(files | {"a/": b""}, getattr(zipfile, f"ZIP_{method}")))
    assert found == inside("a.tar", tar_of(files))
    assert [path for path in found if found[path] == JPEG] == ["a/0.jpg", "1", "../up.jpg"]


def test_a_zips_names_as_windows_and_macos_write_them():
    content = zip_of({"a\\b.jpg": JPEG, "cafXX.jpg": JPEG, "nX.jpg": JPEG})
    content = content.replace(b"cafXX", "café".encode()).replace(b"nX.", "né.".encode("cp437"))
    assert [*inside("a.zip", content)] == ["a/b.jpg", "café.jpg", "né.jpg"]


@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
def test_a_damaged_member_fails_alone(method):
    content = zip_of({"0.jpg": JPEG, "1.jpg": JPEG}, getattr(zipfile, f"ZIP_{method}"))
    found = inside("a.zip", content[:60] + bytes(200) + content[260:])
    assert ("damaged" in found["0.jpg"], found["1.jpg"]) == (True, JPEG)


@pytest.mark.parametrize(("place", "value", "cause"), [(8, 1, "encrypted"), (10, 9, "deflate64")])
def test_a_member_that_is_not_read_says_why(place, value, cause):
    content = bytearray(zip_of({"0.jpg": JPEG}))
    content[content.index(b"PK\1\2") + place] = value
    assert cause in inside("a.zip", content)["0.jpg"]


def test_a_member_that_lies_about_its_size_takes_little_memory():
    content = bytearray(zip_of({"0.jpg": bytes(200 << 20)}, zipfile.ZIP_BZIP2))
    struct.pack_into("<I", content, content.index(b"PK\1\2") + 24, 1000)
    tracemalloc.start()
    try:
        assert "damaged" in inside("a.zip", content)["0.jpg"]
        assert tracemalloc.get_traced_memory()[1] < 150 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.zip", zip_of({"0.jpg": JPEG})[:-30], "cut short"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c" + bytes(600), "7-Zip archives are not read"),
        ("a.rar", b"Rar!\x1a\x07" + bytes(600), "RAR archives are not read"),
        ("a.parquet", parquet_of({"image": [JPEG]})[:-30], "cannot be read as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_beside_a_photo_is_never_skipped(name, content, cause):
    write_files(Path("in"), {"loose.jpg": JPEG, name: content})
    with pytest.raises(DfbnetError, match=cause):
        sample_of("in")


@pytest.mark.parametrize("name", ["a.zip", "a.parquet"])
def test_an_archive_with_an_index_needs_ranges(name):
    with web_site() as site:
        site.files = {"/a.zip": zip_of({"0.jpg": JPEG}), "/a.parquet": parquet_of({"i": [JPEG]})}
        assert [file.read_bytes() for file in shuffled_images(f"{site.url}/{name}")] == [JPEG]
        site.has_ranges = False
        with pytest.raises(DfbnetError, match="range requests"):
            shuffled_images(f"{site.url}/{name}")


LOOKALIKES = [
    "@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg",
    "trip/#recycle/b.jpg",
    "@Recycle/b.jpg",
    "$RECYCLE.BIN/S-1/$R1.jpg",
    ".Trash-1000/files/b.jpg",
    "._a.jpg",
    "a.NRW",
    "a.3fr",
    "clip.thm",
]


@pytest.mark.parametrize(
    "source", ["share", "share/**", "share/**/*.*", "a.zip", "a.tar", "list.txt", "windows.txt"]
)
def test_what_only_looks_like_a_photo_enters_no_sample(source):
    files = dict.fromkeys(["a.jpg", "2024.raw/b.jpg", *LOOKALIKES], JPEG)
    listed = "\n".join(f"share/{name}" for name in files).encode()
    write_files(Path("share"), files)
    write_files(Path(), {"a.zip": zip_of(files), "a.tar": tar_of(files), "list.txt": listed})
    write_files(Path(), {"windows.txt": listed.replace(b"/", b"\\")})
    assert [name.partition("/")[2] for name in sample_of(source)] == ["2024.raw/b.jpg", "a.jpg"]


def test_a_path_that_the_user_writes_may_be_hidden_or_deleted():
    files = {".cache/a.jpg": JPEG, "#recycle/b.jpg": JPEG, "list.txt": b".cache/a.jpg"}
    write_files(Path(), files)
    assert sample_of("list.txt") + sample_of("#recycle/*") == [*files][:2]
    # As a shell's `*` would name it.
    for name in ("#recycle", "#recycle/b.jpg"):
        with pytest.raises(DfbnetError, match=r"no images. Skipped: 1 \(thumbnails or deleted"):
            sample_of(name)


def test_a_snapshot_is_read_only_if_it_is_chosen():
    write_files(Path("in"), {"a.jpg": JPEG, "#snapshot/monday/a.jpg": JPEG, "notes.xlsx": b"PK"})
    assert sample_of("in") == sample_of("in/**/*.*") == ["in/a.jpg"]
    assert sample_of("in/#snapshot/monday") == ["in/#snapshot/monday/a.jpg"]


@pytest.mark.parametrize("tags", [{50706: b"\1\4\0\0"}, {254: 1, 330: 8}])
def test_a_raw_files_preview_is_not_taken_for_the_photo_under_any_name(tags):
    with pytest.raises(ImageError, match="raw file"):
        decode(saved(PHOTO, "TIFF", tiffinfo=tags), 32, MAX_PIXELS)


def test_a_samples_masks_are_skipped_and_its_other_photos_are_not():
    grey, colour = encode(PHOTO.convert("L")), encode(PHOTO)
    masks = {"0.depth.png": colour, "0.seg_mask.png": grey, "1.png": grey}
    photos = {"0.jpg": JPEG, "1.jpg": JPEG, "2.left.png": grey, "2.right.png": grey}
    photos |= {"3.normal.png": grey, "4.jpg": JPEG, "4.png": colour}
    files = {}
    for name, content in sorted((masks | photos).items()):
        files |= {f"._{name}": b"", name: content}
    found = inside("a.tar", tar_of(files))
    assert {name for name in found if found[name] == "a sample's mask"} == masks.keys()
    assert sample_of("a.tar") == [f"a.tar/{name}" for name in sorted(photos)]
    only_masks = members(find_sources("a.tar")[0].file, lambda item: item.name[6:] in masks)
    assert [str(item.content) for item in only_masks] == ["a sample's mask"] * 3


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("JPEG XL", bytes.fromhex("ff0a4140240800010050004b188b1500")),
        ("JPEG XL", b"\0\0\0\x0cJXL \r\n\x87\n"),
        ("JPEG 2000", saved(PHOTO, "JPEG2000")),
        ("ICO", saved(PHOTO, "ICO")),
        ("DDS", saved(PHOTO, "DDS")),
        ("PCX", saved(PHOTO, "PCX")),
        ("SVG", b'<?xml version="1.0"?>\n<svg xmlns="x"/>'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_decoded_is_named(name, content):
    assert begins_as_image(content)
    with pytest.raises(ImageError, match=f"^{name} is not a supported format"):
        decode(content, 32, MAX_PIXELS)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "TIFF", "PNG", "AVIF", "MPO"])
def test_later_frames_are_noticed(kind):
    several = saved(PHOTO, kind, save_all=True, append_images=[PHOTO.rotate(90)])
    # A phone's second JPEG is a depth map or a gain map.
    assert (has_later_frames(several), has_later_frames(saved(PHOTO, kind))) == (
        kind != "MPO",
        False,
    )


def test_a_tiffs_overview_is_no_later_page():
    content = saved(
        PHOTO, "TIFF", save_all=True, append_images=[PHOTO.reduce(2)], tiffinfo={254: 1}
    )
    assert not has_later_frames(content)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("separator", ["/", "\\"])
def test_a_list_from_another_system_finds_its_files(form, separator):
    name = "été/" + unicodedata.normalize("NFD", "rivière.jpg")
    listed = unicodedata.normalize(form, f"../{name}").replace("/", separator)
    write_files(Path(), {name: JPEG, "lists/a\\b.jpg": JPEG})
    write_files(Path(), {"lists/all.txt": f"{listed}\na\\b.jpg".encode()})
    assert sample_of("lists/all.txt") == ["lists/a\\b.jpg", name]


def test_tables_of_paths_are_splits_by_their_own_names():
    write_files(Path(), {f"{number}.jpg": JPEG for number in range(3)})
    Path("train.csv").write_text("path,label\n0.jpg,a\n1.jpg,b")
    Path("eval.csv").write_text("path,label\n2.jpg,a")
    assert training_images("*.csv") == ([Path("0.jpg"), Path("1.jpg")], ["a", "b"])


def test_a_class_is_not_taken_for_a_split():
    classes = ["test tube", "train", "train_station"]
    write_files(Path("set"), {f"{name}/0.jpg": JPEG for name in classes})
    assert training_images("set")[1] == classes


def test_braces_expand_as_in_a_shell():
    names = [f"{part}/{number:08}.jpg" for part in ("train", "val") for number in (9, 10)]
    write_files(Path(), dict.fromkeys([*names, "{a,b}.jpg"], JPEG))
    assert sample_of("{train,val}/{00000009..00000010}.jpg") == sample_of("{train,val}/*") == names
    assert sample_of("{a,b}.jpg") == ["{a,b}.jpg"]
    with pytest.raises(DfbnetError, match="over 1,000,000 names"):
        find_sources("{0..99999999999}.tar")
    with pytest.raises(DfbnetError, match=r"^0\.tar does not exist"):
        find_sources("{0..99999}.tar")


@pytest.mark.parametrize(
    "source", ["set", "a.zip", "list.txt", "hub", "train.csv", "a.tar", "zips", "shards"]
)
def test_training_takes_the_training_part_of_any_source(source):
    files = {f"set/{part}/{kind}/0.jpg": JPEG for part in ("train", "test") for kind in "ab"}
    names = {"huggingface": '{"info": {"features": {"label": {"names": ["b", "a"]}}}}'}
    write_files(Path(), files | {"a.zip": zip_of(files), "list.txt": "\n".join(files).encode()})
    for part, labels in {"train": [1, 0], "test": [-1, 0]}.items():
        table = parquet_of({"image": [JPEG] * 2, "label": labels}, names)
        write_files(Path("hub/data"), {f"{part}-00000-of-00001.parquet": table})
    Path("train.csv").write_text(
        "label,path,split\n" + "".join(f"{n[-7]},{n},{n.split('/')[1]}\n" for n in files)
    )
    for part in ("train", "test"):
        by_class = zip_of({"a/0.jpg": JPEG, "b/0.jpg": JPEG})
        write_files(Path(), {f"zips/{part}.zip": by_class, "set/download.zip": zip_of(files)})
        write_files(
            Path(), {f"shards/my-{part}-00.tar": tar_of({"a/0.jpg": JPEG, "b/0.jpg": JPEG})}
        )
    samples = {"train/0.cls": b"a\n", "train/0.jpg": JPEG, "train/1.jpg": JPEG, "train/1.cls": b"b"}
    write_files(Path(), {"a.tar": tar_of(samples)})
    images, classes = training_images(source)
    assert (classes, ["train" in str(image) for image in images]) == (["a", "b"], [True] * 2)
