"""`--expect`: reading the user's answers, and finding the preprocessing that gave them."""

import tarfile
from dataclasses import replace

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.geometry_steps import parse_steps
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.export.optimizer import pipeline
from dfbnet.export.optimizer.preprocessing.expect_check import check_answers, check_expected
from dfbnet.export.optimizer.preprocessing.expected_answers import read_expectations
from dfbnet.export.optimizer.preprocessing.expected_images import locate_images
from dfbnet.export.optimizer.preprocessing.search import ExpectedAnswer
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.task_choice import TaskOptions
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.named_preprocessing import IMAGENET
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions, as_options
from dfbnet.models.loaders.pretrained import Pretrained
from dfbnet.models.loaders.questions import Question
from dfbnet.models.networks.network import Normalise
from helpers import metadata_of, save_images

PREPROCESSING = Preprocessing(size=32, resize=32, interpolation="bilinear", **IMAGENET)
LABELS = {"labels": ("cat", "tench, Tinca tinca", "crane", "crane", "f1;mammals;;fox")}
ONE = metadata_of(5, flags=[{"class_id": 0}]).model_copy(update=LABELS)
MANY = metadata_of(5, kind="multi-label", tag_thresholds=[0.5]).model_copy(update=LABELS)
NO_OPTIONS = PreprocessingOptions()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    noise = np.random.default_rng(0).integers(0, 256, (120, 12, 16, 3), np.uint8)
    photos = [Image.fromarray(item).resize((80, 50)) for item in noise]
    return save_images(photos, tmp_path_factory.mktemp("photos"))


@pytest.fixture
def model():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 20)).eval()
    # Or the scale of the pixels would change no label.
    nn.init.normal_(network[1].bias, std=0.1)
    return Pretrained("linear", network, PREPROCESSING)


@pytest.fixture
def teacher(model):
    return Teacher(model)


def answers_by(preprocessing, teacher, folder):
    paths = sorted(folder.glob("*.png"))
    pixels = torch.from_numpy(np.stack([to_pixels(path, preprocessing) for path in paths]))
    logits = teacher.network(Normalise(preprocessing)(pixels))
    is_tagger = teacher.metadata.task.is_multi_label
    raised = logits > 0 if is_tagger else logits == logits.amax(dim=1, keepdim=True)
    answers = (frozenset(map(tuple, row.nonzero().tolist())) for row in raised)
    return list(map(ExpectedAnswer, paths, answers))


def shifted(item):
    return replace(item, answer=frozenset(((n + 1) % 20,) for (n,) in item.answer))


def read(text, metadata, folder):
    (folder / "e.csv").write_bytes(text.encode())
    return read_expectations(folder / "e.csv", metadata)


@pytest.mark.parametrize(
    "text",
    [
        "0.png,cat\n1.png,1\n2.png,crane",
        'file,label\r\n0.png,Cat\r\n\r\n1.png,"tench, Tinca tinca"\r\n2.png, crane\r\n',
        "\ufeffFile;Label\n0.png;cat\n1.png;tench, Tinca tinca\n2.png;crane\n",
        "0.png,cat\n1.png,tench, Tinca tinca\n2.png,crane\n",
        ",image_path,label,prediction\n0,0.png,1,cat\n1,1.png,cat,1\n2,2.png,1,crane",
        ",score,label,path\n0,0.9,cat,0.png\n1,0.8,1,1.png\n2,0.7,crane,2.png\n",
    ],
)
def test_a_file_as_people_save_it(text, tmp_path):
    assert read(text, ONE, tmp_path) == {"0.png": {(0,)}, "1.png": {(1,)}, "2.png": {(2, 3)}}


@pytest.mark.parametrize("text", ["a,b.png\tf1;mammals;;fox", '"a,b.png",f1;mammals;;fox'])
def test_a_delimiter_inside_a_name(text, tmp_path):
    assert read(text, ONE, tmp_path) == {"a,b.png": {(4,)}}


