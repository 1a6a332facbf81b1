"""Runs `dfbnet optimize` with a GPU's costs from a table, so its speed-ups are forecasts.

The table is timm's, or the one that `dfbnet doctor --bench --json` measured on a GPU. timm's is
for compiled PyTorch in mixed precision on an RTX 4090, at batch 1,024:
results/benchmark-infer-amp-nchw-pt291-cu128-4090-dynamo.csv, at commit aa4b585.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from dfbnet.engines.cli.settings import validated, with_options
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import run_program
from dfbnet.export.doctor.report import CostTable
from dfbnet.export.optimizer.result import BodyProfile
from dfbnet.export.optimizer.settings import OptimizerSettings
from support.table_costs import TableCosts

COSTS_HELP = "A GPU's costs: `timm`, or a file of `dfbnet doctor --bench --json`."
# At 224 pixels. Across the table, time is about in proportion to pixels.
IMAGES_PER_SECOND = {
    "mobilenetv4_conv_small": 55_113,
    "vit_tiny_patch16_224": 23_699,
    "mobilenetv3_large_100": 20_719,
    "resnet50": 8_039,
    "densenet121": 6_209,
    "vit_base_patch16_224": 3_376,
    # DINOv2-large has this shape.
    "vit_large_patch14_clip_224": 805,
    # The table has these at 518 pixels alone, where attention costs more for each pixel.
    "vit_small_patch14_dinov2": 1_154 * (518 / 224) ** 2,
    "vit_base_patch14_dinov2": 416 * (518 / 224) ** 2,
}


def read_costs(source: str, model: str) -> TableCosts:
    if source == "timm":
        return TableCosts(IMAGES_PER_SECOND, model)
    try:
        table = CostTable.model_validate(json.loads(Path(source).read_bytes())["costs"])
    except (ValueError, KeyError, TypeError) as error:
        raise DfbnetError(f"{source} is not from `dfbnet doctor --bench --json`") from error
    rates = {(row.network, row.size): 1000 / row.ms for row in table.networks if not row.int8}
    at_224 = {name: rate for (name, size), rate in rates.items() if size == 224}
    return TableCosts(at_224, model, at_other_sizes=rates)


def forecast(table: TableCosts, exits: Sequence[BodyProfile], shares: Sequence[float]) -> float:
    """The speed-up over the full model in fp16. A branch on the trunk pays for the trunk."""
    time, left = 0.0, 1.0
    for profile, answers in zip(exits, shares, strict=False):
        time, left = time + table.of_body(profile) * left, left - answers
    return 1 / (time + left)


@with_options(OptimizerSettings)
def optimize(
    *,
    costs: Annotated[str, typer.Option(help=COSTS_HELP)],
    network: Annotated[str, typer.Option(help="The model's name in the table.")],
    **values: Any,
) -> None:
    """Optimize for a GPU that need not be here, with no int8, and print the result as JSON."""
    from dfbnet.export.optimizer import pipeline

    settings = validated(OptimizerSettings, values | {"precision": "fp32"})
    print(pipeline.optimize(settings, read_costs(costs, network)).model_dump_json(indent=2))


if __name__ == "__main__":
    run_program(lambda: typer.run(optimize))
