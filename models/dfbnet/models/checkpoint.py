"""One safetensors file, whose metadata says how to rebuild and use the network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
from pydantic import model_validator
from safetensors import SafetensorError, safe_open

from dfbnet.engines.errors import BundleError
from dfbnet.engines.files import write_atomically
from dfbnet.engines.schema import ModelCard
from dfbnet.engines.stored import parse_stored
from dfbnet.models.architecture import Architecture
from dfbnet.models.network import BranchyNetwork
from dfbnet.models.residual import build_network

FORMAT_VERSION = 1
_METADATA_KEY = "dfbnet"


class Description(ModelCard):
    format_version: int = FORMAT_VERSION
    architecture: Architecture

    @model_validator(mode="after")
    def _one_threshold_per_exit(self) -> Self:
        if self.exits != len(self.architecture.branches) + 1:
            raise ValueError("there must be one threshold per exit")
        return self


@dataclass(frozen=True)
class Checkpoint:
    description: Description
    network: BranchyNetwork

    @classmethod
    def load(cls, path: Path) -> Self:
        """The network is on the CPU, ready for inference."""
        if not path.is_file():
            raise BundleError(f"there is no checkpoint file at {path}")
        try:
            with safe_open(path, "pt") as file:
                text = (file.metadata() or {}).get(_METADATA_KEY, "{}")
            description = parse_stored(text, Description, path)
            weights = safetensors.torch.load_file(path)
        except SafetensorError as error:
            raise BundleError(f"{path} is damaged, or not a safetensors file: {error}") from error
        network = build_network(
            description.architecture, len(description.labels), description.preprocessing
        )
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise BundleError(f"the weights in {path} do not fit its architecture") from error
        return cls(description, network.eval())

    def save(self, path: Path) -> None:
        weights = {
            name: value.cpu().contiguous() for name, value in self.network.state_dict().items()
        }
        metadata = {_METADATA_KEY: self.description.model_dump_json()}
        write_atomically(path, safetensors.torch.save(weights, metadata))
