"""The processes that train together under `torchrun`. Without it, there is just one."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from dfbnet.engines.errors import DfbnetError

T = TypeVar("T")

# The others wait while the leader reads every image once, which is long for a large data set.
_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class TrainingProcesses:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def from_leader(self, work: Callable[[], T]) -> T:
        """The leader does the work, and all get its result or its error."""
        if self.size == 1:
            return work()
        shared: list[Any] = [None]
        if self.is_leader:
            try:
                shared = [work()]
            except DfbnetError as error:
                shared = [error.bare()]
        distributed.broadcast_object_list(shared)
        if isinstance(shared[0], DfbnetError):
            raise shared[0]
        return shared[0]  # type: ignore[no-any-return]

    def sharing_gradients(self, module: nn.Module) -> nn.Module:
        return DistributedDataParallel(module) if self.size > 1 else module


@contextmanager
def join_processes() -> Iterator[TrainingProcesses]:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= (count := torch.cuda.device_count()):
            raise DfbnetError(f"this machine has {count} GPU(s); start one process for each")
        torch.cuda.set_device(device)
    if not distributed.is_torchelastic_launched():
        yield TrainingProcesses(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    try:
        processes = TrainingProcesses(device, distributed.get_rank(), distributed.get_world_size())
        if not processes.is_leader:
            logging.getLogger("dfbnet").setLevel(logging.ERROR)
        yield processes
    finally:
        distributed.destroy_process_group()
