"""Which gRPC uploads may read and which are ended, on a fake clock and with fake memory."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from dfbnet.server.core.errors import UploadTimeoutError
from dfbnet.server.grpc import heap, uploads
from dfbnet.server.grpc.uploads import StreamUploads, Upload, UploadSlots


@pytest.fixture
def world(monkeypatch):
    def after_a_tick(evict):
        world.due.append(evict)
        return evict

    def tick():
        due, world.due = world.due, []
        for evict in due:
            evict()

    world = SimpleNamespace(now=1.0, rss=1000, queued=0, due=[], tick=tick)
    monkeypatch.setattr(uploads, "monotonic", lambda: world.now)
    monkeypatch.setattr(uploads, "_after_a_tick", after_a_tick)
    monkeypatch.setattr(uploads.psutil.Process, "memory_info", lambda _: world)
    return world


@pytest.fixture
def start(world):
    class FakeUpload:
        def __init__(self, pool, peer="a"):
            self.peer, self.queued_at, self.started_at = peer, world.now, None
            self.ended, self.end = False, (stack := ExitStack()).close
            stack.enter_context(pool.queued(self))

        def start(self):
            self.started_at = world.now

        def interrupt(self, reason):
            self.ended, self.reason = True, reason

    return FakeUpload


def are_reading(calls):
    return [call.started_at is not None for call in calls]


def test_a_slow_upload_is_ended_only_for_one_that_waits_and_the_oldest_never(world, start):
    slots = UploadSlots(4, turn_seconds=10, timeout=30)
    first = [start(slots) for _ in range(4)]
    world.now += 11
    world.tick()
    assert not any(call.ended for call in first)
    waiting = start(slots)
    world.tick()
    assert [call.ended for call in first] == [False, True, False, False]
    assert are_reading([waiting]) == [False]
    first[1].end()
    start(slots), start(slots), start(slots), start(slots)
    world.tick()
    assert (are_reading([waiting]), waiting.ended, first[0].ended) == ([True], False, False)


def test_the_timeout_includes_the_wait_for_a_slot(world, start):
    slots = UploadSlots(2, turn_seconds=100, timeout=30)
    calls = [start(slots) for _ in range(4)]
    world.now += 29
    calls.pop(0).end()
    world.tick()
    assert are_reading(calls) == [True, False, True]
    assert not any(call.ended for call in calls)
    world.now += 2
    world.tick()
    assert [type(call.reason) for call in calls] == [UploadTimeoutError] * 3


def test_the_connection_with_the_fewest_slots_goes_first_and_then_the_newest_call(start):
    slots = UploadSlots(2, turn_seconds=10, timeout=30)
    _, leaving = start(slots, "a"), start(slots, "a")
    waiting = [start(slots, peer) for peer in "bca"]
    leaving.end()
    assert are_reading(waiting) == [False, True, False]


def test_stalled_uploads_leave_the_last_slot_to_new_calls(world, start):
    slots = UploadSlots(2, turn_seconds=10, timeout=30)
    calls = [start(slots) for _ in range(5)]
    world.now += 11
    calls[0].end(), calls[1].end()
    assert are_reading([*calls[2:], start(slots)]) == [False, False, True, True]


def test_slots_that_the_queue_holds_the_memory_of_are_filled_once_it_drains(world, start):
    slots = UploadSlots(8, turn_seconds=9, timeout=30, backlog=lambda: world.queued)
    world.queued = 4.5
    calls = [start(slots) for _ in range(6)]
    world.tick()
    assert are_reading(calls) == [True] * 4 + [False] * 2
    world.queued = 0
    world.tick()
    assert all(are_reading(calls))


def test_behind_a_full_queue_slow_uploads_neither_block_new_ones_nor_are_ended(world, start):
    slots = UploadSlots(8, turn_seconds=9, timeout=30, backlog=lambda: world.queued)
    slow = [start(slots) for _ in range(5)]
    world.queued, world.now = 16, world.now + 10
    new = [start(slots) for _ in range(3)]
    world.tick(), world.tick()
    assert are_reading(new) == [True, True, False]
    world.now += 3.1
    world.tick()
    assert all(are_reading(new))
    assert not any(call.ended for call in slow)


def test_streams_are_ended_only_by_growth_that_the_queue_does_not_explain(world, start):
    streams = StreamUploads(100, lambda: world.queued)
    calls = [start(streams) for _ in range(6)]
    for queued in (500, 0):
        world.queued, world.rss = queued, 1600
        world.tick()
    assert not any(call.ended for call in calls)
    world.rss += 1
    world.tick()
    assert [call.ended for call in calls] == [True] * 2 + [False] * 4


def test_streams_that_took_too_much_stay_few_for_a_minute(world, start):
    def survivors(growth=0):
        calls = [start(streams) for _ in range(6)]
        world.rss += growth
        world.tick()
        for call in calls:
            call.end()
        world.tick()
        return sum(not call.ended for call in calls)

    streams = StreamUploads(100, lambda: 0)
    assert [survivors(growth=101), survivors(), survivors(growth=-50)] == [4, 4, 4]
    world.now += 61
    assert survivors() == 6
    # Growth while few streams wait is not theirs.
    world.rss += 101
    assert survivors() == 6


def test_nothing_is_polled_while_only_a_few_streams_wait(world, start):
    streams, slots = StreamUploads(100, lambda: 0), UploadSlots(2, turn_seconds=10, timeout=30)
    for _ in range(4):
        start(streams)
    assert not world.due
    for _ in range(2):
        calls = [start(pool) for pool in (streams, slots) * 2]
        world.tick()
        assert len(world.due) == 2
        for call in calls:
            call.end()
        world.tick()
        assert not world.due


def test_the_heap_is_trimmed_while_large_messages_grow_it_and_not_under_a_steady_load(
    world, monkeypatch
):
    def size_after(message_mib, in_use, held):
        world.rss = held * 2**20
        monkeypatch.setattr(
            heap, "release_freed_memory", lambda: setattr(world, "rss", in_use * 2**20)
        )
        trimmer.note_received(message_mib * 2**20)
        return world.rss / 2**20

    trimmer = heap.HeapTrimmer()
    assert size_after(0.5, in_use=200, held=500) == 500
    assert size_after(30, in_use=200, held=500) == 200
    assert size_after(30, in_use=150, held=260) == 260
    assert size_after(30, in_use=250, held=300) == 250


def test_a_read_that_fails_ends_the_wait():
    async def read():
        raise MemoryError

    async def scenario():
        (upload := Upload("a", read)).start()
        return await asyncio.wait_for(upload.outcome, 60)

    assert isinstance(asyncio.run(scenario()), MemoryError)
