"""Tables of paths, and Parquet files with the images inside."""

import gzip
import json
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.sources.labelled import labelled_images
from dfbnet.engines.sources.listing import WithColumn, find_sources
from dfbnet.engines.sources.sampling import shuffled_images
from helpers import metadata_of
from stored_images import parquet_of, tar_of, write_files

JPEG, PNG = b"\xff\xd8\xff a JPEG", b"\x89PNG a PNG"
PATHS = ["a.jpg", "sub/é, b.jpg"]
ROWS = [{"id": "007", "path": PATHS[0]}, {"id": "x", "path": PATHS[1]}]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
CSV = 'id,path\n007,a.jpg\nx,"sub/é, b.jpg"\n'


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {f"set/{path}": JPEG for path in PATHS}))


def listed(name, content, column=None):
    write_files(Path("set"), {name: content.encode() if isinstance(content, str) else content})
    (source,) = find_sources(WithColumn(f"set/{name}", column))
    return [
        (file.name.removeprefix("set/"), file.extra and json.loads(file.extra))
        for file in source.files()
        if file.kind != "other"
    ]


def names_and_forms(cases):
    return pytest.mark.parametrize(("name", "content"), cases, ids=[name for name, _ in cases])


@names_and_forms(
    [
        ("t.csv", CSV),
        ("t.CSV", "\ufeff\r\nid; path\r\n007; a.jpg\r\n;\r\nx;sub/é, b.jpg;"),
        ("t.csv", CSV.replace("\n", "\r")),
        ("t.csv", CSV.replace("\n", ",\n")),
        ("t.tsv", "id\tpath\n007\ta.jpg\nx\tsub/é, b.jpg"),
        ("t.csv.gz", gzip.compress(CSV.encode())),
        ("t.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("coco.json", json.dumps({"info": {}, "images": ROWS, "annotations": [{"id": 1}]})),
        ("t.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("t.parquet", parquet_of(COLUMNS, row_group_size=1)),
    ]
)
def test_a_table_as_people_save_it(name, content):
    assert listed(name, content) == list(zip(PATHS, ROWS, strict=True))


@names_and_forms([("t.csv", 'a.jpg\n"sub/é, b.jpg"'), ("t.json", json.dumps(PATHS))])
def test_paths_alone_add_no_column(name, content):
    assert listed(name, content) == [(path, None) for path in PATHS]


def test_columns_with_no_name_or_the_same_one_are_named_for_their_places():
    assert listed("t.csv", "3,a.jpg") == [("a.jpg", {"column_1": "3", "column_2": "a.jpg"})]
    assert [*listed("t.csv", ",n,n,path\n0,1,2,a.jpg")[0][1]] == ["column_1", "n", "n_3", "path"]


def test_a_column_is_asked_for_only_where_several_could_be_it():
    table = "url,caption,file\nhttps://host/1,a photo,a.jpg"
    with pytest.raises(DfbnetError, match=r"more than one column; give --column.*'url', 'file'$"):
        listed("t.csv", table)
    assert listed("t.csv", table, "url")[0][0] == "https://host/1"
    with pytest.raises(DfbnetError, match=r"no column 'URL'.*'url', 'caption', 'file'"):
        listed("t.csv", table, "URL")
    write_files(Path("set"), {"9f3c": JPEG})
    assert listed("t.csv", "id,blob,kind\n1,9f3c,sub")[0][0] == "9f3c"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("t.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("t.csv", CSV.replace('"', ""), "line 3 .* 3 cells"),
        ("t.csv", 'id,path\n"1,a.jpg\n2,a.jpg', "check its quotes"),
        ("t.csv", f"Our photos,\n{CSV}", "one line of header"),
        ("t.csv", "id,kind\n1,cat", "no column of images"),
        ("t.json", json.dumps(ROWS)[:-2], "not valid JSON"),
        ("t.tsv", '"a dog\ta.jpg\n5"\ta.jpg\n"one\ta.jpg\ntwo"\ta.jpg', "joined several rows"),
        ("t.json", json.dumps(PATHS).encode("utf-16"), "not valid JSON|not UTF-8"),
        ("t.jsonl", '"a.jpg"\n{', "line 2"),
        ("t.parquet", b"words", "cannot be read as Parquet"),
        ("t.xlsx", b"PK\3\4", "save it as CSV"),
    ],
    ids=range(12),
)
def test_a_bad_table_is_explained(name, content, cause):
    with pytest.raises(DfbnetError, match=cause):
        listed(name, content)


def test_json_that_lists_nothing_is_skipped():
    assert listed("a.jpg.json", '{"title": "a.jpg"}') == []
    with pytest.raises(DfbnetError, match=r"holds no images.*JSON with no list"):
        shuffled_images("set/a.jpg.json")


def test_long_cells_short_bytes_and_nanoseconds_come_through():
    assert len(listed("t.csv", f"path,mask\na.jpg,{'1 ' * 10**5}")[0][1]["mask"]) == 2 * 10**5
    columns = {"path": [b"a.jpg"], "md5": [b"\xfe\x01"], "at": pa.array([1], pa.timestamp("ns"))}
    row = {"path": "a.jpg", "md5": "fe01", "at": "1970-01-01T00:00:00.000000001"}
    assert listed("t.parquet", parquet_of(columns | {"sound": [bytes(999)]})) == [("a.jpg", row)]


def test_a_first_line_that_names_any_file_is_no_header():
    write_files(Path("set"), {"9f3c": JPEG})
    assert [len(listed("t.csv", f"{first}\na.jpg")) for first in ("a.zip", "9f3c", "path")] == [
        2,
        2,
        1,
    ]


def test_images_inside_outrank_paths_and_other_bytes():
    images = [{"bytes": content, "path": "same.jpg"} for content in (None, JPEG, PNG)]
    images[0] = None
    columns = {"url": ["https://host/a.jpg"] * 3, "image": images, "sound": [b"RIFF"] * 3}
    write_files(Path("hub"), {"t.parquet": parquet_of(columns), "m.parquet": parquet_of(COLUMNS)})
    for source in ("hub/t.parquet", "hub", "hub/*"):
        found = {str(file): file.read_bytes() for file in shuffled_images(source)}
        assert found == {"hub/t.parquet/0000001": JPEG, "hub/t.parquet/0000002": PNG}


@pytest.mark.parametrize("source", ["hub", "hub/t.parquet"])
def test_one_of_two_columns_of_images(source):
    write_files(Path("hub"), {"t.parquet": parquet_of({"image": [JPEG], "mask": [PNG]})})
    with pytest.raises(DfbnetError, match="give --column with one of 'image', 'mask'"):
        shuffled_images(source)
    assert shuffled_images(WithColumn(source, "mask"))[0].read_bytes() == PNG


def test_hugging_faces_images_may_be_paths():
    table = parquet_of({"image": [{"bytes": None, "path": path} for path in PATHS]})
    assert [name for name, _ in listed("t.parquet", table)] == PATHS


def test_parquet_names_its_extra(monkeypatch):
    write_files(Path("set"), {"t.parquet": parquet_of({"image": [JPEG]})})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DfbnetError, match="needs the parquet extra"):
        shuffled_images("set")
    write_files(Path("set"), {"t.tar": tar_of({"0.jpg": JPEG})})
    assert len(shuffled_images("set")) == 3


@pytest.mark.parametrize(
    ("table", "truth"),
    [
        ("path,label\na.jpg,Class 2\nb.jpg,class 0", [2, 0]),
        ("path,label\na.jpg,2\nb.jpg,0", None),
        ("path,label,class_id,confidence\na.jpg,class 2,2,1\nb.jpg,class 0,0,1", None),
        ("path,label\na.jpg,class 2\nb.jpg,", "b.jpg has no label.*--no-labels"),
        ("path,label\na.jpg,class 2\nb.jpg,dog", "the label 'dog' matches no label"),
        ("path,label\na.jpg,class 2\na.jpg,class 0", "a.jpg has more than one label"),
    ],
    ids=["names", "numbers", "predictions", "missing", "unknown", "two"],
)
def test_a_tables_labels_are_true_classes_only_by_name(table, truth):
    write_files(Path("set"), {"b.jpg": JPEG, "t.csv": table.encode()})
    if isinstance(truth, str):
        with pytest.raises(DfbnetError, match=truth):
            labelled_images("set/t.csv", metadata_of(3, "top-probability"))
    else:
        _, found = labelled_images("set/t.csv", metadata_of(3, "top-probability"))
        assert (found if found is None else found.tolist()) == truth
