"""Unusual bit depths, small damage, files that understate their size, and untidy folders."""

import csv
import gc
import io
import os
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from dfbnet.engines import DfbnetError, ImageError
from dfbnet.engines.errors import ImageTooLargeError
from dfbnet.engines.images.av1 import largest_frame
from dfbnet.engines.images.decoding import MAX_PIXELS, decode
from dfbnet.engines.images.folders import class_folders, find_images
from dfbnet.engines.model import Model
from helpers import CAT, encode, run

PHOTO = Image.open(CAT).convert("RGB").resize((96, 64))
GREY = np.asarray(PHOTO.convert("L"))
DEEP = GREY.astype(np.uint16) * 257


def decoded(content, max_pixels=MAX_PIXELS):
    return np.asarray(decode(content, 1000, max_pixels)).astype(int)


def tiff(values, bits, **tags):
    """Uncompressed, in one strip. Tags are given as t262=0."""
    fields = {256: 96, 257: 64, 258: bits, 259: 1, 262: 1, 273: 8, 277: 1, 278: 64}
    fields |= {279: len(values)} | {int(name[1:]): value for name, value in tags.items()}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, fields[tag]) for tag in sorted(fields))
    directory = struct.pack("<H", len(fields)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(values)) + values + directory


def twelve_bits(levels):
    return np.packbits(np.unpackbits(levels.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:])


GREY_TWINS = {
    "floats to 1": tiff((GREY / 255).astype("<f4").tobytes(), 32, t339=3),
    "floats to 255": tiff(GREY.astype("<f4").tobytes(), 32, t339=3),
    "floats, white is zero": tiff((1 - GREY / 255).astype("<f4").tobytes(), 32, t339=3, t262=0),
    "12 bits": tiff(twelve_bits(DEEP >> 4).tobytes(), 12),
    "16 bits, white is zero": tiff((~DEEP).tobytes(), 16, t262=0),
    "8 bits, white is zero": tiff((~GREY).tobytes(), 8, t262=0),
    "PGM": encode(GREY, "PPM"),
    "16-bit PGM": b"P5 96 64 65535 " + DEEP.astype(">u2").tobytes(),
    "PNG with a huge profile": encode(GREY, icc_profile=bytes(2**21)),
}


@pytest.mark.parametrize("kind", GREY_TWINS)
def test_it_gives_the_pixels_of_its_plain_twin(kind):
    np.testing.assert_array_equal(decoded(GREY_TWINS[kind])[:, :, 0], GREY)


@pytest.mark.parametrize(
    ("values", "bits", "tags", "named"),
    [
        (DEEP.astype("<i4"), 32, {"t339": 2}, "32-bit integers from"),
        ((GREY.astype("<i2") - 128) * 8, 16, {"t339": 2}, "signed"),
        (GREY, 8, {"t339": 2}, "signed 8-bit"),
        (DEEP.astype("<f4"), 32, {"t339": 3}, "floats from"),
        (np.where(GREY > 99, np.nan, 0.5).astype("<f4"), 32, {"t339": 3}, "floats"),
        (DEEP.repeat(2), 16, {"t277": 2, "t338": 2}, "2 channels of these 16-bit"),
    ],
)
def test_values_of_unknown_scale_are_refused_by_name(values, bits, tags, named):
    with pytest.raises(ImageError, match=named):
        decoded(tiff(values.tobytes(), bits, **tags))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_row(options):
    whole = encode(PHOTO, "JPEG", **options)
    np.testing.assert_array_equal(decoded(whole[:-2]), decoded(whole))
    for missing in (12, 50, len(whole) - whole.rindex(b"\xff\xd2") if b"\xff\xd2" in whole else 99):
        with pytest.raises(ImageError, match="cut short"):
            decoded(whole[:-missing])


