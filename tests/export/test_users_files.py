"""Writing a bundle deletes what dfbnet has recorded as its own, and nothing else."""

import os
import shutil
import subprocess
import sys

import pytest

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.ownership import RECORD, record_files
from dfbnet.export.staging import publish, staging_folder
from helpers import ROOT
from stored_images import write_files

# No two share a graph, and each has a certificate, and so is kept as the previous version.
FIRST, SECOND, THIRD = (
    ROOT / "tests/released" / name for name in ("a5c0561/fp32", "9629bfa/fp16", "a5c0561/int8")
)
USERS = (
    "checkpoint.202412311200.pt",
    "weights.202501150930.h5",
    "segment-1.0123456789ab.onnx",
    "engines/segment-1.0123456789ab.sm89.0123456789abcdef.plan",
    ".staging-photos/cat.jpg",
    ".staging-20241231/cat.jpg",
)
KILLED = """
import os, shutil, sys
from pathlib import Path
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.export.staging import publish, staging_folder

Bundle.write_manifest = lambda *_: os._exit(9)
with staging_folder(out := Path(sys.argv[2])) as folder:
    publish(Bundle.open(shutil.copytree(sys.argv[1], folder, dirs_exist_ok=True)), out)
"""


def write(source, out):
    with staging_folder(out) as folder:
        publish(Bundle.open(shutil.copytree(source, folder, dirs_exist_ok=True)), out)


def stored(*bundles):
    return {file.name for bundle in bundles for file in Bundle.open(bundle).manifest.files}


def found(out):
    names = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    return names - {"manifest.json", "previous.json", ".lock", RECORD}


@pytest.fixture
def out(tmp_path):
    """As an earlier release left it, with no record."""
    return shutil.copytree(FIRST, tmp_path / "out")


def test_old_versions_and_their_engines_go_and_the_users_files_stay(out):
    stem = next(out.glob("segment-1.*")).stem
    built = [f"engines/{stem}.sm89.{'0' * 16}.{end}" for end in ("plan", "plan.sha256", "kernels")]
    theirs = {*USERS, f"{stem}.onnx.bak", f"engines/{stem}.trtexec.plan"}
    write_files(out, dict.fromkeys([*built, *theirs], b"content"))
    write(SECOND, out)
    assert found(out) == {*stored(FIRST, SECOND), *built, *theirs}
    write(THIRD, out)
    assert found(out) == stored(SECOND, THIRD) | theirs


def test_a_version_that_calibrating_displaced_is_still_cleared(out):
    write(SECOND, out)
    (out / RECORD).unlink()
    Bundle.open(out).set_defaults((0.5, 0.0), None)
    write(THIRD, out)
    assert found(out) == stored(SECOND, THIRD)


def test_what_a_killed_export_left_is_cleared(out):
    killed = subprocess.run([sys.executable, "-c", KILLED, SECOND, out], check=False)
    (left,) = out.glob(".staging-*")
    assert (killed.returncode, stored(out)) == (9, stored(FIRST))
    assert found(out) > stored(FIRST, SECOND)
    backup = shutil.copytree(left, out / f"{left.name}.backup")
    write(THIRD, out)
    assert [*out.glob(".staging-*")] == [backup]
    shutil.rmtree(backup)
    assert found(out) == stored(FIRST, THIRD)


def test_a_record_that_is_damaged_or_points_outside_deletes_nothing(out):
    (outside := out.parent / "outside").touch()
    record_files(out, ["../outside", os.fspath(outside)])
    write(SECOND, out)
    (out / RECORD).write_text('{"files": [1')
    write(THIRD, out)
    assert outside.exists()
    assert found(out) == stored(SECOND, THIRD)