@pytest.mark.parametrize(
    "text",
    [
        "0.png,cat\n0.png,crane\n1.png,",
        "0.png,cat crane\n1.png,",
        "0.png,cat,crane\n1.png,",
        "file,tags,truth\n0.png,cat crane,cat\n1.png,,cat",
        "1.png\n0.png,cat|crane",
        'file,label,tags\n0.png,cat,"[""cat"",""crane""]"\n1.png,cat,[]',
    ],
)
def test_sets_of_tags(text, tmp_path):
    assert read(text, MANY, tmp_path) == {"0.png": {(0,), (2, 3)}, "1.png": set()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\n", "has no rows"),
        ("0.png,cat\n1.png\n", "each must be file,label"),
        ("0.png,dog\n", "the label 'dog'.*--labels"),
        ("0.png,cat\n0.png,crane", "several labels for '0.png'.*--multi-label"),
        ("gone.png,cat\n", "names 'gone.png', which is neither"),
        ("0.png,cat\ne.csv,cat", "names 'e.csv': "),
    ],
)
def test_a_bad_file_is_explained(text, message, teacher, folder, tmp_path):
    (tmp_path / "e.csv").write_text(text)
    teacher.metadata = ONE
    with pytest.raises(DfbnetError, match=message):
        check_expected(teacher, OptimizerSettings("m", folder, tmp_path, expect=tmp_path / "e.csv"))


def test_images_in_shards_and_buckets(folder, tmp_path):
    for shard, names in {"a.tar": ("0.png", "1.png"), "b.tar": ("1.png", "2.png")}.items():
        with tarfile.open(tmp_path / shard, "w") as archive:
            for name in names:
                archive.add(folder / name, f"day/{name}")
    fsspec.filesystem("memory").pipe(f"{tmp_path}/day/3.png", (folder / "3.png").read_bytes())
    (scratch := tmp_path / ".scratch").mkdir()
    for data, names in {
        tmp_path / "a.tar": ["day/0.png", "1.png"],
        tmp_path: ["0.png", "b.tar/day/1.png", f"{tmp_path}/b.tar/day/2.png"],
        f"memory://{tmp_path}": ["day/3.png"],
    }.items():
        found = locate_images(names, tmp_path / "e.csv", data, scratch)
        own = [(folder / name[-5:]).read_bytes() for name in names]
        assert [found[name].read_bytes() for name in names] == own
    with pytest.raises(DfbnetError, match=r"'1\.png', which may be .* write more of its path"):
        locate_images(["1.png"], tmp_path / "e.csv", tmp_path, scratch)


def test_a_stray_answer_is_let_pass(teacher, folder):
    first, *rest = answers_by(PREPROCESSING, teacher, folder)
    assert check_answers(teacher, [shifted(first), *rest], NO_OPTIONS) == (1, 120)


def test_a_few_more_pass_only_as_near_ties(teacher, folder):
    expected = answers_by(PREPROCESSING, teacher, folder)
    pixels = torch.from_numpy(np.stack([to_pixels(item.image, PREPROCESSING) for item in expected]))
    logits, classes = teacher.network(Normalise(PREPROCESSING)(pixels)).topk(2)
    closest_first = (logits[:, 0] - logits[:, 1]).argsort().tolist()

    def with_the_second_class(rows):
        others = {row: frozenset({(int(classes[row, 1]),)}) for row in rows}
        return [replace(item, answer=others.get(n, item.answer)) for n, item in enumerate(expected)]

    stated = PreprocessingOptions.of(PREPROCESSING)
    assert check_answers(teacher, with_the_second_class(closest_first[:2]), stated) == (2, 120)
    for rows in (closest_first[:5], closest_first[-2:]):
        with pytest.raises(DfbnetError, match=f"{len(rows)} of 120 answers differ"):
            check_answers(teacher, with_the_second_class(rows), stated)


def test_an_extra_tag_is_a_difference(model, folder):
    teacher = Teacher(model, asked=TaskOptions(multi_label=True))
    expected = answers_by(PREPROCESSING, teacher, folder)[:40]
    assert check_answers(teacher, expected, NO_OPTIONS) == (0, 40)
    fewer = [replace(item, answer=item.answer - {min(item.answer)}) for item in expected[:26]]
    with pytest.raises(DfbnetError, match="26 of 40 answers differ"):
        check_answers(teacher, [*fewer, *expected[26:]], NO_OPTIONS)


