from functools import partial

import pytest
from colours import (
    STATED,
    GivenCosts,
    convolutional,
    draw_photos,
    fit_to_the_colours,
    normalised,
    save_program,
)

from dfbnet.engines.evaluation.costs import measure_costs
from dfbnet.engines.evaluation.timing import QUICK
from dfbnet.export import optimize
from dfbnet.export.optimizer import costs as cost_sources
from dfbnet.export.optimizer import pipeline, proof, training_budget
from dfbnet.export.optimizer.candidates.copies import Copies
from dfbnet.export.optimizer.candidates.small_networks import SmallNetworks
from helpers import save_images


@pytest.fixture(scope="session")
def photos():
    return draw_photos()


@pytest.fixture(scope="session")
def folder(photos, shared):
    return shared("colours", partial(save_images, photos))


@pytest.fixture(scope="session")
def network(photos):
    network = convolutional(depth=3, classes=3, seed=0)
    fit_to_the_colours(network[-1], network[:-1](normalised(photos)))
    return network


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Random weights, and other classes: only a fitted head can make a branch of it."""
    network = convolutional(depth=1, classes=7, seed=1)
    return save_program(network, tmp_path_factory.mktemp("networks") / "small.pt2")


@pytest.fixture(autouse=True)
def quick_timings(monkeypatch, shared_exports):
    for module in (cost_sources, proof):
        monkeypatch.setattr(module, "measure_costs", partial(measure_costs, effort=QUICK))
    # It starts processes. test_throughput.py has it.
    monkeypatch.setattr(pipeline, "time_a_job", lambda *_: None)
    # These networks are so quick that they would otherwise train as on a GPU.
    monkeypatch.setattr(training_budget, "_PATIENCE", 1)


@pytest.fixture
def costs(monkeypatch):
    given = GivenCosts()
    monkeypatch.setattr(pipeline, "BackendCosts", lambda *_: given)
    return given


@pytest.fixture
def only_small(monkeypatch):
    """Exporting the other bodies takes most of a search's time."""
    monkeypatch.setattr(pipeline, "KINDS", (SmallNetworks,))


@pytest.fixture
def small_and_copies(monkeypatch):
    monkeypatch.setattr(pipeline, "KINDS", (SmallNetworks, Copies))


@pytest.fixture
def run_job(network, folder, small, tmp_path):
    """`optimize` at a loose bound. Any argument can be changed."""
    job = {"model": network, "data": folder, "out": tmp_path / "b", "branch_from": small}
    return partial(optimize, **job, max_disagreement=0.1, **STATED)
