"""A trained branch that may or may not be kept."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class BranchCandidate:
    description: str
    # The main stream's steps before the fork. 0 is the pixels.
    fork: int
    # As shares of the main stream's time: the trunk up to the fork, and the branch itself.
    trunk_cost: float
    cost: float
    body: nn.Module
    classifier: nn.Linear
    # For the last of the images, none of which the branch had seen when it scored them.
    held_out_logits: Tensor
