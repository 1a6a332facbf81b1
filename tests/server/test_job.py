"""A request's way from the decoders to the chain, with no model."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

from dfbnet.engines import ImageError
from dfbnet.server.core.decoders import Decoders
from dfbnet.server.core.job import Job


@pytest.fixture
def decoders():
    pool = Decoders(4)
    yield pool
    pool.stop()


def decode(number):
    if number % 3 == 0:
        raise ImageError(f"bad {number}")
    return np.full(1, number)


def finish(rows):
    for row in rows:
        row.finish(row.pixels)


def run(sources, to_pixels, decoders, then=finish):
    async def scenario():
        with Job(len(sources), ()) as job:
            job.decode(sources, to_pixels, decoders, then)
            return job.rows, await asyncio.wait_for(job.done, 60)

    return asyncio.run(scenario())


@pytest.mark.parametrize("count", [0, 1, 2, 200])
def test_good_rows_go_on_together_and_a_bad_one_keeps_its_place(count, decoders):
    batches = []
    rows, error = run(range(count), decode, decoders, lambda r: (batches.append(len(r)), finish(r)))
    results = [row.result[0] if n % 3 else str(row.result) for n, row in enumerate(rows)]
    assert (results, error) == ([n if n % 3 else f"bad {n}" for n in range(count)], None)
    assert max(batches, default=0) == sum(batches) == count * 2 // 3


def test_a_fault_of_ours_ends_the_job_but_no_decoder(decoders):
    for _ in range(8):
        assert isinstance(run([1], lambda _: 1 / 0, decoders)[1], ZeroDivisionError)


def test_a_job_that_was_given_up_is_not_decoded():
    pool, release, decoded = Decoders(1), threading.Event(), []
    pool.submit([release.wait])

    async def scenario():
        with Job(2, ()) as job:
            job.decode([1, 2], decoded.append, pool, finish)

    asyncio.run(scenario())
    release.set()
    pool.stop()
    assert decoded == []


def test_a_large_batch_does_not_hold_up_another_request():
    pool, release, order, done = Decoders(1), threading.Event(), [], threading.Event()
    pool.submit([release.wait])
    pool.submit([*[lambda: order.append("batch")] * 100, done.set])
    pool.submit([lambda: order.append("single")])
    release.set()
    assert done.wait(60)
    pool.stop()
    assert order.index("single") == 1


def test_pixels_are_freed_without_a_collection():
    pool = Decoders(1)
    gc.disable()
    try:
        pixels = weakref.ref(run([1], decode, pool)[0][0].pixels)
        pool.stop()
        assert pixels() is None
    finally:
        gc.enable()
