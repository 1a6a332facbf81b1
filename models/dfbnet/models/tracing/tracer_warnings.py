"""Silences PyTorch's tracers, which warn about their own internals. We check the result instead."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def silenced_tracers() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        for logger in map(logging.getLogger, ("torch.onnx", "torch.export", "torch.fx")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
