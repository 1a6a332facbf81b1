"""`dfbnet optimize` and `dfbnet attach`. torch is imported only once they run."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.cli import options
from dfbnet.engines.errors import DfbnetError
from dfbnet.export.optimizer import flags, interface
from dfbnet.export.optimizer.summary import summarise_attach, summarise_optimize
from dfbnet.export.target import ServingTarget, on_first_that_works

# `attach` proves nothing. It chooses exits for the first bound, and thresholds for the second.
_USUAL_BOUND, _DEFAULT_THRESHOLDS_CHANGE = 0.02, 0.01


def optimize(
    model: flags.Model,
    data: flags.Data,
    out: Annotated[Path, Option(help="The bundle folder to write, or to replace.")],
    max_disagreement: Annotated[
        float, Option(help="The share of answers that may change.")
    ] = _USUAL_BOUND,
    confidence: Annotated[float, Option(help="The probability that the bound holds.")] = 0.95,
    precision: Annotated[
        Precision | None,
        Option(help="By default fp16 with a GPU and fp32 without, and int8 branches if they pay."),
    ] = None,
    report: Annotated[Path | None, Option(help="Write an HTML page here.", dir_okay=False)] = None,
    as_json: options.JsonOption = False,
    weights: flags.Weights = None,
    ema: flags.Ema = True,
    labels: flags.Labels = None,
    expect: flags.Expect = None,
    branch_from: flags.BranchFrom = None,
    epochs: flags.Epochs = interface.EPOCHS,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    batch_size: flags.BatchSize = None,
    threads: options.ThreadsOption = None,
    keep_scores: flags.KeepScores = None,
    size: flags.Size = None,
    width: flags.Width = None,
    resize: flags.Resize = None,
    squash: flags.Squash = None,
    interpolation: flags.Interpolation = None,
    crop_rounding: flags.CropRounding = None,
    mean: flags.Levels = None,
    std: flags.Levels = None,
    channels: flags.Channels = None,
    exact_resize: options.ExactResizeOption = False,
) -> None:
    """Make your classifier cheaper to serve: add early exits, export them, and prove a bound."""
    # Each flag is the Python argument of the same name.
    arguments = {name: value for name, value in locals().items() if value is not None}
    arguments["device"] = options.parse_device(device)
    del arguments["as_json"]
    result = interface.optimize(**arguments)
    echo(result.model_dump_json(indent=2) if as_json else summarise_optimize(result))


def attach(
    model: flags.Model,
    data: flags.Data,
    out: Annotated[Path, Option(help="The checkpoint to write.")],
    precision: Annotated[
        Precision | None,
        Option(help="What it will be exported in. By default fp16 with a GPU, fp32 without."),
    ] = None,
    weights: flags.Weights = None,
    ema: flags.Ema = True,
    labels: flags.Labels = None,
    expect: flags.Expect = None,
    branch_from: flags.BranchFrom = None,
    epochs: flags.Epochs = interface.EPOCHS,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    batch_size: flags.BatchSize = None,
    threads: options.ThreadsOption = None,
    keep_scores: flags.KeepScores = None,
    size: flags.Size = None,
    width: flags.Width = None,
    resize: flags.Resize = None,
    squash: flags.Squash = None,
    interpolation: flags.Interpolation = None,
    crop_rounding: flags.CropRounding = None,
    mean: flags.Levels = None,
    std: flags.Levels = None,
    channels: flags.Channels = None,
) -> None:
    """The first step of `optimize` alone: add early exits, and write a checkpoint."""
    from dfbnet.engines.calibration.certify import Goal
    from dfbnet.engines.calibration.uncertified import fastest_within
    from dfbnet.export.optimizer.job import WORTHWHILE, Job, work_folders
    from dfbnet.models.checkpoint import prepare_to_write
    from dfbnet.models.sources.pretrained import ModelRequest
    from dfbnet.models.sources.recipes import RecipeFlags

    prepare_to_write(out)
    for flag, given in {"--weights": weights, "MODEL": Path(model)}.items():
        if given and out.resolve() == given.resolve():
            raise DfbnetError(f"--out is the {flag} file, which would be lost; choose another")
    place = options.parse_device(device)
    targets = ServingTarget.choices(backend, place, precision, False, batch_size, threads)
    recipe = RecipeFlags(
        size, width, resize, squash, interpolation, crop_rounding, mean, std, channels
    )
    with work_folders(out, keep_scores) as folders:
        request = ModelRequest(model, weights, recipe, ema)
        job = Job.open(request, None, data, labels, expect, targets[0].gpu)
        goal = Goal("disagreement", _USUAL_BOUND, 0.95)
        attached, bench = on_first_that_works(
            targets, lambda target: job.search(branch_from or (), target, goal, epochs, folders)
        )
        plan, used, thresholds = attached.plan, attached.used_images, None
        if plan and plan.speedup >= WORTHWHILE:
            (found,) = fastest_within(
                plan.record, plan.costs, [_DEFAULT_THRESHOLDS_CHANGE]
            ).values()
            thresholds = found[0]
        (checkpoint := job.checkpoint(plan, used, thresholds)).save(out)
    exported_in = bench.target.bundle_precision(bool(checkpoint.description.int8_exits))
    unused = len(job.traffic.images) - used
    echo(summarise_attach(attached, bool(thresholds), job.checked, unused, exported_in, data, out))
