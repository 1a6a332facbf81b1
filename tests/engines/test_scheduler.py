from hypothesis import given
from hypothesis import strategies as st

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
    scheduler = Scheduler(3, max_batch=8, waste=lambda *_: 60, min_wait=60, clock=Clock())
    scheduler.add([1])
    assert [take(scheduler, bool), take(scheduler, bool), take(scheduler)] == [
        *((0, [1]), (1, [1]), (2, [1]))
    ]
    assert scheduler.next_step() is None


def test_survivors_of_different_batches_merge():
    scheduler = Scheduler(2, max_batch=2, waste=no_waste, min_wait=1, clock=Clock())
    scheduler.add([1, 2, 3, 4, 5])
    steps = [take(scheduler, lambda row: row % 2), take(scheduler, lambda row: row % 2)]
    assert [*steps, take(scheduler)] == [(0, [1, 2]), (0, [3, 4]), (1, [1, 3])]


def test_an_overdue_survivor_goes_before_new_work():
    clock = Clock()
    scheduler = Scheduler(2, max_batch=2, waste=no_waste, min_wait=1, clock=clock)
    scheduler.add(range(1, 9))
    take(scheduler, lambda row: row == 1)
    assert take(scheduler) == (0, [3, 4])
    clock.now = 1
    assert take(scheduler) == (1, [1])


def test_a_survivor_waits_longer_the_more_its_launch_would_waste():
    clock = Clock()
    scheduler = Scheduler(2, max_batch=2, waste=lambda *_: 0.8, min_wait=1, clock=clock)
    scheduler.add(range(1, 9))
    take(scheduler, lambda row: row == 1)
    clock.now = 9.9
    assert take(scheduler) == (0, [3, 4])
    clock.now = 10.1
    assert take(scheduler) == (1, [1])


@given(st.randoms(use_true_random=False), st.integers(1, 4), st.integers(1, 6))
def test_rows_are_where_the_steps_say_and_pools_stay_bounded(random, segments, max_batch):
    clock = Clock()
    scheduler = Scheduler(segments, max_batch, lambda *_: random.random() / 10, 3, clock)
    buffers = [[] for _ in range(segments + 1)]
    pools = [{} for _ in range(segments + 1)]
    arrivals, answered = list(range(40)), []
    while len(answered) < 40:
        scheduler.add(arrivals[: (count := random.randint(1, 7))])
        del arrivals[:count]
        clock.now += random.random()
        step = scheduler.next_step()
        here, after = step.segment, step.segment + 1
        assert 1 <= len(step.rows) <= max_batch
        if here:
            assert step.rows == buffers[here] + [pools[here].pop(slot) for slot in step.unpark]
            buffers[here] = []
        assert all(slot < max_batch and slot not in pools[after] for slot in step.park)
        pools[after].update(zip(step.park, buffers[after], strict=True))
        buffers[after] = [row for row in step.rows if after < segments and random.random() < 0.6]
        answered += [row for row in step.rows if row not in buffers[after]]
        if buffers[after]:
            scheduler.advance(here, list(buffers[after]))
    assert sorted(answered) == list(range(40))
    assert scheduler.next_step() is None
