"""The shape of an early-exit ResNet or DenseNet, as a checkpoint stores it."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from dfbnet.engines.validation import Frozen


class Group(Frozen):
    """Residual blocks or dense layers at one resolution, which is half that of the group before."""

    # The width of a residual block's output, or a dense layer's growth rate.
    channels: PositiveInt
    blocks: PositiveInt


class Branch(Frozen):
    """A small but complete side path, with a group for each one that the full model has left."""

    after_groups: NonNegativeInt
    groups: tuple[Group, ...]


class Architecture(Frozen):
    family: Literal["residual", "dense"] = "residual"
    stem_channels: PositiveInt
    stem_pool: bool = False
    # As for ImageNet: a 7x7 convolution and a 3x3 max pool, each of stride 2.
    large_stem: bool = False
    groups: tuple[Group, ...] = Field(min_length=1)
    branches: tuple[Branch, ...] = ()
    preactivation: bool = False
    bottleneck: bool = False
    # The share of its maps that a dense transition keeps.
    compression: float = Field(default=1, gt=0, le=1)
    # How a shortcut halves the map: a 1x1 convolution of stride 2, or 2x2 average pooling.
    downsampling: Literal["conv", "pool"] = "conv"
    dropout: float = Field(default=0, ge=0, lt=1)

    @property
    def exits(self) -> int:
        return len(self.branches) + 1

    @property
    def activates_first(self) -> bool:
        return self.preactivation or self.family == "dense"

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
