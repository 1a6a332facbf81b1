"""A plan's speed-up at a card's costs: a forecast, from a table, with nothing run.

The table is timm's, for compiled PyTorch in mixed precision on an RTX 4090, at batch 1,024:
results/benchmark-infer-amp-nchw-pt291-cu128-4090-dynamo.csv, at commit aa4b585.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

# At 224 pixels. Across the table, time is about in proportion to pixels.
IMAGES_PER_SECOND = {
    "mobilenetv4_conv_small": 55_113,
    "resnet18": 24_941,
    "mobilenetv3_large_100": 20_719,
    "efficientnet_b0": 10_786,
    "resnet50": 8_039,
    "densenet121": 6_209,
    "vit_base_patch16_224": 3_376,
}
# ViT-B's, at large batches, in FasterTransformer's tables. It is assumed of the other models too.
INT8_GAIN = 1.6


@dataclass(frozen=True)
class PricedExit:
    # In fp16, as a share of the model's time.
    cost: float
    # Of all the images.
    answers: float
    is_copy: bool = False
    int8: bool = False

    @classmethod
    def of(cls, description: str, model: str, multiply_adds: float, answers: float) -> Self:
        """A copy of the model is priced by `multiply_adds`, its share of the model's."""
        if small := re.match(r"(?!the )(\w+)\S* at (\d+) pixels", description):
            pixels = (int(small[2]) / 224) ** 2
            return cls(pixels * IMAGES_PER_SECOND[model] / IMAGES_PER_SECOND[small[1]], answers)
        return cls(multiply_adds, answers, is_copy=True, int8="in int8" in description)


def forecast(exits: Sequence[PricedExit], with_int8: bool) -> float:
    """Against the model in fp16. A copy that would not pay leaves its images to the model."""
    time, left = 0.0, 1.0
    for item in exits:
        cost = item.cost / (INT8_GAIN if item.int8 and with_int8 else 1)
        if not item.is_copy or cost * left < item.answers:
            time, left = time + cost * left, left - item.answers
    return 1 / (time + left)
