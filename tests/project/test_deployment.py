"""Ray Serve, and what the container images install."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import metadata

import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tritonclient.grpc import InferenceServerClient

from dfbnet.engines import DfbnetError
from dfbnet.server.listening import free_port
from helpers import ROOT, encode, run, save_images, serving
from support.local_ray import local_ray


@pytest.mark.slow
def test_ray_serves_on_while_it_replaces_a_killed_replica(bundle, pixels, scores, tmp_path):
    (tmp_path / "image.png").write_bytes(encode(pixels[0]))
    with local_ray() as local:
        # By default Ray kills a proxy that takes 5 s to start, as it does on a busy machine.
        for check in ("READY", "HEALTH"):
            local[f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S"] = "60"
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
    assert seen["without_a_key"] == [401]
    # Only a request that the replica held as it died may fail, and there are four clients.
    assert seen["after"].pop("failed", 0) <= 4
    assert list(seen["after"]) == [label]


def test_ray_serves_with_no_key_only_if_it_is_told_to(monkeypatch):
    from dfbnet.server.ray_serve import application

    with pytest.raises(DfbnetError, match="allow_unauthenticated=true"):
        application({"bundles": "unused"})
    application({"bundles": "unused", "allow_unauthenticated": "true"})
    monkeypatch.setenv("DFBNET_API_KEY", "\n")
    with pytest.raises(DfbnetError, match="--api-key"):
        application({"bundles": "unused", "allow_unauthenticated": "true"})


def requirements(name="requirements.txt"):
    lines = (ROOT / "docker" / name).read_text().splitlines()
    return {line for line in lines if not line.startswith("#")}


def test_the_images_install_the_versions_that_the_project_asks_for():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = set(project["optional-dependencies"]["grpc"])
    assert extra <= requirements() <= {*project["dependencies"], *extra}


def test_the_gpu_image_installs_the_projects_cuda_libraries():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (line.partition(";")[0] for line in project["dependencies"])
    wanted = {line for line in lines if line.startswith(("cuda-", "nvidia-"))}
    assert requirements("requirements-gpu.txt") == wanted
    assert "-r /opt/dfbnet/requirements-gpu.txt" in (ROOT / "docker/gpu.Dockerfile").read_text()


def distributions_needed_by(lines):
    """With everything that those need in turn, as pip would install them here."""
    found, pending = set(), list(map(Requirement, lines))
    while pending:
        wanted = pending.pop()
        if (key := (canonicalize_name(wanted.name), *wanted.extras)) not in found:
            found.add(key)
            for need in map(Requirement, metadata.requires(wanted.name) or ()):
                extras = ("", *wanted.extras)
                if not need.marker or any(need.marker.evaluate({"extra": e}) for e in extras):
                    pending.append(need)
    return {name for name, *_ in found}


# As if these were not installed. None in sys.modules would not do, as SciPy reads that.
HIDING = """
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name in {absent} else find(name, *more)
"""


@pytest.mark.slow
def test_what_the_images_install_is_enough_to_serve_and_calibrate(
    own_bundle, pixels, tmp_path, monkeypatch
):
    owners = metadata.packages_distributions()
    present = distributions_needed_by([*requirements(), *owners["onnxruntime"]]) | {"dfbnet"}
    absent = [
        module
        for module, names in owners.items()
        if not present.intersection(map(canonicalize_name, names))
    ]
    assert {"torch", "matplotlib", "onnx"} <= set(absent)
    (tmp_path / "sitecustomize.py").write_text(HIDING.format(absent=absent))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    port = free_port("127.0.0.1", 0)
    with (
        serving(own_bundle, "--device", "cpu", "--grpc-port", port) as client,
        InferenceServerClient(f"127.0.0.1:{port}") as triton,
    ):
        assert triton.is_server_ready()
        assert client.post("/classify", files={"file": encode(pixels[0])}).status_code == 200
        assert client.get("/metrics").status_code == 200
    (images := tmp_path / "images").mkdir()
    options = (own_bundle, "--data", save_images(pixels, images), "--device", "cpu")
    assert "Certified" in run("dfbnet", "calibrate", *options, "--max-disagreement", 0.95).stdout
    assert "use the full install" in run("export-engines", "--out", tmp_path / "b", status=1).stderr


def test_the_kubernetes_manifest_fits_its_schema():
    documents = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
    assert [item["kind"] for item in documents] == ["Deployment", "Service"]
    for document in documents:
        kubernetes_validate.validate(document, "1.35", strict=True)


def test_the_learner_has_its_own_pod_and_shares_the_servers_folders():
    def read(name):
        return list(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))

    def claims(pod):
        """By where they are mounted, if they can be written."""
        named = {item["name"]: item.get("persistentVolumeClaim") for item in pod["volumes"]}
        return {
            mount["mountPath"]: claim["claimName"]
            for mount in pod["containers"][0]["volumeMounts"]
            if (claim := named[mount["name"]]) and not (mount | claim).get("readOnly")
        }

    (learner,), (overlay,) = read("learner.yaml"), read("kustomization.yaml")
    kubernetes_validate.validate(learner, "1.35", strict=True)
    _, service = read("kubernetes.yaml")
    assert service["spec"]["selector"] != learner["spec"]["template"]["metadata"]["labels"]
    patch = yaml.safe_load(overlay["patches"][0]["patch"])
    server, learner = (item["spec"]["template"]["spec"] for item in (patch, learner))
    *_, bundle, _, sample = learner["containers"][0]["args"]
    assert claims(server) == claims(learner) == {bundle: "dfbnet-bundle", sample: "dfbnet-sample"}
    environment = {item["name"]: item["value"] for item in server["containers"][0]["env"]}
    assert environment == {"DFBNET_LEARN": sample, "DFBNET_EXTERNAL_LEARNER": "1"}


def test_a_kubernetes_rollout_outlasts_a_start_and_needs_no_spare_gpu():
    spec = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]
    pod = spec["template"]["spec"]
    probe = pod["containers"][0]["startupProbe"]
    start = probe["periodSeconds"] * probe["failureThreshold"]
    assert spec["progressDeadlineSeconds"] > pod["terminationGracePeriodSeconds"] + start
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
