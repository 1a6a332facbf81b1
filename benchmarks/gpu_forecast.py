"""A plan's speed-up at a card's costs: a forecast, from a table, with nothing run.

The table is timm's, for compiled PyTorch in mixed precision on an RTX 4090, at batch 1,024:
results/benchmark-infer-amp-nchw-pt291-cu128-4090-dynamo.csv, at commit aa4b585.
"""

from collections.abc import Sequence

from dfbnet.export.optimizer.costs import TableCosts
from dfbnet.export.optimizer.result import BodyProfile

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


def forecast(
    model: str, exits: Sequence[BodyProfile], exit_ratios: Sequence[float], with_int8: bool
) -> float:
    """Against the model in fp16. A copy that would not pay leaves its images to the model."""
    table = TableCosts(IMAGES_PER_SECOND, model, INT8_GAIN if with_int8 else 1)
    time, left = 0.0, 1.0
    for profile, answers in zip(exits, exit_ratios, strict=False):
        cost = table.of_body(profile)
        if profile.small_network or cost * left < answers:
            time, left = time + cost * left, left - answers
    return 1 / (time + left)
