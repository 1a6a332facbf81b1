"""When a round of learning is due. It touches no file and no clock."""

import math
from collections.abc import Sequence

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.bounds import fewest_tested
from dfbnet.engines.learning.notes import Attempt, Brief

# The first round waits for the photos in which the bound allows this many changed answers.
_CHANGES_AT_THE_BOUND = 20
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 60, 3600


def first_round_at(goal: Goal) -> int:
    """1,000 photos at 2%. With fewer, a proof leaves the exits nearly closed."""
    least = 2 * fewest_tested(goal.risk, goal.bound, goal.confidence)
    return max(least, math.ceil(_CHANGES_AT_THE_BOUND / goal.bound))


def next_round_at(
    first: int,
    last: Attempt | None,
    model_id: str,
    brief: Brief,
    times: Sequence[int],
) -> int:
    """How many photos it takes. `times` tell when those of the sample were kept."""
    if not last or (last.model_id, last.brief) != (model_id, brief):
        return first
    # A full sample cannot double, and a fall may go unseen, as across a restart.
    if min(times, default=0) > last.newest:
        return first
    return max(first, 2 * last.photos)


def seconds_before_retry(failures_in_a_row: int) -> float:
    doublings = min(failures_in_a_row - 1, 10)
    return float(min(_FIRST_RETRY_SECONDS * 2**doublings, _LONGEST_RETRY_SECONDS))
