"""The file from which an interrupted training run carries on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from dfbnet.engines.bundle.files import write_atomically
from dfbnet.engines.errors import DfbnetError


@dataclass(frozen=True)
class ResumeFile:
    path: Path
    # What must not change between the two halves of a run, such as the preset and the data.
    identity: dict[str, str]

    def save(self, epochs_done: int, network: nn.Module, optimisers: Sequence[Optimizer]) -> None:
        tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
        for number, optimiser in enumerate(optimisers):
            for weight, state in optimiser.state_dict()["state"].items():
                tensors |= {f"{number}/{weight}/{name}": value for name, value in state.items()}
        tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
        metadata = {**self.identity, "epochs_done": str(epochs_done)}
        write_atomically(self.path, safetensors.torch.save(tensors, metadata))

    def restore_network(self, network: nn.Module) -> int:
        """Returns the number of epochs that the saved weights have had."""
        try:
            with safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
        except SafetensorError as error:
            raise DfbnetError(f"{self.path} is damaged; delete it to start again") from error
        for name, value in self.identity.items():
            if metadata.get(name) != value:
                raise DfbnetError(
                    f"{self.path} is from a run with different {name}; "
                    "repeat the first command, or delete the file to start again"
                )
        network.load_state_dict(self._tensors("network/"))
        return int(metadata["epochs_done"])

    def restore_optimisers(self, optimisers: Sequence[Optimizer]) -> None:
        for number, optimiser in enumerate(optimisers):
            saved = optimiser.state_dict()
            for key, value in self._tensors(f"{number}/").items():
                weight, name = key.split("/")
                saved["state"].setdefault(int(weight), {})[name] = value
            optimiser.load_state_dict(saved)

    def _tensors(self, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): value
            for name, value in safetensors.torch.load_file(self.path).items()
            if name.startswith(prefix)
        }
