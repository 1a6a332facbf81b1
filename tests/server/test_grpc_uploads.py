"""Which gRPC uploads may read and which are ended, on a fake clock and with fake memory."""

from concurrent.futures import Future
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from dfbnet.server.grpc import uploads
from dfbnet.server.grpc.uploads import StreamUploads, Upload, UploadSlots


@pytest.fixture
def world(monkeypatch):
    world = SimpleNamespace(now=1.0, rss=1000, queued=0)
    monkeypatch.setattr(uploads, "monotonic", lambda: world.now)
    monkeypatch.setattr(uploads.psutil.Process, "memory_info", lambda _: world)
    return world


@pytest.fixture
def start(world):
    def start(pool, peer="a"):
        call = SimpleNamespace(may_read=Future(), ended=False, end=(stack := ExitStack()).close)

        def interrupt(_):
            call.ended = True

        stack.enter_context(pool.queued(Upload(peer, interrupt, world.now, call.may_read)))
        return call

    return start


def test_a_slow_upload_is_ended_only_for_one_that_waits_and_the_oldest_never(world, start):
    slots = UploadSlots(4, turn_seconds=10)
    first = [start(slots) for _ in range(4)]
    world.now += 11
    slots.evict()
    assert not any(call.ended for call in first)
    waiting = start(slots)
    slots.evict()
    assert [call.ended for call in first] == [False, True, False, False]
    assert not waiting.may_read.done()
    first[1].end()
    start(slots), start(slots), start(slots), start(slots)
    slots.evict()
    assert (waiting.may_read.done(), waiting.ended, first[0].ended) == (True, False, False)


def test_the_connection_with_the_fewest_slots_goes_first_and_then_the_newest_call(start):
    slots = UploadSlots(2, turn_seconds=10)
    _, leaving = start(slots, "a"), start(slots, "a")
    waiting = [start(slots, peer) for peer in "bca"]
    leaving.end()
    assert [call.may_read.done() for call in waiting] == [False, True, False]


def test_a_backlog_leaves_the_last_slot_to_new_calls(world, start):
    slots = UploadSlots(2, turn_seconds=10)
    calls = [start(slots) for _ in range(5)]
    world.now += 11
    calls[0].end(), calls[1].end()
    assert [call.may_read.done() for call in calls[2:]] == [False, False, True]
    assert start(slots).may_read.done()


def test_streams_are_ended_only_by_growth_that_the_queue_does_not_explain(world, start):
    streams = StreamUploads(100, lambda: world.queued)
    calls = [start(streams) for _ in range(6)]
    for queued in (500, 0):
        world.queued, world.rss = queued, 1600
        streams.evict()
    assert not any(call.ended for call in calls)
    world.rss += 1
    streams.evict()
    assert [call.ended for call in calls] == [True] * 2 + [False] * 4


def test_memory_that_ended_streams_left_behind_joins_the_baseline_only_later(world, start):
    def survivors():
        calls = [start(streams) for _ in range(6)]
        streams.evict()
        for call in calls:
            call.end()
        streams.evict()
        return sum(not call.ended for call in calls)

    streams = StreamUploads(100, lambda: 0)
    world.rss += 101
    assert [survivors(), survivors()] == [4, 4]
    world.now += 61
    assert survivors() == 6
