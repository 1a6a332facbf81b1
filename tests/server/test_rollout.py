"""Versions of a bundle, the way back, and what a reload puts live."""

import re
import shutil

import pytest

from dfbnet.engines.bundle.bundle import Bundle, roll_back
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import BundleError
from dfbnet.engines.model import Model
from helpers import PREPROCESSING, ROOT, certify_by_hand, edit_manifest, encode, run

CERTIFIED = (0.4, 1.0, 0.0)


@pytest.fixture
def export(checkpoint_file, own_bundle, shared):
    """Makes `own_bundle` what an export over it in fp16 leaves, which is another version."""
    certify_by_hand(own_bundle, CERTIFIED)

    def export_over_a_copy(folder):
        from dfbnet.export.exporter import export_bundle

        shutil.copytree(own_bundle, folder, dirs_exist_ok=True)
        export_bundle(checkpoint_file, folder, "fp16", max_batch=2, name="tiny-fp32", device="cpu")

    exported = shared("exported-over", export_over_a_copy)

    def replace():
        shutil.rmtree(own_bundle)
        shutil.copytree(exported, own_bundle)

    return replace


@pytest.fixture
def copy_in(export, own_bundle, checkpoint):
    """As if that export had been made in an empty folder, and then copied over `own_bundle`."""

    def replace():
        export()
        edit_manifest(own_bundle, certificate=None, thresholds=checkpoint.description.thresholds)

    return replace


@pytest.mark.slow
def test_one_command_returns_to_the_version_before_a_rollout(own_bundle, export):
    before = Bundle.open(own_bundle).manifest
    export()
    Bundle.open(own_bundle).set_defaults((0.5, 0.5, 0.0), None)
    new = Bundle.open(own_bundle).manifest
    assert f"{before.version}, which is certified" in run("dfbnet", "rollback", own_bundle).stdout
    assert Bundle.open(own_bundle).manifest == before
    assert roll_back(own_bundle) == new == Bundle.open(own_bundle).manifest


def test_a_rollback_that_cannot_work_changes_nothing(own_bundle, bundle):
    with pytest.raises(BundleError, match="not a bundle with a previous version"):
        roll_back(bundle)
    certify_by_hand(own_bundle, CERTIFIED)
    current = (own_bundle / "manifest.json").read_text()
    next(own_bundle.glob("probes.*")).unlink()
    with pytest.raises(BundleError, match="is missing"):
        roll_back(own_bundle)
    assert Manifest.model_validate_json(current).thresholds == CERTIFIED
    assert (own_bundle / "manifest.json").read_text() == current


@pytest.mark.slow
def test_a_reload_that_loses_the_certificate_closes_the_exits(
    own_bundle, copy_in, pixels, caplog, in_process
):
    async def scenario(client):
        async def reloaded():
            await client.host.reload()
            reply = await client.post("/classify", content=encode(pixels[0]))
            described = (await client.get("/model")).json()
            assert reply.headers["x-model-version"] == described["version"]
            return described["precision"], reply.json()["thresholds"], described["exits_held"]

        copy_in()
        assert await reloaded() == await reloaded() == ("fp16", [1, 1, 0], True)
        assert "served with its exits closed" in caplog.text
        # As `calibrate --speedup` does: someone chose these.
        Bundle.open(own_bundle).set_defaults((0.5, 0.5, 0.0), None)
        assert await reloaded() == ("fp16", [0.5, 0.5, 0], False)
        roll_back(own_bundle)
        assert await reloaded() == ("fp32", [*CERTIFIED], False)

    in_process(Model.load(own_bundle, device="cpu"), scenario, device="cpu")


def test_thresholds_whose_certificate_fails_here_are_held_too(own_bundle, known_costs, in_process):
    async def scenario(client):
        preprocessing = PREPROCESSING.model_dump() | {"interpolation": "nearest"}
        edit_manifest(own_bundle, preprocessing=preprocessing)
        await client.host.reload()
        return (await client.get("/model")).json()

    # This kind has no error budget to stand behind it.
    certify_by_hand(own_bundle, CERTIFIED, risk="accuracy_loss")
    described = in_process(Model.load(own_bundle), scenario)
    assert (described["thresholds"], described["exits_held"]) == ([1, 1, 0], True)


@pytest.mark.slow
def test_a_flag_lets_an_uncertified_export_go_live(own_bundle, copy_in, checkpoint, in_process):
    async def scenario(client):
        copy_in()
        await client.host.reload()
        return (await client.get("/model")).json()["thresholds"]

    live = in_process(Model.load(own_bundle), scenario, allow_uncertified=True)
    assert tuple(live) == checkpoint.description.thresholds != (1, 1, 0)


def test_the_alert_rules_name_only_metrics_that_exist(bundle, pixels, in_process):
    async def scenario(client):
        await client.post("/classify", content=encode(pixels[0]))
        return (await client.get("/metrics")).text

    offered = set(re.findall(r"# TYPE (\w+)", in_process(Model.load(bundle), scenario)))
    used = set(re.findall(r"\bdfbnet_\w+", (ROOT / "deploy/alerts.yaml").read_text()))
    assert len(used) > 5
    assert used <= offered
