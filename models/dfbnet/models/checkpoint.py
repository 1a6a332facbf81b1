"""One safetensors file, whose metadata says how to rebuild and use the network."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from pydantic import Field, PositiveInt, model_validator
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from dfbnet.engines.bundle.files import require_writable, write_atomically
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.bundle.versioning import parse_stored
from dfbnet.engines.errors import BundleError
from dfbnet.engines.images.digests import SEEN, TRAINED_ON
from dfbnet.engines.validation import Frozen, written_unless
from dfbnet.models.networks.architecture import Architecture
from dfbnet.models.networks.builder import build_network
from dfbnet.models.networks.network import BranchyNetwork
from dfbnet.models.tracing.interpreter import Interpreter
from dfbnet.models.tracing.program import CapturedArchitecture, Program

FORMAT_VERSION = 4
_METADATA_KEY = "dfbnet"
# The tensors of `Checkpoint.seen`, `.trained_on` and `.tuned_on`.
_DIGESTS = (SEEN, TRAINED_ON, "tuning_images")


class ExitOrigin(Frozen):
    """What `optimize` made an early exit of, so that it can start from there after retraining."""

    # The name of a pretrained network. Any other exit is made of the model.
    small_network: str | None = None
    # The height that it resizes the image to.
    size: int | None = None
    is_tuned: bool = False
    # Its multiply-adds, as a share of the model's; and its held-out disagreement, with no gate.
    work: float
    disagreement: float


class CheckpointMetadata(ModelMetadata):
    format_version: int = FORMAT_VERSION
    architecture: Architecture | CapturedArchitecture = Field(discriminator="family")
    # The exits, from 1, that were chosen for how they run in int8.
    int8_exits: tuple[PositiveInt, ...] = written_unless(())
    exit_origins: tuple[ExitOrigin, ...] = written_unless(())
    # A model with no exits, for which those of the version before could not be certified.
    warm_start_failed: bool = written_unless(False)
    # For a tensor with several names: from each other name to the one that it is stored under.
    shared_weights: dict[str, str] = written_unless({})

    @model_validator(mode="after")
    def _one_threshold_per_exit(self) -> Self:
        if self.exits != self.architecture.exits:
            raise ValueError("there must be one threshold per exit")
        return self


@dataclass(frozen=True)
class Checkpoint:
    description: CheckpointMetadata
    network: BranchyNetwork
    # Digests of the images that added exits learnt from, which `calibrate` must not use.
    seen: tuple[int, ...] = ()
    # The same for `train`. They are kept apart, since only added exits always get an error budget.
    trained_on: tuple[int, ...] = ()
    # Those of `seen` that fine-tuned an exit's body, and so cannot judge a new head for it.
    tuned_on: tuple[int, ...] = ()

    @classmethod
    def load(cls, path: Path) -> Self:
        """The network is on the CPU, ready for inference."""
        if not path.is_file():
            raise BundleError(f"there is no checkpoint file at {path}")
        try:
            with safe_open(path, "pt") as file:
                text = (file.metadata() or {}).get(_METADATA_KEY, "{}")
            description = parse_stored(text, CheckpointMetadata, path)
            weights = safetensors.torch.load_file(path)
        except SafetensorError as error:
            raise BundleError(f"{path} is damaged, or not a safetensors file: {error}") from error
        digests = [tuple(weights.pop(name, torch.empty(0)).tolist()) for name in _DIGESTS]
        try:
            weights |= {name: weights[same] for name, same in description.shared_weights.items()}
            network = _rebuild(description, weights)
            network.load_state_dict(weights)
        except (RuntimeError, KeyError) as error:
            raise BundleError(f"the weights in {path} do not fit its architecture") from error
        return cls(description, network.eval(), *digests)

    @classmethod
    def of_captured(
        cls,
        metadata: ModelMetadata,
        stages: Sequence[Interpreter],
        heads: Sequence[Interpreter],
        seen: tuple[int, ...] = (),
        **fields: Any,
    ) -> Self:
        """`fields` are those that `CheckpointMetadata` adds."""
        design = CapturedArchitecture(
            stages=tuple(stage.program for stage in stages),
            heads=tuple(head.program for head in heads),
        )
        network = BranchyNetwork(stages, heads, metadata.preprocessing)
        description = CheckpointMetadata(**dict(metadata), architecture=design, **fields)
        return cls(description, network, seen)

    def full_model(self) -> nn.Module:
        """From normalised images to logits. A model that was cut is the one program again."""
        parts = [*self.network.stages, self.network.heads[-1]]
        programs = [part.program for part in parts if isinstance(part, Interpreter)]
        steps = tuple(step for program in programs for step in program.steps)
        weights = {name: item for part in parts for name, item in part.state_dict().items()}
        was_cut = all(before.output == after.input for before, after in pairwise(programs))
        if len(programs) < len(parts) or not was_cut:
            return nn.Sequential(*parts)
        whole = Program(input=programs[0].input, weights=tuple(sorted(weights)), steps=steps)
        return Interpreter(whole, weights)

    def main_stream_id(self) -> str:
        """A hash of the full model's operators and weights, whatever the branches and the cuts."""
        full, digest = self.full_model(), hashlib.sha256()
        for part in full.modules():
            text = part.program.model_dump_json() if isinstance(part, Interpreter) else repr(part)
            digest.update(text.encode())
        for weight in full.state_dict().values():
            digest.update(weight.contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        tensors, shared, first_name = {}, {}, dict[object, str]()
        for name, value in self.network.state_dict().items():
            if (same := first_name.setdefault((value.data_ptr(), value.shape), name)) == name:
                tensors[name] = value.cpu().contiguous()
            else:
                shared[name] = same
        for name, digests in zip(
            _DIGESTS, (self.seen, self.trained_on, self.tuned_on), strict=True
        ):
            if digests:
                tensors[name] = torch.tensor(digests, dtype=torch.int64)
        changes = {"format_version": FORMAT_VERSION, "shared_weights": shared}
        metadata = {_METADATA_KEY: self.description.model_copy(update=changes).model_dump_json()}
        write_atomically(path, safetensors.torch.save(tensors, metadata))


def prepare_to_write(path: Path) -> None:
    if path.is_dir():
        raise BundleError(f"{path} is a folder; --out takes a file, such as model.safetensors")
    require_writable(path)


def _rebuild(description: CheckpointMetadata, weights: dict[str, Tensor]) -> BranchyNetwork:
    design = description.architecture
    if isinstance(design, Architecture):
        return build_network(design, description.score_count, description.preprocessing)

    def modules(kind: str, programs: Sequence[Program]) -> list[Interpreter]:
        return [
            Interpreter(item, {name: weights[f"{kind}.{index}.{name}"] for name in item.weights})
            for index, item in enumerate(programs)
        ]

    stages, heads = modules("stages", design.stages), modules("heads", design.heads)
    return BranchyNetwork(stages, heads, description.preprocessing)
