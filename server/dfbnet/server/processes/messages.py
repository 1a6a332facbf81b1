"""What the owner and its front ends tell each other."""

from dataclasses import dataclass
from typing import TypeAlias

from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError
from dfbnet.server.kserve.triton_config import TritonConfig
from dfbnet.server.settings import Address, Settings

# For one row: its exit and whether it is fused, or why it has no scores.
RowOutcome: TypeAlias = tuple[int, bool] | DfbnetError


@dataclass(frozen=True)
class Edition:
    """The models between two reloads. A request ends on the edition that it began on."""

    number: int
    manifests: tuple[Manifest, ...]


@dataclass(frozen=True)
class Briefing:
    """Sent on a front end's standard input, since a command line would show the API key."""

    address: Address
    settings: Settings
    triton_configs: list[TritonConfig]
    edition: Edition
    ledger_row: int
    # The file descriptors that it inherits.
    listener: int
    link: int
    slots: int
    ledger: int
