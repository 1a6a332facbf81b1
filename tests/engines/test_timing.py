"""The speed-up that is printed is the one that is served. No test here reads a real speed."""

import time
from contextlib import closing
from functools import partial
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest

from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.evaluation.costs import TOO_BUSY, Costs, as_served, measure_costs
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.full_queue import imposed_exits
from dfbnet.engines.evaluation.scored_images import ScoredImages
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.evaluation.timing import Effort, Load, time_interleaved
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from helpers import edit_manifest, forcing
from scheduler_simulation import BATCH, LARGE_SECONDS, LARGE_SHARES, by_padded_size, simulate
from torch_fixtures import quick_tracing  # noqa: F401

ONE_RUN_A_ROUND = Effort(seconds=0, rounds=5)


@pytest.mark.slow
def test_the_printed_speed_up_is_what_a_full_queue_is_served_at(gpu_clock, own_bundle):
    edit_manifest(own_bundle, max_batch=BATCH)
    outcomes = np.array(imposed_exits(LARGE_SHARES, 1000))
    with Model.load(own_bundle, backend="torch") as model, model.load_full_model() as full:
        in_full_batches = measure_costs(model, full, BATCH, ONE_RUN_A_ROUND)
        printed = as_served(in_full_batches, outcomes, model, full, BATCH).speedup(outcomes)
    rate = simulate(partial(by_padded_size, LARGE_SECONDS), LARGE_SHARES).per_second
    assert printed == pytest.approx(rate * LARGE_SECONDS[-1] / BATCH, rel=0.05)
    assert printed < in_full_batches.speedup(outcomes) == pytest.approx(2.224, abs=0.001)


def test_a_lone_image_takes_its_own_launches_and_no_more(gpu_clock, bundle, pixels):
    with closing(Model.load(bundle, backend="torch").chain) as chain:
        started = gpu_clock()
        chain.complete(pixels[:1], [forcing(2)])
    assert gpu_clock() - started == pytest.approx(sum(LARGE_SECONDS) / BATCH)


def scripted(gpu, *seconds, effort=ONE_RUN_A_ROUND):
    """The times of loads whose runs take these seconds, over and over."""
    device = SimpleNamespace(gpu=gpu, now=0, clock=lambda: device.now)

    def run(durations):
        device.now += next(durations)

    loads = [Load(partial(run, cycle(durations)), 1000) for durations in seconds]
    return time_interleaved(device, loads, effort=effort)


def test_a_cpus_clock_stands_still_while_its_thread_is_off_the_core():
    clock = HostDevice(1).clock
    started = clock()
    time.sleep(0.2)
    assert clock() - started < 0.1


def test_on_a_gpu_a_preempted_run_does_not_count():
    times = scripted(0, [1, 9], [50, 4], effort=Effort(seconds=60, rounds=3))
    assert (times.ms, times.is_steady) == (pytest.approx([1, 4]), True)


def test_a_drifting_machine_keeps_its_ratios_and_an_erratic_one_is_noticed():
    drifting = scripted(None, [1, 2, 3], [4, 8, 12])
    assert (drifting.ms[1] / drifting.ms[0], drifting.is_steady) == (pytest.approx(4), True)
    assert not scripted(None, [1, 2, 3], [4]).is_steady


def test_no_speed_up_is_above_what_the_exit_shares_allow(bundle, caplog):
    outcomes, model = np.array([0] * 56 + [2] * 44), Model.load(bundle)
    misread = Costs(np.array([0.01, 0.02, 0.075, 0.075]), main_ms=1)
    assert misread.speedup(outcomes) == pytest.approx(25.9, abs=0.05)
    checked = as_served(misread, outcomes, model, model, batch_size=1)
    assert (checked.speedup(outcomes), checked.is_steady) == (pytest.approx(1 / 0.44), False)
    assert TOO_BUSY in caplog.text


def test_no_row_of_a_table_is_either(scores):
    sample = ScoredImages(
        [], ExitAnswers.from_scores(scores, ONE_LABEL), None, [], np.arange(scores.shape[1])
    )
    scaled_for_another_row = Costs(np.array([3, 12, 42, 42]), main_ms=50)
    early, closed = Table.of([forcing(0), forcing(2)], sample, scaled_for_another_row).results
    assert (early.speedup, closed.speedup) == pytest.approx((50 / 3, 1))


def test_a_clock_that_ticks_seldom_gets_more_runs():
    device = SimpleNamespace(gpu=None, now=0, clock=lambda: device.now // 10 * 10)

    def run(ms):
        device.now += ms

    loads = [Load(partial(run, ms), 1000) for ms in (0.31, 1.0)]
    times = time_interleaved(device, loads, effort=Effort(seconds=0.5, rounds=5))
    assert (times.ms, times.is_steady) == (pytest.approx([0.31, 1], rel=0.05), True)
