"""The groups of options in `--help`. A command's few common options have none, and come first."""

from enum import StrEnum
from typing import Any

from typer import Option


class Panel(StrEnum):
    BOUND = "The bound"
    TASK = "What you act on"
    MODEL = "Your model"
    PREPROCESSING = "Preprocessing"
    IMAGES = "Images"
    SEARCH = "Search"
    LEARNING = "Sampling and learning"
    BATCH_JOB = "Batch job"
    BENCHMARK = "Benchmark"
    ONNX = "ONNX"
    TRITON = "Triton"
    NETWORK = "Network"
    OUTPUT = "Output"
    HARDWARE = "Hardware"
    LIMITS = "Limits"

    def option(self, text: str, *names: str, **others: Any) -> Any:
        """A Typer option in this group, with `text` as its help."""
        return Option(*names, help=text, rich_help_panel=self, **others)
