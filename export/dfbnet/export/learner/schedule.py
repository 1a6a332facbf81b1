"""When a round of learning is due. These functions touch no file and no clock."""

import math
from collections.abc import Sequence

from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.calibration.bounds import fewest_tested
from dfbnet.engines.learning.messages import FinishedRound, LearnerConfig

# The first round needs this number / bound images.
_CHANGES_AT_THE_BOUND = 20
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 60, 3600


def first_round_at(goal: Goal) -> int:
    """1,000 images at 2%. With fewer, a proof leaves the exits nearly closed."""
    least = 2 * fewest_tested(goal.risk, goal.bound, goal.confidence)
    return max(least, math.ceil(_CHANGES_AT_THE_BOUND / goal.bound))


def next_round_at(
    first: int,
    last: FinishedRound | None,
    model_id: str,
    config: LearnerConfig,
    times: Sequence[int],
) -> int:
    """The images that the next round needs. `times` say when each image was sampled."""
    if not last or (last.model_id, last.brief) != (model_id, config):
        return first
    # A full sample cannot double, and a fall in savings may go unseen, as across a restart.
    if min(times, default=0) > last.newest:
        return first
    return max(first, 2 * last.photos)


def seconds_before_retry(failures_in_a_row: int) -> float:
    doublings = min(failures_in_a_row - 1, 10)
    return float(min(_FIRST_RETRY_SECONDS * 2**doublings, _LONGEST_RETRY_SECONDS))
