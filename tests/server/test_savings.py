"""The savings that a server shows, against the time that a GPU really spends."""

import pytest

from dfbnet.engines.evaluation import savings
from dfbnet.engines.model import Model
from helpers import encode, forcing

WARNING = "more than the full model alone would"


@pytest.fixture
def serve(gpu_clock, bundle, pixels, monkeypatch, in_process):
    """The GPU's seconds for some traffic, and the share that the server says it saved."""
    monkeypatch.setattr(savings, "_WINDOW", 32)
    files = [("file", encode(image)) for image in pixels[:32]]

    async def scenario(client):
        started = gpu_clock()
        for _ in range(3):
            await client.post("/classify/batch", files=files)
        return gpu_clock() - started, (await client.get("/model")).json()["compute_saved"]

    def serve(audit_rate=0, **options):
        model = Model.load(bundle, backend="torch", **options)
        return in_process(model, scenario, audit_rate=audit_rate)

    return serve


@pytest.mark.parametrize(
    ("thresholds", "audit_rate", "pays"),
    [
        (forcing(0), 0, True),
        ((0.4, 0.4, 0), 0, True),
        ((1, 1, 0), 0, False),
        (forcing(0), 1, False),
    ],
)
def test_the_savings_are_those_against_main_only(serve, thresholds, audit_rate, pays, caplog):
    plain_seconds, nothing = serve(main_only=True)
    seconds, saved = serve(audit_rate, thresholds=thresholds)
    assert (nothing, saved) == (0, pytest.approx(1 - seconds / plain_seconds, abs=0.03))
    assert (saved > 0, caplog.text.count(WARNING)) == (pays, not pays)


def test_a_reload_of_the_same_graphs_is_not_timed_again(own_bundle, monkeypatch, in_process):
    async def scenario(client):
        monkeypatch.setattr(savings, "measure_costs", None)
        await client.host.reload()
        return client.host.reloads["ok"]

    assert in_process(Model.load(own_bundle), scenario) == 1
