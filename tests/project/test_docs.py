"""The manual's links resolve, its commands parse and its examples run; the last release's too."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import make_commands
import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from pyarrow import parquet
from torch import nn

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.bundle import Bundle
from helpers import PREPROCESSING, ROOT, build_plans, encode, run, save_images, serving
from support.local_ray import local_ray

MANUAL = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
WITH_EXAMPLES = [*MANUAL, *ROOT.glob("tests/released/*/examples.md")]
EXAMPLES = sorted(
    {
        code
        for page in WITH_EXAMPLES
        for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    }
)
TESTED = set()


def each_example(words):
    found = [code for code in EXAMPLES if words in code]
    assert found, words
    TESTED.update(found)
    return pytest.mark.parametrize("code", found, ids=range(len(found)))


def execute(code, folder, **names):
    with chdir(folder):
        exec(code, names)
    return names


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    titles = re.findall(r"^#+ (.*)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_every_file_on_the_map_exists():
    folders = ("engines", "models", "export", "server", "benchmarks", "tests")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    paths = " ".join(f"{path.as_posix()}," for path in files)
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 50
    assert [name for name in named if f"/{name}," not in paths] == []


def test_the_page_of_commands_is_current():
    assert make_commands.PAGE.read_text() == make_commands.page(), "run docs/make_commands.py"


def test_every_command_that_is_shown_parses():
    commands = make_commands.commands()
    start = "|".join(commands)
    text = "".join(page.read_text() for page in WITH_EXAMPLES).replace("\\\n", "")
    shown = re.findall(rf"^(?: +|\$ )?({start})\b(.*)$", text, re.MULTILINE)
    assert len(shown) > 50
    for name, rest in shown:
        commands[name].make_context(name, shlex.split(rest, comments=True))


@pytest.fixture
def folder(own_bundle, pixels, tmp_path):
    """It holds `bundle`, `photos` and the sample images."""
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(pixels[:30]):
        (tmp_path / f"photos/{number:02}.jpg").write_bytes(encode(image, "JPEG"))
    shutil.copytree(ROOT / "benchmarks/samples", tmp_path / "benchmarks/samples")
    return tmp_path


def normalised(pixels, mean=PREPROCESSING.mean, std=PREPROCESSING.std):
    images = torch.from_numpy(np.array(pixels)).permute(0, 3, 1, 2) / 255
    return torchvision.transforms.Normalize(mean, std)(images)


@pytest.mark.slow
@each_example("default_bundle()")
def test_classifying(code, folder):
    assert execute(code, folder)["answer"].label == "cat"


@each_example("classifier.stream(paths)")
def test_streaming(code, folder, capsys):
    (folder / "photos/bad.jpg").write_text("not an image")
    execute(code, folder)
    with Classifier.load(folder / "bundle") as classifier:
        answers = classifier.classify(sorted(folder.glob("photos/*"))[:-1])
    *good, bad = capsys.readouterr().out.splitlines()
    assert good == [f"photos/{n:02}.jpg {answer.label}" for n, answer in enumerate(answers)]
    assert "not an image" in bad


@pytest.mark.slow
@each_example("map_batches")
def test_the_filter_on_ray_data(code, filtering, pixels, tmp_path):
    assert len([line for line in code.splitlines() if line]) <= 10
    (photos := tmp_path / "photos").mkdir()
    (save_images(pixels, photos) / "bad.png").write_text("not an image")
    filtering.bundle.rename(tmp_path / "bundle")
    with Classifier.load(tmp_path / "bundle") as classifier:
        expected = {f"{n}.png" for n, item in enumerate(classifier.classify(pixels)) if item.kept}
    # The cluster only declares its GPU.
    start = "import ray; ray.init(num_cpus=2, num_gpus=1, include_dashboard=False)\n"
    with local_ray() as environment:
        script = [sys.executable, "-c", start + code]
        subprocess.run(script, cwd=tmp_path, env=os.environ | environment, timeout=300, check=True)
    paths = parquet.read_table(tmp_path / "kept")["path"].to_pylist()
    assert {Path(path).name for path in paths} == expected != set()


@each_example("class Cascade")
def test_the_pytorch_module(code, folder, pixels):
    model = execute(code, folder)["Cascade"](folder / "bundle")
    with model.classifier as classifier:
        expected = [answer.probabilities for answer in classifier.classify(pixels[:8])]
        np.testing.assert_allclose(model(normalised(pixels[:8])).softmax(1), expected, atol=1e-5)


@pytest.mark.slow
@each_example("cascade.onnx")
def test_the_onnx_package(code, folder, pixels):
    run("dfbnet", "package", folder / "bundle", "--as", "onnx", "--out", folder / "cascade.onnx")
    # This bundle came from no ONNX file, whose input would have lent its name.
    code = code.replace('"input"', '"images"')
    names = execute(code, folder, onnxruntime=onnxruntime, images=normalised(pixels[:8]).numpy())
    with Classifier.load(folder / "bundle", device="cpu") as classifier:
        expected = [(answer.class_id, answer.exit) for answer in classifier.classify(pixels[:8])]
    assert list(zip(names["logits"].argmax(1), names["exits"], strict=True)) == expected


@pytest.mark.slow
@each_example("tritonclient")
def test_the_triton_client(code, folder):
    with serving() as client:
        names = execute(code.replace("localhost:8000", f"127.0.0.1:{client.server.port}"), folder)
    assert names["result"].as_numpy("scores")[0, 0].endswith(b":3:cat")


@pytest.mark.slow
@each_example("import optimize")
def test_optimizing_a_module(code, folder):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    shutil.rmtree(folder / "bundle")
    result = execute(code, folder, my_module=module)["result"]
    # So few images can prove nothing.
    assert (result.speedup, result.certificate) == (1, None)
    assert Bundle.open(folder / "bundle").manifest.labels == ("cat", "dog")


@pytest.mark.slow
@each_example("export_network(")
def test_exporting_a_network_with_its_own_exits(code, tmp_path):
    names, bundle = execute(code, tmp_path), tmp_path / "bundle"
    (first, second), (early, last) = names["stages"], names["heads"]
    assert first.training

    pixels = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    images = normalised(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    paths = {(0, 0): nn.Sequential(first, early), None: nn.Sequential(first, second, last)}
    # The example leaves the precision to the machine.
    allowed = {"fp32": 1e-5, "fp16": 2e-3}[Bundle.open(bundle).manifest.precision]
    for backend in ("onnxruntime", "torch"):
        with Classifier.load(bundle, backend=backend) as classifier:
            for thresholds, path in paths.items():
                scores = [a.probabilities for a in classifier.classify(pixels, thresholds)]
                expected = path.eval()(images).softmax(dim=1).detach()
                np.testing.assert_allclose(scores, expected, atol=allowed)
    build_plans(Bundle.open(bundle), tmp_path)


def test_no_example_is_left_out():
    assert set(EXAMPLES) == TESTED
