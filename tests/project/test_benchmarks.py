"""What the benchmarks compute, apart from any time."""

import json
from collections import Counter
from functools import partial

import pytest

import gpu_jobs
from batch_jobs import _main_process_seconds, _write_shard
from dfbnet.engines import DfbnetError
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.scheduler import MIN_WAIT
from dfbnet.export.doctor.images import synthetic_images
from dfbnet.export.doctor.report import CostTable, NetworkCost
from dfbnet.export.doctor.workloads import Network
from dfbnet.export.optimizer.result import BodyProfile
from gpu_forecast import forecast, read_costs
from helpers import ROOT, encode, forcing
from latency import SAMPLES
from scheduler_simulation import LARGE_SECONDS, LARGE_SHARES, by_padded_size, nearly_flat, simulate
from served import compare, requests_of
from support import breakdown
from support.job_forecast import job_rate
from support.paper_topology import imposed_jobs
from support.replicas import Replica, write_bundle
from support.server_process import server_process


def test_merging_saves_launches_in_the_cost_model():
    costs, one_in_four_goes_on = partial(nearly_flat, 1e-4), (0.75, 0.25)
    apart, merged = (simulate(costs, one_in_four_goes_on, wait) for wait in (0, None))
    # Per 32 images: a full launch and one of 8 rows, or a full one and a quarter of another.
    assert apart.per_second == pytest.approx(32 / (1.25e-4 + 1.056e-4), rel=0.02)
    assert merged.per_second == pytest.approx(32 / (1.25e-4 * 1.25), rel=0.02)


@pytest.mark.parametrize(
    "shares", [LARGE_SHARES, (0.9, 0.08, 0.02), (0.3, 0.1, 0.6), (0.7, 0, 0.3)]
)
@pytest.mark.parametrize(
    "cost", [partial(by_padded_size, LARGE_SECONDS), partial(nearly_flat, 1e-3)]
)
def test_a_full_queue_costs_at_most_a_tenth_more_than_full_batches(cost, shares):
    assert 1 <= simulate(cost, shares).over_full_batches <= 1.1


def test_a_fixed_wait_would_lose_a_quarter_of_a_large_models_gain():
    cost = partial(by_padded_size, LARGE_SECONDS)
    assert simulate(cost, LARGE_SHARES, MIN_WAIT).over_full_batches > 1.3


def test_the_papers_exit_ratios_are_imposed(pixels):
    counts = Counter(thresholds for _, thresholds in imposed_jobs(pixels[0]))
    assert [counts[forcing(index)] for index in range(3)] == [77, 11, 8]


@pytest.mark.parametrize("backend", ["tensorrt", "torch"])
def test_the_breakdown_runs_with_and_without_cuda_graphs(gpu, bundle, pixels, backend, monkeypatch):
    monkeypatch.setattr(breakdown, "_SECONDS", 0)
    monkeypatch.setattr(breakdown, "_MIN_IMAGES", 1)
    model = Model.load(bundle, backend=backend)
    full = model.load_full_model()
    with model, full:
        rows = breakdown.breakdown(model, full, [(pixels[0], forcing(1))])
    assert [(row["batch"], row["cuda_graphs"]) for row in rows] == [(1, 1), (8, 1), (1, 0), (8, 0)]
    assert [[ms > 0 for ms in row["segment_ms"]] for row in rows] == [[True, True, False]] * 4


@pytest.mark.slow
def test_a_replica_answers_its_jobs_share_at_each_exit(tmp_path):
    branches = Network("test_efficientnet", 64), Network("test_vit", 96)
    replica = Replica(Network("test_convnext"), branches, classes=6, exit_ratios=(0.5, 0.3, 0.2))
    write_bundle(replica, tmp_path / "replica", "fp32")
    files = synthetic_images((64, 48), 20, tmp_path).files
    with gpu_jobs.load(tmp_path / "replica", max_batch=4) as model:
        thresholds, mixed = gpu_jobs.impose(model, files, replica.exit_ratios)
        exits = [len(row.scores) for row in model.run_files(mixed, thresholds)]
    assert sorted(mixed) == sorted(files)
    assert Counter(exits[:10]) == Counter(exits[10:]) == {1: 5, 2: 3, 3: 2}


def test_a_plan_is_priced_at_a_gpus_costs():
    exits = [
        BodyProfile(small_network="mobilenetv4_conv_small.e2400_r224_in1k", size=160, work=0.01),
        BodyProfile(work=0.5),
    ]
    small = 3376 / 55113 * (160 / 224) ** 2
    priced = forecast(read_costs("timm", "vit_base_patch16_224"), exits, (0.6, 0.35, 0.05))
    assert priced == pytest.approx(1 / (small + 0.4 * 0.5 + 0.05))


def test_the_doctors_table_prices_each_size_as_it_was_measured(tmp_path):
    rows = [
        ("big", 224, False, 10),
        ("big", 224, True, 4),
        ("s", 224, False, 2),
        ("s", 160, False, 1.5),
    ]
    networks = [NetworkCost(network=n, size=s, int8=i, batch=32, ms=ms) for n, s, i, ms in rows]
    costs = CostTable(backend="tensorrt", precision="fp16", verdict="ok", networks=networks)
    (path := tmp_path / "doctor.json").write_text(json.dumps({"costs": costs.model_dump()}))
    table = read_costs(str(path), "big")
    profiles = (BodyProfile(small_network="s.w", size=size, work=0) for size in (224, 160, 80))
    assert [*map(table.of_body, profiles)] == pytest.approx([0.2, 0.15, 0.15 / 4])
    path.write_text('{"costs": null}')
    with pytest.raises(DfbnetError, match="not from `dfbnet doctor --bench --json`"):
        read_costs(str(path), "big")


@pytest.mark.slow
def test_the_served_comparison_counts_each_image_once_on_each_side(bundle, pixels, scores):
    blocks = [requests_of([encode(image) for image in pixels[n : n + 7]], 3) for n in (0, 7)]
    with (
        server_process(bundle, "--thresholds", "0,0,0") as cascade,
        server_process(bundle, "--main-only") as full,
    ):
        result = compare((cascade, full), blocks, connections=2)
    changed = (scores[0, :14].argmax(axis=1) != scores[2, :14].argmax(axis=1)).mean()
    assert (result["images"], result["exit_ratios"], result["changed"]) == (14, [1], changed)


def test_a_forecast_job_runs_at_the_slowest_of_its_parts():
    assert (
        job_rate(chain=12_000, main_process=20_000, decode_seconds=0.005, cores=16, gpu=1000)
        == 4000
    )
    assert job_rate(12_000, 20_000, 0.001, 16, 1000) == 12_000
    assert job_rate(12_000, 9_000, 0.001, 16, 1000) == 9_000


@pytest.mark.slow
def test_a_real_job_runs_on_the_simulated_gpu(tmp_path):
    _write_shard(shard := tmp_path / "shard.tar", [(SAMPLES / "coffee.jpg").read_bytes()])
    # It fails unless the job writes a row for each record.
    assert _main_process_seconds(ROOT, shard, copies=1, bundle=None, cascade=False) > 0
