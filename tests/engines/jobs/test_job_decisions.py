"""A job's rows for a filter, and for a confidence cut."""

import json

import numpy as np
import pytest

from helpers import add_cuts, assert_filtered, certify_by_hand
from stored_images import classify, read_rows


def rows_of(out):
    rows = [*read_rows(out).values()]
    for row in rows if out.endswith(".csv") else ():
        for name in {"exit", "confidence", "band", "outputs"} & row.keys():
            row[name] = json.loads(row[name] or "null")
        for name in {"kept", "accepted"} & row.keys():
            row[name] = {"True": True, "False": False, "": None}[row[name]]
    return rows


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_filters_rows_have_its_outputs_unless_they_left_early(job, images, filtering, out):
    (images / "bad.png").write_text("words")
    summary = job("images", out=out, folder=filtering.bundle, thresholds=None, audit_rate=0.5)
    *rows, bad = rows_of(out)
    assert_filtered(rows, filtering)
    assert {row["exit"] for row in rows} == {1, 2, 3}
    assert (bad["kept"], bad["outputs"]) == (None, None)
    assert summary.classes["kept"] == sum(row["kept"] for row in rows) > 0


def test_an_audit_that_only_measures_leaves_a_filters_row_as_it_was(job, images, filtering):
    for rate in (0, 1):
        job(
            "images", out=f"{rate}.jsonl", folder=filtering.bundle, thresholds=None, audit_rate=rate
        )
    for plain, audited in zip(rows_of("0.jsonl"), rows_of("1.jsonl"), strict=True):
        assert audited["confidence"] == pytest.approx(plain["confidence"], abs=1e-4)
        assert (audited["kept"], audited["exit"]) == (plain["kept"], plain["exit"])


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.parquet"])
def test_rows_say_whether_they_are_accepted(job, images, own_bundle, scores, out):
    tops = scores[0].max(axis=1)
    add_cuts(own_bundle, *(cuts := np.quantile(tops, [0.3, 0.7]).tolist()))
    summary = job("images", out=out, folder=own_bundle, thresholds=(0, 0, 0))
    bands = (tops[:, None] > cuts).sum(axis=1).tolist()
    assert [(r["accepted"], r["band"]) for r in rows_of(out)] == [(n > 0, n) for n in bands]
    assert f"Accepted: {np.count_nonzero(bands)}." in str(summary)


@pytest.mark.slow
def test_a_job_keeps_its_recall_although_the_certificate_is_wrong(filtering, files, images):
    for copy in range(1, 20):
        for name, content in files.items():
            (images / f"x{copy:02}-{name}").write_bytes(content)
    certify_by_hand(filtering.bundle, (0.002, 0.002, 0.0), bound=0.5, min_recall=0.8)
    summary = classify("images", "--bundle", filtering.bundle, "--out", "out.jsonl")
    rows = rows_of("out.jsonl")
    for start in range(0, len(rows), len(files)):
        assert_filtered(rows[start : start + len(files)], filtering)
    assert summary["bound"]["recall_at_least"]["kept"] >= 0.8
    assert sum(row["kept"] for row in rows) >= 0.75 * 20 * filtering.kept.sum()
    assert summary["changed"]["found"] > 0
