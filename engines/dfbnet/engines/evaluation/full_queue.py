"""What a busy server gets: a full queue, whose images leave at different exits."""

from collections.abc import Sequence

import numpy as np

from dfbnet.engines.evaluation.timing import Load, Times, time_interleaved
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.task import Task
from dfbnet.engines.runtime.workspace import Workspace

# A GPU pads the last batch of each segment, so enough full batches must dilute it.
_BATCHES_ON_GPU = 64
_MOST_IMAGES = 4096
# A CPU pads nothing, and may take a second for three images.
_IMAGES_ON_CPU = 100
_DIFFERENT_IMAGES = 256


def imposed_exits(exit_ratios: Sequence[float], count: int) -> list[int]:
    """An exit, from 0, for each image: in these ratios, and in a fixed random order."""
    exits = np.searchsorted(np.cumsum(exit_ratios[:-1]), (np.arange(count) + 0.5) / count)
    return list(np.random.default_rng(0).permutation(exits).tolist())


def mixed_exits(exit_ratios: Sequence[float], batch_size: int, on_cpu: bool) -> list[int]:
    """An exit for each of as many images as it takes to time these ratios."""
    batches = min(_BATCHES_ON_GPU, _MOST_IMAGES // batch_size)
    count = max(_IMAGES_ON_CPU, batch_size * (1 if on_cpu else batches))
    return imposed_exits(exit_ratios, count)


def time_full_queue(
    task: Task,
    cascade: Workspace,
    exits: Sequence[int],
    baselines: Sequence[Workspace],
    pixels: Sequence[Pixels],
    batch_size: int,
) -> Times:
    """The cascade's time, and then each baseline's, which has one segment.

    At a `batch_size` of 1 there is no queue: each image is sent when the last has its answer.
    """
    on_cpu = cascade.device.gpu is None
    # Copies, or the host would stage all of them from its fastest cache.
    images = [pixels[row % len(pixels)].copy() for row in range(_DIFFERENT_IMAGES)]

    def load(workspace: Workspace, leaving: Sequence[int]) -> Load:
        at_once = 1 if batch_size == 1 else len(leaving)
        chain = Chain(workspace, task).with_batch_size(batch_size)
        return Load.through(chain, images, leaving, at_once)

    # Whole batches. All of a baseline's images cost the same, so on a CPU a few will do.
    plain = [0] * (batch_size * -(-4 // batch_size) if on_cpu else len(exits))
    loads = [load(cascade, exits), *(load(baseline, plain) for baseline in baselines)]
    return time_interleaved(cascade.device, loads)
