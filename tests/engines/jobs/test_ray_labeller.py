"""How a job is laid out on a Ray cluster. `test_job_command.py` takes a node from one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.jobs.labeller import LabelSettings
from dfbnet.engines.jobs.ray_labeller import RayLabeller
from stored_images import read_rows, write_files
from support.local_ray import local_ray

pytestmark = pytest.mark.slow


@pytest.fixture
def plan_for(own_bundle, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **_: None)
    for name in ("put", "get"):
        monkeypatch.setattr(ray, name, lambda content: content)

    def plan(*nodes, device=None):
        lost = {"Alive": False, "Resources": {"CPU": 1, "GPU": 8}}
        alive = [{"Alive": True, "Resources": node} for node in nodes]
        monkeypatch.setattr(ray, "nodes", lambda: [lost, *alive])
        options, settings = {"device": device, "threads": None}, LabelSettings(5, 0, None, False)
        return RayLabeller(Bundle.open(own_bundle), options, settings)._plan()

    return plan


def test_each_gpu_gets_an_actor_and_its_share_of_the_cores(plan_for):
    nodes = {"CPU": 8}, {"CPU": 48, "GPU": 4}, {"CPU": 16, "GPU": 1}
    count, resources, (_, options, settings) = plan_for(*nodes)
    assert (count, resources["num_gpus"], options["device"], settings.cores) == (5, 1, 0, 12)
    count, resources, (_, options, _) = plan_for({}, *nodes, device="cpu")
    assert (count, resources, options["threads"]) == (9, {"num_gpus": 0, "num_cpus": 8}, 8)


def test_a_node_without_the_bundle_gets_a_whole_copy(plan_for, own_bundle):
    *_, (shipped, _, _) = plan_for({"CPU": 1})
    assert shipped.on_this_node() == own_bundle
    manifest = Bundle.open(own_bundle.rename(Path(f"{own_bundle}-elsewhere"))).manifest
    assert Bundle.open(shipped.on_this_node()).manifest == manifest


# The cluster only declares its GPU, so the actor that Ray gives it to computes on the CPU.
WITH_A_DECLARED_GPU = """
import ray
from dfbnet.cli import main
from dfbnet.engines.jobs.ray_labeller import RayLabeller

def on_the_cpu(labeller, plan=RayLabeller._plan):
    count, resources, (bundle, options, settings) = plan(labeller)
    assert resources["num_gpus"] == 1
    return count, resources, (bundle, options | {"device": "cpu"}, settings)

RayLabeller._plan = on_the_cpu
ray.init("local", num_cpus=1, num_gpus=1, object_store_memory=2**28, include_dashboard=False)
main()
"""


def test_on_a_cluster_with_a_gpu_every_file_is_labelled_except_under_a_bad_checksum(
    bundle, files, images, rejected
):
    write_files(images, {"a.tgz": rejected[1], "b.tgz": rejected[0]})
    job = ("classify", images, "--bundle", bundle, "--ray", "--out", "out.jsonl")
    with local_ray() as environment:
        done = subprocess.run(
            [sys.executable, "-c", WITH_A_DECLARED_GPU, *job],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
    assert f"error: 1 of {len(files) + 71} files failed" in done.stderr
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert [(name, bool(row["error"])) for name, row in read_rows("out.jsonl").items()] == [
        *((f"images/{name}", False) for name in files),
        ("images/a.tgz", True),
        *((f"images/b.tgz/{number:02}.png", False) for number in range(70)),
    ]
