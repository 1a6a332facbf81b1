"""Ray Serve, and what the container images install."""

import json
import os
import subprocess
import sys
import tempfile
import tomllib

from helpers import ROOT, encode


def test_ray_serves_on_while_it_replaces_a_killed_replica(bundle, pixels, scores, tmp_path):
    (tmp_path / "image.png").write_bytes(encode(pixels[0]))
    # Without this file Ray asks the cloud providers' metadata addresses where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    # A short path, since Ray puts its sockets there.
    with tempfile.TemporaryDirectory() as scratch:
        local = {"HOME": str(tmp_path), "RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0"}
        # Despite its name, this keeps Ray on loopback on every system.
        local["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        command = [
            sys.executable,
            ROOT / "tests/server/ray_cluster.py",
            bundle,
            tmp_path / "image.png",
        ]
        command.append(report := tmp_path / "report.json")
        done = subprocess.run(
            command,
            env=os.environ | local,
            capture_output=True,
            text=True,
            timeout=500,
            check=False,
        )
    assert done.returncode == 0, done.stderr
    seen, label = json.loads(report.read_text()), f"class {scores[0, 0].argmax()}"
    assert (seen["replicas"], seen["before"]) == (2, {label: 50})
    # Only a request that the replica held as it died may fail, and there are four clients.
    assert seen["after"].pop("failed", 0) <= 4
    assert list(seen["after"]) == [label]


def test_the_images_install_the_versions_that_the_project_asks_for():
    lines = (ROOT / "docker/requirements.txt").read_text().splitlines()
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {line for line in lines if not line.startswith("#")} < set(wanted)
