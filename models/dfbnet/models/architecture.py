"""The shape of a branchy residual network, as a checkpoint stores it."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from dfbnet.engines.schema import Frozen


class Group(Frozen):
    """Residual blocks at one resolution. Each group after the first halves it."""

    channels: PositiveInt
    blocks: PositiveInt


class Branch(Frozen):
    """A small but complete side path, with a group for each one that the main stream has left."""

    after_groups: NonNegativeInt
    groups: tuple[Group, ...]


class Architecture(Frozen):
    family: Literal["residual"] = "residual"
    stem_channels: PositiveInt
    stem_pool: bool = False
    groups: tuple[Group, ...] = Field(min_length=1)
    branches: tuple[Branch, ...] = ()
    preactivation: bool = False
    # How a shortcut halves the map: a 1x1 convolution of stride 2, or 2x2 average pooling.
    downsampling: Literal["conv", "pool"] = "conv"
    dropout: float = Field(default=0, ge=0, lt=1)

    @model_validator(mode="after")
    def _branches_fit_the_trunk(self) -> Self:
        forks = [branch.after_groups for branch in self.branches]
        if forks != sorted(set(forks)) or any(fork >= len(self.groups) for fork in forks):
            raise ValueError("branches must fork at distinct places, in order, before the end")
        for branch in self.branches:
            remaining = len(self.groups) - branch.after_groups
            if len(branch.groups) != remaining:
                raise ValueError(
                    f"the branch after group {branch.after_groups} needs {remaining} groups"
                )
        return self
