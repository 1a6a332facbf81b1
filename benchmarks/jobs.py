"""Runs `dfbnet optimize` on real jobs, as a user would, and prints the README's table.

`optimize` sees only a job's `traffic` folder. Its bundle then races the model alone on `test`, at
batch 1, from decoded pixels to answers. Each finished step is kept in `--work`, so a run that was
stopped goes on where it was.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.manifest import QUANTISED
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.images.folders import shuffled_images
from dfbnet.engines.model import Model
from dfbnet.engines.terminal import run_program
from latency import Arm, load_images, race

DFBNET = Path(sys.executable).with_name("dfbnet")
WARM_UP_RUNS = 5
# The model's own pass over `traffic` is scaled up from this many images.
PASS_IMAGES = 100
# Half of these set the ranges: as many as for an int8 exit.
INT8_IMAGES = 128


@dataclass(frozen=True)
class Workload:
    folder: str
    title: str
    # `{}` stands for the folder.
    model_flags: tuple[str, ...]


WORKLOADS = {
    "scenes": Workload("scenes", "ViT-B/16, a transformers folder", ("{}/model",)),
    "resnet": Workload("imagenet", "ResNet-50", ("timm/resnet50.a1_in1k", "--resize", "224")),
    "vit": Workload("imagenet", "ViT-B/16", ("google/vit-base-patch16-224",)),
    "grocery": Workload(
        "grocery",
        "ResNet-50, an ONNX file",
        ("{}/model.onnx", "--labels", "{}/labels.txt", "--resize", "224"),
    ),
    "densenet": Workload(
        "imagenet", "DenseNet-121", ("timm/densenet121.ra_in1k", "--resize", "224")
    ),
}


def kept(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    result: dict[str, Any] = json.loads(path.read_text())
    return result


def run_optimize(workload: Workload, folder: Path, out: Path, *flags: str) -> dict[str, Any]:
    command = [str(DFBNET), "optimize", *(flag.format(folder) for flag in workload.model_flags)]
    command += ["--data", str(folder / "traffic"), "--out", str(out), "--json", *flags]
    command += ["--keep-scores", str(out.with_name("scores"))]
    started = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise DfbnetError(f"optimize failed on {workload.title}")
    cost = {"seconds": perf_counter() - started, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
    return {**json.loads(printed), **cost}


def export_in_int8(bundle: Path, traffic: Path, out: Path) -> dict[str, Any]:
    """The model alone, quantised as a whole: what a user could do without any exit."""
    from dfbnet.export.exporter import export_bundle

    source = Bundle.open(bundle)
    images = shuffled_images(traffic)[:INT8_IMAGES]
    checkpoint = source.folder / source.manifest.checkpoint.name
    export_bundle(checkpoint, out, "int8", data=images, min_agreement=0)
    return {}


def run_race(folder: Path, bundles: dict[str, tuple[Path, bool]]) -> dict[str, Any]:
    """Each bundle comes with whether its main stream is to run alone."""
    models = {name: Model.load(path, main_only=alone) for name, (path, alone) in bundles.items()}
    arms = {name: Arm(model) for name, model in models.items()}
    images, truth = load_images(folder / "test", models["main"].bundle.manifest, no_labels=False)
    race(list(arms.values()), images, WARM_UP_RUNS)
    main = arms["main"]
    return {
        name: {
            "ms": 1000 * np.mean(arm.seconds),
            "speedup": sum(main.seconds) / sum(arm.seconds),
            "changed": np.mean(np.not_equal(arm.answers, main.answers)),
            "accuracy": np.mean(np.equal(arm.answers[: len(images)], np.asarray(truth))),
            "outcomes": (np.bincount(arm.outcomes) / len(arm.outcomes)).tolist(),
            "answers": arm.answers,
        }
        for name, arm in arms.items()
    }


def time_own_pass(bundle: Path, traffic: Path) -> dict[str, Any]:
    model = Model.load(bundle, main_only=True, threads=usable_cores())
    paths = shuffled_images(traffic)
    started = perf_counter()
    scored = len(list(model.run_files(paths[:PASS_IMAGES], model.thresholds)))
    return {"seconds": (perf_counter() - started) * len(paths) / scored}


def measure(workload: Workload, folder: Path, work: Path, rivals: bool) -> tuple[str, str]:
    """The job's row in each of the two tables."""
    work.mkdir(parents=True, exist_ok=True)
    bundle, traffic = work / "bundle", folder / "traffic"
    made = kept(work / "optimize.json", partial(run_optimize, workload, folder, bundle))
    own_pass = kept(work / "pass.json", partial(time_own_pass, bundle, traffic))
    main_stream = {"main": (bundle, True)}
    race_cascade = partial(run_race, folder, main_stream | {"cascade": (bundle, False)})
    raced = kept(work / "race.json", race_cascade)
    if rivals and made["precision"] in QUANTISED:
        floats, int8 = work / "floats", work / "int8"
        in_floats = partial(run_optimize, workload, folder, floats, "--precision", "fp32")
        kept(work / "floats.json", in_floats)
        kept(work / "int8.json", partial(export_in_int8, floats, traffic, int8))
        others = main_stream | {"floats": (floats, False), "int8": (int8, True)}
        raced = kept(work / "rivals.json", partial(run_race, folder, others)) | raced

    def cell(arm: str) -> str:
        return "{speedup:.2f}x, {changed:.1%}".format(**raced[arm]) if arm in raced else "-"

    name, cascade, main = (
        f"| `{workload.folder}` | {workload.title}",
        raced["cascade"],
        raced["main"],
    )
    return (
        f"{name} | {cascade['speedup']:.2f}x | {made['speedup']:.2f}x | {cascade['changed']:.1%} "
        f"| {main['accuracy']:.1%} to {cascade['accuracy']:.1%} "
        f"| {cell('floats')} | {cell('int8')} |",
        f"{name} | {main['ms']:.0f} | {'; then '.join(made['exits']) or made['obstacle']} "
        f"| {(made['seconds'] - own_pass['seconds']) / 60:.0f} | {made['peak_gb']:.1f} |",
    )


def show(headings: tuple[str, ...], rows: list[str]) -> None:
    print("| Job | Model |", " | ".join(headings), "|")
    print("| --- " * (len(headings) + 2) + "|", *rows, "", sep="\n")


def jobs(
    data: Annotated[Path, typer.Option(help="A folder for each job, with traffic/ and test/.")],
    work: Annotated[Path, typer.Option(help="Where bundles and results are kept.")],
    only: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(WORKLOADS)}.")] = None,
    rivals: Annotated[bool, typer.Option(help="Also without int8 exits, and all in int8.")] = True,
) -> None:
    """Optimize each job's model on its traffic, and measure the bundle on its test photos."""
    if unknown := set(only or ()) - set(WORKLOADS):
        raise DfbnetError(f"there is no job {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    rows = [
        measure(WORKLOADS[name], data / WORKLOADS[name].folder, work / name, rivals)
        for name in only or WORKLOADS
    ]
    results = ("Speed-up", "Forecast", "Changed", "Accuracy", "No int8 exit", "The model in int8")
    show(results, [row for row, _ in rows])
    show(("Model, ms", "Exits", "Extra minutes", "Peak GB"), [row for _, row in rows])


if __name__ == "__main__":
    run_program(lambda: typer.run(jobs))
