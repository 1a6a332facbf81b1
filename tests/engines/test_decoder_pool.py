"""The pool that decodes images, and the wait for their rows, with no images."""

import gc
import threading
import weakref

import numpy as np
import pytest

from dfbnet.engines import ImageError
from dfbnet.engines.errors import ShortageError
from dfbnet.engines.images.decoder_pool import DecoderPool
from dfbnet.engines.runtime.row import NO_PIXELS, ImageRow, when_finished


def decode(number):
    if number % 3 == 0:
        raise ImageError(f"bad {number}")
    return np.full(1, number)


def shown(results):
    return [str(item) if isinstance(item, ImageError) else item[0] for item in results]


@pytest.fixture
def held_up():
    """A pool whose one thread waits for the event."""
    with DecoderPool(1) as pool:
        pool.submit((release := threading.Event()).wait, 60)
        yield pool, release


@pytest.mark.parametrize("count", [1, 2, 200])
def test_a_batch_is_reported_once_and_a_bad_image_keeps_its_place(count):
    reports = []
    with DecoderPool(4) as pool:
        (batch := pool.decode(decode, range(count))).add_done_callback(reports.append)
        results = shown(batch.result(60))
    assert results == [n if n % 3 else f"bad {n}" for n in range(count)]
    assert reports == [batch]


def test_a_bug_ends_the_batch_but_no_decoder():
    with DecoderPool(4) as pool:
        for _ in range(8):
            assert isinstance(pool.decode(lambda _: 1 / 0, [1]).exception(60), ZeroDivisionError)


def test_a_batch_that_was_cancelled_is_not_decoded(held_up):
    (pool, release), decoded = held_up, []
    pool.decode(decoded.append, [1, 2]).cancel()
    release.set()
    pool.decode(decode, [1]).result(60)
    assert decoded == []


def test_a_large_batch_does_not_hold_up_another(held_up):
    (pool, release), order = held_up, []
    large = pool.decode(order.append, ["large"] * 100)
    pool.decode(order.append, ["single"])
    release.set()
    large.result(60)
    assert order.index("single") == 1


def test_the_backlog_counts_batches_that_wait_for_a_thread(held_up):
    (pool, release), backlogs = held_up, []
    pool.decode(decode, [1, 2]).cancel()
    batch = pool.decode(lambda _: backlogs.append(pool.backlog()), range(3))
    assert pool.backlog() == 2
    release.set()
    batch.result(60)
    assert backlogs == [1, 1, 0]


def test_after_a_shutdown_the_caller_decodes():
    (pool := DecoderPool(2)).shutdown()
    assert shown(pool.decode(decode, range(3)).result(0)) == ["bad 0", 1, 2]


def test_a_thread_that_cannot_start_is_a_shortage(monkeypatch):
    def start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)
    with DecoderPool(2) as pool:
        assert isinstance(pool.decode(decode, [1]).exception(0), ShortageError)


def test_rows_are_reported_with_the_last_of_them_and_freed_without_a_collection():
    first, last, reports = ImageRow(np.zeros(1), ()), ImageRow(NO_PIXELS, ()), []
    when_finished([first, ImageRow.failed(ImageError("bad")), last], reports.append)
    last.finish(np.ones(1))
    assert not reports
    first.finish(np.ones(1))
    assert [rows[::2] for rows in reports] == [[first, last]]
    gc.disable()
    try:
        pixels = weakref.ref(first.pixels)
        reports.clear()
        del first, last
        assert pixels() is None
    finally:
        gc.enable()