def test_the_end_marker_of_a_thumbnail_is_not_taken_for_the_images():
    whole = encode(PHOTO, "JPEG", progressive=True, comment=encode(PHOTO.reduce(8), "JPEG"))
    np.testing.assert_array_equal(decoded(whole[:-2]), decoded(whole))


def test_a_png_with_a_huge_profile_may_not_be_cut_short():
    with pytest.raises(ImageError, match="cut short"):
        decoded(GREY_TWINS["PNG with a huge profile"][:-200])


def test_a_png_with_a_bad_checksum_is_called_damaged():
    content = encode(PHOTO, icc_profile=b"a profile").replace(b"ICC Profile", b"ICC profile")
    with pytest.raises(ImageError, match="damaged"):
        decoded(content)


@pytest.mark.parametrize("frames", [1, 2])
def test_an_avif_is_judged_by_its_real_size(frames):
    large = Image.new("RGBA", (1400, 1000), "#8884")
    content = encode(large, "AVIF", speed=10, save_all=True, append_images=[large] * (frames - 1))
    assert largest_frame(content) == 1400 * 1000
    understated = content.replace(struct.pack(">II", 1400, 1000), struct.pack(">II", 14, 10))
    for trailer in (b"", b"bytes that make no box"):
        with pytest.raises(ImageTooLargeError):
            decoded(understated + trailer, max_pixels=10_000)


def test_an_avif_whose_real_size_cannot_be_found_is_refused():
    with pytest.raises(ValueError, match="no AV1 sequence header"):
        largest_frame(encode(PHOTO, "AVIF").replace(b"av01", b"av02"))


def test_a_strip_or_a_huge_tile_counts_as_the_memory_that_it_takes():
    for content in (
        encode(Image.new("1", (1, 3_000_000))),
        tiff(bytes(64), 8, t259=8, t322=2**15, t323=2**15, t324=8, t325=64),
    ):
        with pytest.raises(ImageTooLargeError):
            decoded(content)


@pytest.fixture
def classes(tmp_path):
    for name in ("cat/old", "dog"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.png").write_bytes(encode(PHOTO))
    return tmp_path


def test_links_and_pipes_are_named_and_change_no_label(classes, caplog):
    (classes / "cat" / "friends").symlink_to(classes / "dog")
    (classes / "dog" / "up").symlink_to(classes)
    os.mkfifo(classes / "dog" / "pipe.png")
    assert class_folders(classes, find_images(classes)) == ["cat", "dog"]
    assert all(name in caplog.text for name in ("friends", "pipe.png"))


def test_a_class_name_that_is_not_utf_8_is_refused_at_once(classes):
    (classes / "dog").rename(classes / os.fsdecode(b"caf\xe9"))
    with pytest.raises(DfbnetError, match="not UTF-8; rename it"):
        class_folders(classes, find_images(classes))


def test_csv_has_a_row_for_each_file_and_no_formula(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / '=1+1,"x".png').write_bytes(encode(PHOTO))
    (tmp_path / "bad.png").write_text("words")
    done = run("dfbnet", "classify", ".", "--bundle", bundle, "--csv", status=1)
    good, bad = csv.DictReader(io.StringIO(done.stdout))
    assert (good["file"], good["error"]) == ('\'=1+1,"x".png', "")
    assert good["label"] == f"class {good['class_id']}"
    assert (bad["label"], bad["error"][:12]) == ("", "not an image")


def test_the_scores_of_finished_rows_do_not_wait_for_the_collector(bundle, pixels, monkeypatch):
    model = Model.load(bundle)
    collect = model.chain.workspace.collect

    def wide():
        segment, rows, _ = collect()
        return segment, rows, np.ones((len(rows), 20_000), np.float32)

    monkeypatch.setattr(model.chain.workspace, "collect", wide)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(20):
            model.chain.complete(pixels, [(1, 1, 1)] * len(pixels))
        assert tracemalloc.get_traced_memory()[0] < 5e6
    finally:
        tracemalloc.stop()
        gc.enable()
