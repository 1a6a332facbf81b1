"""`classify --out`: its rows and its summary."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from helpers import add_flag, reference_answer
from stored_images import read_rows, tar_of, write_files

MIXED = (0.45, 0.4, 0.5)


@pytest.mark.parametrize("out", ["a.csv", "a.jsonl", "new/a.parquet"])
def test_rows_are_what_the_rule_gives(job, images, scores, out):
    (images / "bad.jpg").write_text("words")
    summary = job("images", out=out)
    rows = read_rows(out)
    assert list(rows) == sorted(rows)
    bad = rows.pop("images/bad.jpg")
    assert bad["error"].startswith("not an image") and not bad["label"]
    for row, own in zip(rows.values(), scores.swapaxes(0, 1), strict=True):
        number, fused, expected = reference_answer(own, MIXED)
        assert (int(row["exit"]), str(row["fused"])) == (number, str(fused))
        assert (row["label"], row["version"]) == (f"class {expected.argmax()}", summary.version)
        assert float(row["confidence"]) == pytest.approx(expected.max(), abs=1e-3)
        top = json.loads(row["top"]) if out.endswith("csv") else row["top"]
        assert [item["class_id"] for item in top] == np.argsort(-expected)[:2].tolist()
        assert not row["error"]
    assert summary.classes == Counter(row["label"] for row in rows.values())
    assert (summary.rows, summary.failed) == (len(rows) + 1, 1)


@pytest.mark.parametrize("out", ["a.jsonl", "a.parquet"])
def test_a_tagger_has_its_tags(job, images, tagger, out):
    summary = job("images", out=out, folder=tagger.bundle, thresholds="1,1,0")
    found = [{tag["class_id"] for tag in row["tags"]} for row in read_rows(out).values()]
    assert found == [set(np.flatnonzero(row)) for row in tagger.raised[2]]
    assert sum(summary.tags.values()) == tagger.raised[2].sum()


def test_every_file_has_a_row_or_is_counted(job, files):
    image = files["00.png"]
    loose = {"no suffix": image, "notes.txt": b"", "README": b"words", ".hidden.png": image}
    shards = {"a.tar": tar_of({"0.png": image, "0.cls": b"1", "1.jpg": b""}), "b.tar": b"junk"}
    write_files(Path("in"), loose | shards)
    Path("list.txt").write_text("in/no suffix\ngone.png\nin\ngone.png")
    summary = job("in", "list.txt")
    assert {name: bool(row["error"]) for name, row in read_rows("out.jsonl").items()} == {
        "gone.png": True,
        "in/a.tar/0.png": False,
        "in/a.tar/1.jpg": True,
        "in/b.tar": True,
        "in/no suffix": False,
    }
    assert summary.skipped.counts == {"not an image": 3, "hidden": 1, "a folder": 1}
    assert "1 (hidden, such as in/.hidden.png)" in str(summary)


def test_names_stay_text(job, files):
    names = [
        "=1+1.png",
        '@a,"b".png',
        "two\nlines.png",
        "1\u202fPM é.png",
        os.fsdecode(b"\xe9.png"),
    ]
    write_files(Path(), dict.fromkeys(names, files["00.png"]))
    for out in ("a.csv", "a.jsonl", "a.parquet"):
        job(".", out=out)
    exact = {*names[:-1], r"\xe9.png"}
    assert set(read_rows("a.jsonl")) == set(read_rows("a.parquet")) == exact
    in_csv = {"'=1+1.png", '\'@a,"b".png', r"two\nlines.png", names[3], r"\xe9.png"}
    assert set(read_rows("a.csv")) == in_csv


def test_audits_find_the_changed_answers_and_are_paid_for(job, images, scores, own_bundle):
    early, _, full = scores
    changed = int((early.argmax(1) != full.argmax(1)).sum())
    summary = job("images", thresholds="0,0,0", audit_rate=1)
    assert (summary.changed.found, summary.changed.audited) == (changed, len(full))
    assert summary.changed.interval == pytest.approx(binomtest(changed, len(full)).proportion_ci())
    # By `known_costs`, the first exit costs 0.2 of the full model, and the last 1.1.
    assert summary.compute_saved == pytest.approx(-0.1)
    summary = job("images", out="b.csv", thresholds="0,0,0")
    assert (summary.compute_saved, summary.changed) == (pytest.approx(0.8), None)

    add_flag(own_bundle, 0, above := float(np.median(full[:, 0])))
    lost = int(((full[:, 0] > above) & ~(early[:, 0] > above)).sum())
    summary = job("images", out="c.csv", folder=own_bundle, thresholds="0,0,0", audit_rate=1)
    assert summary.changed.lost_a_flag == lost > 0
