"""What an attached model does with classes that neither `attach` nor `calibrate` saw."""

import json
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.terminal import run_program


def run(program: str, *arguments: object) -> str:
    command = [str(Path(sysconfig.get_path("scripts"), program)), *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    # `evaluate` prints its figures, and then fails if they contradict the certificate.
    if done.returncode and not (arguments[0] == "evaluate" and done.stdout):
        raise DfbnetError(f"{program} {arguments[0]} failed")
    return done.stdout


def linked(target: Path, sources: list[Path]) -> Path:
    target.mkdir()
    for number, source in enumerate(sources):
        (target / str(number)).symlink_to(source.resolve(), target_is_directory=True)
    return target


def unseen(
    data: Annotated[Path, typer.Option(help="With train/, calibration/ and test/, by class.")],
    leave_out: Annotated[list[str], typer.Option(help="A class folder; repeat it for more.")],
    model: str = "timm/resnet50.a1_in1k",
    branch_from: str = "timm/resnet18.a1_in1k",
    max_disagreement: float = 0.03,
    int8_branches: bool = True,
) -> None:
    """Attach and calibrate without some classes, then count the changed answers on them."""

    def classes(part: str, left_out: bool) -> list[Path]:
        folders = sorted(path for path in (data / part).iterdir() if path.is_dir())
        if missing := set(leave_out) - {path.name for path in folders}:
            raise DfbnetError(f"{data / part} has no folder {min(missing)}")
        return [path for path in folders if (path.name in leave_out) == left_out]

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        checkpoint, bundle = work / "model.safetensors", work / "bundle"
        train, calibration = (linked(work / p, classes(p, False)) for p in ("train", "calibration"))
        # None of their images was used, whichever part it lies in.
        others = [path for part in ("train", "test") for path in classes(part, True)]
        strangers = linked(work / "unseen", others)
        run(
            "dfbnet",
            "attach",
            model,
            "--branch-from",
            branch_from,
            "--data",
            train,
            "--out",
            checkpoint,
        )
        precision = ("--precision", "int8-branches", "--data", train) if int8_branches else ()
        run("export-engines", checkpoint, "--out", bundle, *precision)
        goal = ("--max-disagreement", max_disagreement)
        found = json.loads(
            run("dfbnet", "calibrate", bundle, "--data", calibration, *goal, "--json")
        )
        own = ("--thresholds", ",".join(map(str, found["thresholds"])))
        report = json.loads(
            run("dfbnet", "evaluate", bundle, "--data", strangers, "--no-labels", *own, "--json")
        )
    (row,) = report["rows"]
    print(f"Thresholds {own[1]}, which give {found['speedup']:.2f}x on the classes that were seen")
    print(
        f"Of {report['images']} images of the other classes, {sum(row['exit_ratios'][:-2]):.1%} "
        f"left early and {row['disagreement']:.1%} changed their answer"
    )


if __name__ == "__main__":
    run_program(lambda: typer.run(unseen))
