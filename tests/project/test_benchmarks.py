"""What the benchmarks compute, apart from any time."""

from collections import Counter
from contextlib import closing

import pytest

import breakdown
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.scheduler import MAX_WAIT
from helpers import forcing
from merging import simulate
from paper_topology import imposed_jobs


def test_merging_spares_launches_in_the_cost_model():
    costs, one_in_four_goes_on = [1e-4, 1e-4], [0, 0, 0, 1]
    apart, merged = (simulate(costs, one_in_four_goes_on, wait) for wait in (0, MAX_WAIT))
    # Per 32 images: a full launch and one of 8 rows, or a full one and a quarter of another.
    assert apart.per_second == pytest.approx(32 / (1.25e-4 + 1.056e-4), rel=0.02)
    assert merged.per_second == pytest.approx(32 / (1.25e-4 * 1.25), rel=0.02)


def test_the_papers_exit_ratios_are_imposed(pixels):
    counts = Counter(thresholds for _, thresholds in imposed_jobs(pixels[0]))
    assert [counts[forcing(index)] for index in range(3)] == [77, 11, 8]


@pytest.mark.parametrize("backend", ["tensorrt", "torch"])
def test_the_breakdown_runs_with_and_without_cuda_graphs(gpu, bundle, pixels, backend, monkeypatch):
    monkeypatch.setattr(breakdown, "_SECONDS", 0)
    monkeypatch.setattr(breakdown, "_MIN_IMAGES", 1)
    model = Model.load(bundle, backend=backend)
    main = model.load_main_stream()
    with closing(model.chain), closing(main.chain):
        rows = breakdown.breakdown(model, main, [(pixels[0], forcing(1))])
    assert [(row["batch"], row["cuda_graphs"]) for row in rows] == [(1, 1), (8, 1), (1, 0), (8, 0)]
    assert [[ms > 0 for ms in row["segment_ms"]] for row in rows] == [[True, True, False]] * 4
