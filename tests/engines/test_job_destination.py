"""A job clears away its own unfinished output, and nothing else."""

import subprocess
import sys

from dfbnet.engines.jobs.destination import Destination

KILLED = """
import os, sys
from dfbnet.engines.jobs.destination import Destination

Destination(sys.argv[1]).publish(lambda path: os._exit(path.write_text("half")))
"""


def test_what_a_killed_job_left_goes_with_the_next_run_of_that_job(tmp_path):
    (theirs := tmp_path / ".a.csv.partial").write_text("mine")
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "a.csv"], check=False)
    (left,) = tmp_path.glob("*/output")
    Destination(str(tmp_path / "b.csv")).publish(lambda path: path.write_text("b"))
    assert left.read_text() == "half"
    Destination(str(tmp_path / "a.csv")).publish(lambda path: path.write_text("a"))
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {"a.csv": "a", "b.csv": "b", theirs.name: "mine"}
