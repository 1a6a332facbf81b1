"""Runs `dfbnet optimize` on real jobs, as a user would, and prints the README's table.

`optimize` sees only a job's `traffic` folder. Its bundle then races the model as it is, and the
model in int8 alone, on `test`, at batch 1, from decoded pixels to answers, by the thread's own
clock. Each finished step is kept in `--work`, so a run that was stopped goes on where it was.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.images.folders import find_images
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.task import Classes, Floats, Mask, task_of
from dfbnet.engines.terminal import run_program
from dfbnet.export.optimizer.result import Optimized, spared_share
from gpu_forecast import forecast
from latency import Arm, load_images, race

DFBNET = Path(sys.executable).with_name("dfbnet")
WARM_UP_RUNS = 5
TABLES = (
    ("Against the model", "Printed", "Against int8", "Spared", "GPU forecast", "With int8"),
    ("Changed", "Changed by int8 alone", "Accuracy", "Recall"),
    ("Exits", "Extra CPU minutes", "Peak GB"),
)


@dataclass(frozen=True)
class Workload:
    folder: str
    title: str
    # As timm's table calls it.
    network: str
    # `{}` stands for the folder.
    model_flags: tuple[str, ...]
    # Each class's share of the traffic, where `test` has other shares.
    class_shares: tuple[float, ...] = ()

    def weights(self, count: int, truth: Classes | None) -> Floats:
        """For each test image, adding up to 1."""
        if not self.class_shares:
            return np.full(count, 1 / count)
        assert truth is not None
        return np.asarray((self.class_shares / np.bincount(truth))[truth])


_VIT, _CUT = "vit_base_patch16_224", ("--resize", "224")
_NO_INT8 = ("--precision", "fp32")
WORKLOADS = {
    "scenes": Workload("scenes", "ViT-B/16, a transformers folder", _VIT, ("{}/model",)),
    "resnet": Workload("imagenet", "ResNet-50", "resnet50", ("timm/resnet50.a1_in1k", *_CUT)),
    "vit": Workload("imagenet", "ViT-B/16", _VIT, ("google/vit-base-patch16-224",)),
    "grocery": Workload(
        "grocery",
        "ResNet-50, an ONNX file",
        "resnet50",
        ("{}/model.onnx", "--labels", "{}/labels.txt", *_CUT),
    ),
    "densenet": Workload(
        "imagenet", "DenseNet-121", "densenet121", ("timm/densenet121.ra_in1k", *_CUT)
    ),
    # `make_jobs.py` builds these.
    "rare": Workload(
        "rare",
        "ResNet-50, with a flag",
        "resnet50",
        ("{}/model.onnx", "--labels", "{}/labels.txt", "--flag", "street=0.2", *_CUT, *_NO_INT8),
        class_shares=(0.98, 0.02),
    ),
    "zero-shot": Workload(
        "scenes",
        "SigLIP, with six prompts",
        _VIT,
        ("google/siglip-base-patch16-224", "--prompts", "{}/prompts.txt", *_NO_INT8),
    ),
    "tags": Workload("scenes", "ViT-B/16, with five tags", _VIT, ("{}/tagger", *_NO_INT8)),
}


def cached(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    result: dict[str, Any] = json.loads(path.read_text())
    return result


def run_optimize(workload: Workload, folder: Path, out: Path, *flags: str) -> dict[str, Any]:
    command = [str(DFBNET), "optimize", *(flag.format(folder) for flag in workload.model_flags)]
    command += ["--data", str(folder / "traffic"), "--out", str(out), "--json", *flags]
    command += ["--device", "cpu"]
    command += ["--keep-scores", str(out.with_name("scores"))]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise DfbnetError(f"optimize failed on {workload.title}")
    cost = {"seconds": usage.ru_utime + usage.ru_stime, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
    return {"result": json.loads(printed), **cost}


@contextmanager
def model_in_int8(bundle: Bundle, traffic: Path) -> Iterator[Chain]:
    """The model alone, quantised as a whole: what a user could do without any exit."""
    import torch

    from dfbnet.export.int8.sample import Int8Sample
    from dfbnet.export.target import ServingTarget
    from dfbnet.export.trial_graphs import TrialGraphs
    from dfbnet.models.checkpoint import Checkpoint
    from dfbnet.models.segments import cut

    manifest = bundle.manifest
    task = task_of(manifest)
    _, main = cut(Checkpoint.load(bundle.path(manifest.checkpoint)).network, task, "fp32")
    sample = Int8Sample.of(traffic, manifest.preprocessing, after_a_search=True)
    ranges = torch.from_numpy(sample.for_ranges)
    shapes = [torch.Size([len(manifest.labels)])]
    with tempfile.TemporaryDirectory() as scratch:
        graphs = TrialGraphs(ServingTarget.choices("onnxruntime", "cpu")[0], Path(scratch))
        graph = graphs.prepare("the model in int8", main, ranges[:2], shapes, ranges)
        del main
        with graphs.opened([graph], [1]) as workspace:
            yield Chain(workspace, task=task)


def run_race(workload: Workload, folder: Path, bundle: Path) -> dict[str, Any]:
    model = Model.load(bundle, device="cpu")
    images, truth = load_images(folder / "test", model.bundle.manifest, no_labels=False)
    main, task = model.load_main_stream(), model.chain.task
    weights = workload.weights(len(images), truth)
    taken, names = np.zeros(len(images), np.intp), ("main", "int8", "cascade")
    ms = dict.fromkeys(names, 0.0)
    answers = {name: np.zeros_like(taken, task.dtype) for name in names}
    with model_in_int8(model.bundle, folder / "traffic") as int8:
        # Images of one weight race together, since an arm's own clock gives only a total.
        groups = [np.flatnonzero(weights == weight) for weight in np.unique(weights)]
        # All at once, as an arm closes its model when it is collected.
        races = [(Arm(main), Arm(replace(main, chain=int8)), Arm(model)) for _ in groups]
        for rows, arms in zip(groups, races, strict=True):
            race(arms, [images[row] for row in rows], WARM_UP_RUNS)
            for name, arm in zip(names, arms, strict=True):
                ms[name] += weights[rows].sum() * 1000 * arm.own_seconds / len(arm.seconds)
                answers[name][rows] = arm.decisions(len(rows))
            taken[rows] = arms[-1].outcomes[: len(rows)]
    flagged = task.flagged(answers["main"]).T
    return {"exit_ratios": np.bincount(taken, weights, len(model.thresholds)).tolist()} | {
        name: {
            "ms": ms[name],
            "changed": weights @ task.differ(own, answers["main"]),
            "accuracy": None if truth is None else weights @ (task.top(own) == truth),
            "recalls": [
                weighted_share(kept[of_main], weights[of_main])
                for kept, of_main in zip(task.flagged(own).T, flagged, strict=True)
            ],
        }
        for name, own in answers.items()
    }


def weighted_share(is_counted: Mask, weights: Floats) -> tuple[float, float]:
    """With its standard error."""
    share = float(np.average(is_counted, weights=weights))
    return share, float(np.linalg.norm(weights * (is_counted - share)) / weights.sum())


def measure(workload: Workload, folder: Path, work: Path) -> list[str]:
    """The job's row in each of the `TABLES`."""
    work.mkdir(parents=True, exist_ok=True)
    run = cached(work / "optimize.json", partial(run_optimize, workload, folder, work / "bundle"))
    raced = cached(work / "race.json", partial(run_race, workload, folder, work / "bundle"))
    main, int8, cascade, ratios = (raced[key] for key in ("main", "int8", "cascade", "exit_ratios"))
    made = Optimized.model_validate(run["result"])

    on_gpu = partial(forecast, workload.network, made.exit_profiles, ratios)
    exits = (f"{name} ({share:.0%})" for name, share in zip(made.exits, ratios, strict=False))
    own_pass = len(find_images(folder / "traffic")) * main["ms"] / 1000
    accuracy = f"{main['accuracy']:.1%} to {cascade['accuracy']:.1%}" if main["accuracy"] else ""
    recalls = (f"{mean:.1%} ± {error:.1%}" for mean, error in cascade.get("recalls", ()))
    rows = (
        f"{main['ms'] / cascade['ms']:.2f}x | {made.speedup:.2f}x "
        f"| {int8['ms'] / cascade['ms']:.2f}x | {spared_share(made.exit_profiles, ratios):.0%} "
        f"| {on_gpu(with_int8=False):.1f}x | {on_gpu(with_int8=True):.1f}x",
        f"{cascade['changed']:.1%} | {int8['changed']:.1%} | {accuracy} | {', '.join(recalls)}",
        f"{'; '.join(exits) or made.obstacle} "
        f"| {(run['seconds'] - own_pass) / 60:.0f} | {run['peak_gb']:.1f}",
    )
    return [f"| `{workload.folder}` | {workload.title} | {row} |" for row in rows]


def show(headings: tuple[str, ...], rows: Sequence[str]) -> None:
    print("| Job | Model |", " | ".join(headings), "|")
    print("| --- " * (len(headings) + 2) + "|", *rows, "", sep="\n")


def jobs(
    data: Annotated[Path, typer.Option(help="A folder for each job, with traffic/ and test/.")],
    work: Annotated[Path, typer.Option(help="Where bundles and results are kept.")],
    only: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(WORKLOADS)}.")] = None,
    rivals: Annotated[bool, typer.Option(hidden=True, help="Int8 alone always races.")] = True,
) -> None:
    """Optimize each job's model on its traffic, and measure the bundle on its test photos."""
    if unknown := set(only or ()) - set(WORKLOADS):
        raise DfbnetError(f"there is no job {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    rows = [
        measure(WORKLOADS[name], data / WORKLOADS[name].folder, work / name)
        for name in only or WORKLOADS
    ]
    for headings, table in zip(TABLES, zip(*rows, strict=True), strict=True):
        show(headings, table)


if __name__ == "__main__":
    run_program(lambda: typer.run(jobs))
