from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from dfbnet.engines.runtime.placement import Placement
from dfbnet.engines.runtime.scheduler import Scheduler


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def no_waste(segment, rows):
    return 0


def take(scheduler, keep=lambda row: False):
    step = scheduler.next_step()
    if survivors := list(filter(keep, step.rows)):
        scheduler.advance(step.segment, survivors)
    return step.segment, sorted(step.rows)


def test_a_lone_row_waits_for_no_one():
    scheduler = Scheduler([8] * 3, waste=lambda *_: 60, min_wait=60, clock=Clock())
    scheduler.add([1])
    assert [take(scheduler, bool), take(scheduler, bool), take(scheduler)] == [
        *((0, [1]), (1, [1]), (2, [1]))
    ]
    assert scheduler.next_step() is None


def test_survivors_of_different_batches_merge():
    scheduler = Scheduler([2, 2], waste=no_waste, min_wait=1, clock=Clock())
    scheduler.add([1, 2, 3, 4, 5])
    steps = [take(scheduler, lambda row: row % 2), take(scheduler, lambda row: row % 2)]
    assert [*steps, take(scheduler)] == [(0, [1, 2]), (0, [3, 4]), (1, [1, 3])]


def test_an_overdue_survivor_goes_before_new_work():
    clock = Clock()
    scheduler = Scheduler([2, 2], waste=no_waste, min_wait=1, clock=clock)
    scheduler.add(range(1, 9))
    take(scheduler, lambda row: row == 1)
    assert take(scheduler) == (0, [3, 4])
    clock.now = 1
    assert take(scheduler) == (1, [1])


def test_a_survivor_waits_longer_the_more_its_launch_would_waste():
    clock = Clock()
    scheduler = Scheduler([2, 2], waste=lambda *_: 0.8, min_wait=1, clock=clock)
    scheduler.add(range(1, 9))
    take(scheduler, lambda row: row == 1)
    clock.now = 9.9
    assert take(scheduler) == (0, [3, 4])
    clock.now = 10.1
    assert take(scheduler) == (1, [1])


def test_a_busy_device_gets_only_batches_that_can_fill_no_further():
    scheduler = Scheduler([4, 4], waste=no_waste, min_wait=1, clock=Clock())
    scheduler.add([1, 2, 3])
    scheduler.advance(0, [0])
    assert scheduler.next_step(is_busy=True) is None
    scheduler.add([4])
    assert scheduler.next_step(is_busy=True).rows == [1, 2, 3, 4]


def test_an_early_exit_takes_larger_batches_that_need_no_padding():
    scheduler = Scheduler([12, 3], waste=no_waste, clock=Clock())
    scheduler.add(range(23))
    assert [len(take(scheduler)[1]) for _ in range(4)] == [12, 6, 3, 2]


@given(st.randoms(use_true_random=False), st.integers(1, 4), st.integers(1, 6), st.integers(1, 3))
def test_each_launch_reads_its_own_rows_from_buffers_of_a_bounded_size(
    random, segments, full, lanes
):
    clock, flights = Clock(), deque()
    batches = [
        *sorted((full << random.randint(0, 2) for _ in range(segments - 1)), reverse=True),
        full,
    ]
    scheduler = Scheduler(batches, lambda *_: random.random() / 10, 3, clock)
    placements = [Placement(front, full + lanes * front) for front in batches]
    buffers = [[None] * (front + full + lanes * front) for front in batches]

    def move(buffer, moves):
        assert not {to for to, _ in moves} & {source for _, source in moves}
        for to, source in moves:
            buffer[to] = buffer[source]

    arrivals, answered = list(range(100)), []
    while len(answered) < 100:
        scheduler.add(arrivals[: (count := random.randint(1, 30))])
        del arrivals[:count]
        clock.now += random.random()
        if len(flights) < lanes and (step := scheduler.next_step(bool(flights))):
            here, rows = step.segment, step.rows
            assert 1 <= len(rows) <= batches[here]
            if here:
                for moves in placements[here - 1].read(rows):
                    move(buffers[here - 1], moves)
                assert buffers[here - 1][: len(rows)] == rows
            move(buffers[here], placements[here].write(rows))
            # A padded launch may write all of the front.
            buffers[here][: batches[here]] = (rows + [None] * batches[here])[: batches[here]]
            flights.append(step)
            continue
        step = flights.popleft()
        staying = [
            row for row in step.rows if step.segment + 1 < segments and random.random() < 0.8
        ]
        placements[step.segment].remove(gone := [row for row in step.rows if row not in staying])
        answered += gone
        if staying:
            scheduler.advance(step.segment, staying)
    assert sorted(answered) == list(range(100))
    assert scheduler.next_step() is None