@pytest.mark.parametrize(
    "theirs",
    [
        {"squash": True},
        {"resize": 36, "interpolation": "bicubic"},
        {"channels": "bgr"},
        {"squash": True, "steps": parse_steps("pad=black"), "mean": (0, 0, 0), "std": (1, 1, 1)},
        {"squash": True, "steps": parse_steps("pad=white"), "interpolation": "bicubic"},
        {"squash": True, "steps": parse_steps("crop-height=0.8")},
        {"squash": True, "steps": parse_steps("crop-square"), "interpolation": "opencv-linear"},
        {"squash": True, "mean": (0, 0, 0), "std": (1, 1, 1)},
        {"squash": True, "interpolation": "opencv-linear"},
        {"squash": True, "interpolation": "opencv-linear", "channels": "bgr"},
        {
            "resize": 36,
            "interpolation": "opencv-linear",
            "resize_rounding": "nearest",
            "crop_rounding": "down",
        },
    ],
    ids=str,
)
@pytest.mark.parametrize("has_tags", [False, True])
def test_the_preprocessing_of_the_users_pipeline_is_found_and_adopted(
    theirs, has_tags, model, folder
):
    preprocessing = Preprocessing(**dict(PREPROCESSING) | theirs)
    teacher = Teacher(model, asked=TaskOptions(multi_label=has_tags))
    assert check_answers(teacher, answers_by(preprocessing, teacher, folder), NO_OPTIONS) == (
        0,
        120,
    )
    assert as_options(teacher.metadata.preprocessing) == as_options(preprocessing)


def test_the_users_options_are_never_overruled(teacher, folder):
    preprocessing = PREPROCESSING.model_copy(update={"squash": True})
    with pytest.raises(DfbnetError, match="instead of yours, 0 differ") as refusal:
        check_answers(
            teacher, answers_by(preprocessing, teacher, folder), PreprocessingOptions(squash=False)
        )
    assert str(refusal.value).endswith(as_options(preprocessing))


def test_too_few_answers_settle_no_preprocessing(model, folder):
    teacher = Teacher(replace(model, questions=(Question("", is_about_preprocessing=True),)))
    expected = answers_by(PREPROCESSING, teacher, folder)
    with pytest.raises(DfbnetError, match="for 19 images, and finding the preprocessing takes"):
        check_answers(teacher, expected[:19], NO_OPTIONS)
    squashed = answers_by(PREPROCESSING.model_copy(update={"squash": True}), teacher, folder)
    cropped_or_not = [item for item in expected if item in squashed]
    with pytest.raises(DfbnetError, match=r"fit both --crop and --squash.* more images"):
        check_answers(teacher, (cropped_or_not * 200)[:200], NO_OPTIONS)
    assert check_answers(teacher, expected, NO_OPTIONS) == (0, 120)


def test_labels_that_fit_two_scales_settle_neither(model, folder):
    nn.init.zeros_(model.network[1].bias)
    teacher, theirs = (
        Teacher(model),
        PREPROCESSING.model_copy(update={"mean": (0,) * 3, "std": (1,) * 3}),
    )
    with pytest.raises(DfbnetError, match=r"fit both --std 1 1 1 and --std 0\.0039"):
        check_answers(teacher, answers_by(theirs, teacher, folder), NO_OPTIONS)


def test_another_models_answers_get_the_closest(teacher, folder):
    expected = list(map(shifted, answers_by(PREPROCESSING, teacher, folder)))
    with pytest.raises(DfbnetError, match=r"no usual preprocessing fixes.*order of --labels"):
        check_answers(teacher, expected, NO_OPTIONS)


@pytest.mark.parametrize(
    "words",
    [
        ["--mean", "0.1", "-0.2", "0.3"],
        ["--mean", "0.1,-0.2,0.3"],
        ["--mean=0.1,-0.2,0.3"],
        ["--mean", "[0.1,", "-0.2,", "0.3]"],
        ["--mean", "(0.1, -0.2, 0.3)"],
    ],
    ids=" ".join,
)
def test_a_mean_with_commas_or_spaces(words, command, monkeypatch):
    def run(settings):
        raise DfbnetError(f"{settings.model} {settings.mean} {settings.std}")

    monkeypatch.setattr(pipeline, "optimize", run)
    printed = command("optimize", *words, "a,b.onnx", "--std", "1,2,3", "--out", "b", status=1)
    assert "a,b.onnx (0.1, -0.2, 0.3) (1.0, 2.0, 3.0)" in printed.err


@pytest.mark.parametrize("numbers", ["0.1,0.2", "0.1,0.2,0.3,0.4"])
def test_a_mean_of_another_length_is_refused(numbers, command):
    assert "three numbers" in command("attach", "m", "--mean", numbers, "--out", "b", status=2).err
