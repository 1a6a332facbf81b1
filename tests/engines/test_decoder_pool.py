"""The threads that decode images, with no images."""

import threading
from contextlib import closing
from queue import SimpleQueue

import numpy as np
import pytest

from dfbnet.engines import ImageError
from dfbnet.engines.images.decoder_pool import DecodeBatch, DecoderPool


def decode(number):
    if number % 3 == 0:
        raise ImageError(f"bad {number}")
    return np.full(1, number)


def submit(pool, sources, decode):
    """The batch, and a queue of all that it reports."""
    done = SimpleQueue()
    pool.submit(batch := DecodeBatch(sources, decode, done.put))
    return batch, done


@pytest.fixture
def held_up():
    """A pool whose one thread waits for the event."""
    with closing(DecoderPool(1)) as pool:
        submit(pool, [60], (release := threading.Event()).wait)
        yield pool, release


@pytest.mark.parametrize("count", [1, 2, 200])
def test_a_batch_is_reported_once_and_a_bad_image_keeps_its_place(count):
    with closing(DecoderPool(4)) as pool:
        _, done = submit(pool, range(count), decode)
        results = [item[0] if n % 3 else str(item) for n, item in enumerate(done.get(timeout=60))]
    assert results == [n if n % 3 else f"bad {n}" for n in range(count)]
    assert done.empty()


def test_a_fault_of_ours_ends_the_batch_but_no_decoder():
    with closing(DecoderPool(4)) as pool:
        for _ in range(8):
            _, done = submit(pool, [1], lambda _: 1 / 0)
            assert isinstance(done.get(timeout=60), ZeroDivisionError)


def test_a_batch_that_was_cancelled_is_not_decoded(held_up):
    (pool, release), decoded = held_up, []
    submit(pool, [1, 2], decoded.append)[0].cancelled = True
    release.set()
    submit(pool, [1], decode)[1].get(timeout=60)
    assert decoded == []


def test_a_large_batch_does_not_hold_up_another(held_up):
    (pool, release), order = held_up, []
    _, done = submit(pool, ["large"] * 100, order.append)
    submit(pool, ["single"], order.append)
    release.set()
    done.get(timeout=60)
    assert order.index("single") == 1
