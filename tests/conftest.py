"""Fixtures for all tests. Those that need torch import it themselves, as it takes seconds."""

import gc
import itertools
import os
import random
import shutil
import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

import standin
from dfbnet.engines.bundle.files import cache_folder
from dfbnet.engines.evaluation import savings
from dfbnet.engines.evaluation.costs import Costs
from standin.clock import GpuClock

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has one core, and torch's idle threads would spin on the other's.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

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


def pytest_collection_finish():
    # Else every collection, of which reloads and exports make many, walks all of torch.
    gc.freeze()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all the workers of pytest-xdist."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "shared"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("DFBNET_")]:
            patch.delenv(name)
        patch.setenv("DFBNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def private_budgets(private_environment):
    """Each test starts with new error budgets, and with the same dice for their audits."""
    shutil.rmtree(cache_folder() / "budgets", ignore_errors=True)
    random.seed(0)


@pytest.fixture
def even_draws(monkeypatch):
    """Audits' draws with no unlucky streak: the golden ratio's multiples, which spread evenly.

    For a test of what audits are only likely to do, such as keep a 95% bound. A seed is not
    enough, since threads decide which image meets which draw.
    """
    numbers = itertools.count(1)
    monkeypatch.setattr(random, "random", lambda: next(numbers) * (5**0.5 - 1) / 2 % 1)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """The `torch` back end sets the threads of its whole process, which would slow later tests."""
    yield
    if "PYTEST_XDIST_WORKER" in os.environ and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared(shared_folder, private_environment):
    """`shared(name, fill)` is a folder that `fill` has filled, once for the whole run."""

    def folder_of(name, fill):
        folder, done = shared_folder / name, shared_folder / f"{name}.done"
        with FileLock(shared_folder / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def tiny_model(shared):
    return shared("tiny", lambda folder: import_module("networks").write_tiny_model(folder))


@pytest.fixture(scope="session")
def checkpoint_file(tiny_model):
    return tiny_model / "tiny.safetensors"


@pytest.fixture(scope="session")
def smallest_checkpoint_file(tiny_model):
    """With no branches, for an export whose graphs do not matter."""
    return tiny_model / "smallest.safetensors"


@pytest.fixture(scope="session")
def checkpoint(checkpoint_file):
    from dfbnet.models.checkpoint import Checkpoint

    return Checkpoint.load(checkpoint_file)


@pytest.fixture(scope="session")
def bundle_in(checkpoint_file, shared, tmp_path_factory):
    class ByPrecision(dict):
        def __missing__(self, precision):
            def export(out):
                import_module("networks").export_tiny_model(checkpoint_file, out, precision)

            # A copy for each process, whose stand-in knows only the engines that it built itself.
            own = tmp_path_factory.mktemp(precision)
            self[precision] = shutil.copytree(shared(precision, export), own, dirs_exist_ok=True)
            return own

    return ByPrecision()


@pytest.fixture(scope="session")
def bundle(bundle_in):
    return bundle_in["fp32"]


@pytest.fixture
def own_bundle(bundle, tmp_path):
    """A copy that a test may change, with no engines built."""
    return shutil.copytree(bundle, tmp_path / "bundle", ignore=shutil.ignore_patterns("engines"))


@pytest.fixture
def tagger(checkpoint_file, shared, tmp_path):
    """A `bundle` with many labels; and, by exit and image, its `scores` and what is `raised`."""
    made = shared(
        "tagger", lambda out: import_module("networks").export_tagger(checkpoint_file, out)
    )
    bundle = shutil.copytree(made / "bundle", tmp_path / "tagger")
    return SimpleNamespace(bundle=bundle, **np.load(made / "reference.npz"))


@pytest.fixture(scope="session")
def filter_folder(checkpoint_file, shared):
    return shared(
        "filter", lambda out: import_module("networks").export_filter(checkpoint_file, out)
    )


@pytest.fixture
def filtering(filter_folder, tmp_path):
    """A filter's `bundle`; and, for each image, the model's `outputs` and whether it is `kept`."""
    bundle = shutil.copytree(filter_folder / "bundle", tmp_path / "filter")
    return SimpleNamespace(bundle=bundle, **np.load(filter_folder / "reference.npz"))


@pytest.fixture(scope="session")
def pixels(tiny_model):
    return list(np.load(tiny_model / "pixels.npy"))


@pytest.fixture(scope="session")
def scores(tiny_model):
    return np.load(tiny_model / "scores.npy")


@pytest.fixture(scope="session")
def hard(pixels, scores):
    """The `pixels` that exit 1 is surest of and answers differently, and the model's `class_id`."""
    early, _, full = scores.argmax(axis=2)
    image = (scores[0].max(axis=1) * (early != full)).argmax()
    return SimpleNamespace(pixels=pixels[image], class_id=full[image])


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
def gpu_clock(stand_in, monkeypatch):
    """A GPU on which a bundle's graphs cost what those of the large simulation do."""
    from scheduler_simulation import BATCH, LARGE_SECONDS

    seconds = {f"segment-{n}": full / BATCH for n, full in enumerate(LARGE_SECONDS, 1)}
    seconds["main"] = seconds["segment-3"]
    return GpuClock(stand_in("cuda-bindings"), monkeypatch, seconds)


@pytest.fixture
def known_costs(monkeypatch):
    """A server then times nothing as it loads, so only requests go through its chain."""
    costs = Costs(np.array([0.2, 0.4, 1.1, 1.1]), 1)
    monkeypatch.setattr(savings, "measure_costs", lambda *_: costs)
