import gc
import os
import shutil

import numpy as np
import pytest
from hypothesis import settings

import standin
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.export.exporter import export_bundle
from dfbnet.models.synthetic import synthetic_pixels, untrained_checkpoint
from dfbnet.server.audit import savings
from helpers import MAX_BATCH, PREPROCESSING, TINY, reference_scores
from merging import BATCH, LARGE_SECONDS
from standin.clock import CardClock

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def forbid_skip_in_ci(report):
    """CI has all but a GPU, so any other skip would hide tests, such as the stand-in's."""
    if os.environ.get("CI") and report.skipped and "GPU" not in report.longrepr[-1]:
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip_in_ci((yield))


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("DFBNET_")]:
            patch.delenv(name)
        patch.setenv("DFBNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def checkpoint():
    return untrained_checkpoint(TINY, PREPROCESSING, classes=6)


@pytest.fixture(scope="session")
def checkpoint_file(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "tiny.safetensors"
    checkpoint.save(path)
    return path


@pytest.fixture(scope="session")
def bundle_in(checkpoint_file, tmp_path_factory, private_environment):
    def export(precision):
        out = tmp_path_factory.mktemp(precision)
        name = f"tiny-{precision}"
        export_bundle(checkpoint_file, out, precision, max_batch=MAX_BATCH, name=name, device="cpu")
        return out

    return {precision: export(precision) for precision in ("fp32", "fp16")}


@pytest.fixture(scope="session")
def bundle(bundle_in):
    return bundle_in["fp32"]


@pytest.fixture
def own_bundle(bundle, tmp_path):
    """A copy that a test may change, with no engines built."""
    return shutil.copytree(bundle, tmp_path / "bundle", ignore=shutil.ignore_patterns("engines"))


@pytest.fixture(scope="session")
def pixels():
    return list(synthetic_pixels(60, PREPROCESSING, seed=99).numpy())


@pytest.fixture(scope="session")
def scores(checkpoint, pixels):
    return reference_scores(checkpoint.network, pixels)


@pytest.fixture(params=standin.DRIVER_LIBRARIES)
def driver_library(request):
    return request.param


@pytest.fixture
def unchecked_gpu(monkeypatch, driver_library):
    return standin.install(monkeypatch, driver_library)


@pytest.fixture
def stand_in(monkeypatch):
    """Installs the stand-in. The test fails if it broke a rule or left anything behind."""
    installed = []

    def install(driver_library):
        installed.append(standin.install(monkeypatch, driver_library))
        return installed[-1]

    yield install
    for gpu in installed:
        if gpu.leaks():
            gc.collect()
        assert gpu.violations == []
        assert gpu.leaks() == []


@pytest.fixture
def gpu(stand_in, driver_library):
    return stand_in(driver_library)


@pytest.fixture
def card_clock(stand_in, monkeypatch):
    """A card on which a bundle's graphs cost what those of the large simulation do."""
    seconds = {f"segment-{n}": full / BATCH for n, full in enumerate(LARGE_SECONDS, 1)}
    seconds["main"] = seconds["segment-3"]
    return CardClock(stand_in("cuda-bindings"), monkeypatch, seconds)


@pytest.fixture
def known_costs(monkeypatch):
    """A server then times nothing as it loads, so only requests go through its chain."""
    costs = Costs(np.array([0.2, 0.4, 1.1, 1.1]), 1)
    monkeypatch.setattr(savings, "measure_costs", lambda *_: costs)
