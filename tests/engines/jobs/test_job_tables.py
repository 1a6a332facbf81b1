"""What a table or a shard gives to a job's rows, and the note on later frames."""

import csv
import io
import json
from datetime import date
from pathlib import Path

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from dfbnet.engines.images.decoder_processes import HAS_SHARED_MEMORY
from dfbnet.engines.jobs.extra_columns import ExtraColumns
from dfbnet.engines.runtime import image_stream
from helpers import run
from stored_images import parquet_of, read_rows, tar_of, write_files, zip_of

TABLE = """id,path,label,=sum,longitude
007,images/01.png,cat,=1+1,-122.5
8,images/gone.png,dog,,
9,images/01.png,fox,,
10,,,,
"""


def rows_in(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_each_row_of_a_table_has_a_row_with_its_columns(job, images):
    Path("t.csv").write_text(TABLE)
    summary = job("t.csv", out="out.csv")
    first, again, gone = rows_in(Path("out.csv").read_text())
    assert [*first.items()][-5:] == [
        ("id", "007"),
        ("path", "images/01.png"),
        ("source_label", "cat"),
        ("'=sum", "'=1+1"),
        ("longitude", "-122.5"),
    ]
    assert (again["id"], again["label"]) == ("9", first["label"])
    assert (gone["id"], "No such file" in gone["error"]) == ("8", True)
    assert (summary.rows, summary.failed, summary.this_run.files) == (3, 1, 2)
    assert summary.skipped.examples == {"a row with no image": "row 4 of t.csv"}


def test_an_edited_table_changes_the_columns_and_labels_nothing_again(job, images):
    for run_number, ids in enumerate(["12", "3"]):
        Path("t.csv").write_text("id,path\n" + "".join(f"{n},images/01.png\n" for n in ids))
        assert job("t.csv", out="out.csv").this_run.files == 1 - run_number
        assert [row["id"] for row in rows_in(Path("out.csv").read_text())] == [*ids]


def test_no_id_comes_twice_after_rows_have_moved(job, images, files):
    for ids, path in (("ABC", "00.png"), ("BC", "01.png")):
        table = parquet_of({"id": [*ids], "image": [files["00.png"]] * len(ids)})
        write_files(Path(), {"t.parquet": table, "t.csv": f"id,path\nD,images/{path}".encode()})
        job("t.csv", "t.parquet")
    assert [row["id"] for row in read_rows("out.jsonl").values()] == [None, "D", "B", "C"]


def test_parquet_keeps_numbers_exact(job, files):
    columns = {
        "id": [2**62 + 1, -1],
        "hash": pa.array([2**64 - 1, None], pa.uint64()),
        "score": [0.1, None],
        "ok": [True, False],
        "day": [date(2024, 5, 1), None],
        "tags": [["a"], []],
    }
    images = [{"bytes": files[name], "path": name} for name in ("00.png", "01.png")]
    write_files(Path(), {"t.parquet": parquet_of(columns | {"image": images})})
    job("t.parquet", out="out.parquet")
    assert (
        parquet.read_table("out.parquet").drop_columns(["top"]).to_pydict().items()
        >= {
            "file": ["t.parquet/0000000", "t.parquet/0000001"],
            "id": [2**62 + 1, -1],
            "hash": [2**64 - 1, None],
            "score": [0.1, None],
            "ok": [True, False],
            "day": ["2024-05-01", None],
            "source_tags": ['["a"]', "[]"],
            "image": ["00.png", "01.png"],
        }.items()
    )


def test_a_table_of_images_is_read_again_for_another_column_or_an_edit(job, twins):
    (one, of_one), (other, of_other) = twins
    for ids, column, labelled, confidence in (
        ([1], "a", 1, of_one),
        ([2], "a", 0, of_one),
        (None, "b", 1, of_other),
    ):
        if ids:
            write_files(
                Path("in"), {"t.parquet": parquet_of({"id": ids, "a": [one], "b": [other]})}
            )
        assert job("in", thresholds="0,0,0", column=column).this_run.files == labelled
        (row,) = read_rows("out.jsonl").values()
        assert (row["id"], row["confidence"]) == ((ids or [2])[0], confidence)


@pytest.mark.parametrize("in_processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_folder_of_every_kind(job, files, pixels, monkeypatch, in_processes):
    monkeypatch.setattr(image_stream, "HAS_SHARED_MEMORY", in_processes and HAS_SHARED_MEMORY)
    first, second = map(Image.fromarray, pixels[:2])
    first.save(animation := io.BytesIO(), "GIF", save_all=True, append_images=[second])
    photo, gif = files["00.png"], animation.getvalue()
    shard = {"day/7.front.png": photo, "day/7.mask.png": photo, "day/8.gif": gif}
    inputs = {"a.tar": tar_of(shard), "b.zip": zip_of({"0.png": photo}), "c.gif": gif}
    inputs |= {"d.parquet": parquet_of({"id": [5], "a": [photo], "b": [photo]}), "e.jxl": b"\xff\n"}
    inputs |= {"a.parquet": parquet_of({"url": ["https://host/0.jpg"]})}
    summary = job(write_files(Path("in"), inputs), column="b")
    note = "only the first frame was classified"
    rows = read_rows("out.jsonl")
    assert {name: (row["key"], row["id"], row["note"]) for name, row in rows.items()} == {
        "in/a.tar/day/7.front.png": ("day/7", None, None),
        "in/a.tar/day/8.gif": ("day/8", None, note),
        "in/b.zip/0.png": (None, None, None),
        "in/c.gif": (None, None, note),
        "in/d.parquet/0000000": (None, 5, None),
        "in/e.jxl": (None, None, None),
    }
    assert "JPEG XL" in summary.failures["in/e.jxl"]
    assert summary.skipped.counts == {"a sample's mask": 1, "a table with no images inside": 1}
    assert (summary.first_frame_only, note in str(summary)) == (2, True)


def test_no_two_columns_share_a_name():
    names = ExtraColumns.named(["Label", "source_label", "file", "id", "label"]).names
    assert [*names.values()] == [
        "source_source_Label",
        "source_label",
        "source_file",
        "id",
        "source_source_source_label",
    ]


@pytest.mark.slow
def test_printed_rows_have_the_columns_too(bundle, images, files):
    write_files(Path(), {"t.csv": TABLE.encode(), "a.tar": tar_of({"k.png": files["00.png"]})})
    command = ("dfbnet", "classify", "t.csv", "a.tar", "--bundle", bundle)
    as_csv = rows_in(run(*command, "--csv", status=1).stdout)
    as_json = json.loads(run(*command, "--json", status=1).stdout)["results"]
    for rows in (as_csv, as_json):
        assert [row["id"] or row["key"] for row in rows] == ["007", "8", "9", "k"]
        assert rows[0]["source_label"] == "cat"
