"""What `--only` takes. Every command imports this as it starts, so it imports nothing heavy."""

from enum import StrEnum


class Step(StrEnum):
    COSTS = "costs"
    CASCADE = "cascade"
    DECODING = "decoding"
    JOB = "job"
    SERVER = "server"
    OPTIMIZE = "optimize"
