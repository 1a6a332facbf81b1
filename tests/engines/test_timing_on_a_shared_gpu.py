"""Timing beside a busy server, on a simulated clock. The GPU runs two processes in time slices."""

from contextlib import nullcontext
from functools import partial
from random import Random
from types import SimpleNamespace

import pytest

from dfbnet.engines.evaluation.costs import measure_costs
from dfbnet.engines.evaluation.timing import Effort, Load
from dfbnet.engines.runtime.probes import Probes
from dfbnet.export.optimizer import costs

# It runs each load as often as a round ever does.
EVERY_REPEAT = Effort(seconds=600, rounds=5)
# The milliseconds of a batch, for a branch and its model.
PAIRS = [(0.3, 4), (0.6, 10), (1.5, 40), (1.5, 160)]


class SharedGpu:
    """Slices last about 2 ms. The other process uses this `share` of those that it is offered.

    With `yields_when_idle`, our slice also ends whenever we wait for a result.
    """

    gpu = 0

    def __init__(self, share, yields_when_idle=False):
        self._share, self._yields, self._random = share, yields_when_idle, Random(0)
        self._now = self._slice_left = 0

    def clock(self):
        return self._now / 1000

    def run(self, ms):
        while ms > 0:
            if self._slice_left <= 0:
                self._now += self._slice() if self._random.random() < self._share else 0
                self._slice_left = self._slice()
            step = min(ms, self._slice_left)
            self._now, self._slice_left, ms = self._now + step, self._slice_left - step, ms - step
        if self._yields:
            self._slice_left = 0

    def _slice(self):
        return self._random.uniform(1.8, 2.2)


def workspace_on(device, row_ms):
    def replay(segment, count, repeats=1):
        device.run(row_ms * count * repeats)

    return SimpleNamespace(device=device, replay=replay)


def measured_share(device, branch_ms, model_ms, monkeypatch):
    """The first exit's share of the full model's time, by `measure_costs`."""

    def through(chain, pixels, exits, at_once):
        return Load(partial(device.run, chain.ms[exits[0]]), len(exits))

    def model(*ms):
        # A lone row takes more than its share of a full batch's time.
        chain = SimpleNamespace(ms=ms, workspace=workspace_on(device, ms[0] / 4))
        manifest = SimpleNamespace(exits=len(ms))
        return SimpleNamespace(chain=chain, bundle=SimpleNamespace(manifest=manifest))

    monkeypatch.setattr(Load, "through", through)
    monkeypatch.setattr(Probes, "read", lambda _: SimpleNamespace(pixels=[]))
    cascade = model(branch_ms, branch_ms + model_ms)
    found = measure_costs(cascade, model(model_ms), 32, EVERY_REPEAT)
    return found.outcome_ms[0] / found.main_ms


@pytest.mark.parametrize("sharing", [(0, False), (0.3, True), (0.8, True), (1, False)], ids=str)
@pytest.mark.parametrize(("branch", "model"), PAIRS)
def test_the_full_model_is_not_overpriced(sharing, branch, model, monkeypatch):
    share = measured_share(SharedGpu(*sharing), branch, model, monkeypatch)
    assert share == pytest.approx(branch / model, rel=0.15 if sharing[0] else 1e-6)


@pytest.mark.parametrize("yields_when_idle", [False, True])
@pytest.mark.parametrize(("branch", "model"), PAIRS)
def test_a_candidate_costs_its_own_share_beside_a_server_that_never_rests(
    yields_when_idle, branch, model, monkeypatch
):
    device = SharedGpu(1, yields_when_idle)
    runner = SimpleNamespace(
        target=SimpleNamespace(batch_size=32),
        sample=[0],
        opened=lambda ms: nullcontext(workspace_on(device, ms / 32)),
        run=lambda *_: None,
    )
    monkeypatch.setattr(costs, "_EFFORT", EVERY_REPEAT)
    share = costs.BackendCosts(runner, model).of_body(None, branch)
    assert share == pytest.approx(branch / model, rel=0.1)
