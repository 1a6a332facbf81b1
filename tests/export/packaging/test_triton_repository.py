"""What `dfbnet package --as triton` writes. test_real_triton.py runs it."""

import json
import shutil

import pytest
from packaging.requirements import Requirement

from dfbnet.engines.backends.selection import no_gpu_reason
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.ownership import RECORD
from dfbnet.engines.model import Model
from dfbnet.engines.triton.config import read_fields
from dfbnet.export.packaging import triton_package
from dfbnet.export.packaging.triton_settings import TritonSettings
from helpers import PREPROCESSING, ROOT, certify_by_hand, edit_manifest
from interruptions import RENAMES, interrupted
from stored_images import write_files

THEIRS = """
name: "shoes"
platform: "tensorrt_plan"
default_model_filename: "shoes.plan"
max_batch_size: 16
input { name: "x" data_type: TYPE_FP32 dims: [3, 12, 12] reshape { shape: [432] } }
output { name: "y" data_type: TYPE_FP32 dims: [6] label_filename: "names.txt" }
version_policy { specific { versions: [2, 7] } }
instance_group { count: 2 kind: KIND_GPU gpus: [1] profile: "0" }
dynamic_batching { max_queue_delay_microseconds: 500 }
"""


@pytest.fixture
def package(command, own_bundle, tmp_path):
    edit_manifest(own_bundle, onnx_signature={"output_shape": [6], "output_name": "y"})

    def call(*arguments, config=None, **options):
        if config:
            (tmp_path / "config.pbtxt").write_text(config)
            arguments = (*arguments, "--triton-config", tmp_path / "config.pbtxt")
        out = ("--out", tmp_path / "models")
        return command("package", own_bundle, "--as", "triton", *out, *arguments, **options)

    return call


def test_what_clients_and_operators_chose_is_kept_and_the_old_back_ends_is_not(package, tmp_path):
    (tmp_path / "names.txt").write_text("their names")
    assert "specific to your model: default_model_filename" in package(config=THEIRS).err
    folder = tmp_path / "models" / "shoes"
    fields = read_fields(folder / "config.pbtxt")
    assert (fields["backend"], fields["max_batch_size"]) == ("python", 16)
    assert fields["dynamic_batching"] == {"max_queue_delay_microseconds": "500"}
    assert fields["instance_group"] == [{"count": 2, "kind": "KIND_GPU", "gpus": [1]}]
    assert not {"platform", "default_model_filename", "reshape"} & {*fields, *fields["input"][0]}
    assert (folder / "names.txt").read_text() == "their names"
    assert (folder / "7" / "model.py").is_file()
    package("--device", "cpu", config=THEIRS)
    assert read_fields(folder / "config.pbtxt")["instance_group"] == [{"kind": "KIND_CPU"}]


@pytest.mark.parametrize("arguments", [(), ("--fixed-thresholds",)])
def test_only_fixed_thresholds_keep_the_response_cache(package, own_bundle, tmp_path, arguments):
    certify_by_hand(own_bundle, (0.5, 0.5, 0.0))
    printed = package(*arguments, config=THEIRS + "response_cache { enable: true }")
    fields, is_fixed = read_fields(tmp_path / "models" / "shoes" / "config.pbtxt"), bool(arguments)
    assert ("response_cache" in fields) == ("fixed_thresholds" in fields["parameters"]) == is_fixed
    assert ("keeps an error budget" in printed.out) != is_fixed


def test_the_output_means_what_the_onnx_files_did(package, own_bundle):
    assert "gives logits" in package(config=THEIRS).out
    signature = {"output_shape": [6], "output_kind": "probabilities"}
    edit_manifest(own_bundle, onnx_signature=signature)
    assert "Give --triton-output" in package(config=THEIRS, status=1).err
    edit_manifest(own_bundle, onnx_signature=signature | {"output_name": "y"})
    assert "gives probabilities" in package(config=THEIRS).out
    assert "gives logits" in package("--triton-output", "logits", config=THEIRS).out


def test_only_a_model_that_dfbnet_wrote_is_replaced(package, tmp_path, own_bundle):
    (theirs := tmp_path / "models" / "shoes" / "1").mkdir(parents=True)
    assert "out of the repository" in package(config=THEIRS, status=1).err
    package()
    edit_manifest(own_bundle, thresholds=[0.1, 0.2, 0.3])
    package()
    assert sorted(path.name for path in theirs.parents[1].iterdir()) == ["shoes", "tiny-fp32"]
    manifest = theirs.parents[1] / "tiny-fp32" / "1" / "bundle" / "manifest.json"
    assert json.loads(manifest.read_text())["thresholds"] == [0.1, 0.2, 0.3]


def contents(folder):
    """Without what is hidden in the model's own folder."""
    paths = (*folder.glob("[!.]*"), *folder.glob("[!.]*/**/*"))
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.fixture
def model(package, tmp_path):
    package()
    return tmp_path / "models" / "tiny-fp32"


def append(path, text):
    path.write_text(edited := path.read_text() + text)
    return edited


def test_edited_settings_stay_and_dfbnets_own_are_replaced(package, model, own_bundle):
    edited = append(model / "config.pbtxt", "instance_group { count: 3 }\n")
    (model / "environment.tar.gz").touch()
    for labels in ("abcdef", "uvwxyz"):
        edit_manifest(own_bundle, labels=[*labels])
        package()
        assert (model / "config.pbtxt").read_text() == edited
        assert (model / "labels.txt").read_text().split() == [*labels]
    assert (model / "environment.tar.gz").exists()
    assert not any(model.glob("*.previous*"))


def test_edits_that_a_new_package_would_undo_stop_it(package, model):
    names = ("config.pbtxt", "requirements.txt", "1/model.py", "1/bundle/manifest.json")
    for name in names:
        append(model / name, "\n")
    before = contents(model)
    message = package("--device", "cpu", status=1).err
    assert contents(model) == before
    for name in names:
        assert name in message
        (model / name).unlink()
    package("--device", "cpu")


def test_the_users_config_is_not_replaced_by_a_first_package(package, tmp_path):
    write_files(folder := tmp_path / "models" / "shoes", {"config.pbtxt": THEIRS.encode()})
    assert "would overwrite config.pbtxt" in package(config=THEIRS, status=1).err
    assert contents(folder) == {folder / "config.pbtxt": THEIRS.encode()}


def test_a_package_of_5f0f3d1_gets_new_requirements_and_keeps_the_old(package, model):
    (model / "1" / RECORD).unlink()
    (model / "requirements.txt").write_text("pi-heif")
    package()
    assert "pi-heif" not in (model / "requirements.txt").read_text()
    assert (model / "requirements.txt.previous").read_text() == "pi-heif"


def test_added_folders_and_links_stay_as_they_are(package, model):
    (model / "1/keys").mkdir(0o700)
    (model / "1/link").symlink_to("keys")
    stale, theirs = "1/__pycache__/model.cpython-311.pyc", "1/bundle/previous.json"
    write_files(model, {stale: b"stale", theirs: b"mine"})
    package()
    assert (model / "1/link").readlink().name == "keys"
    assert (model / "1/keys").stat().st_mode & 0o777 == 0o700
    assert [(model / name).exists() for name in (stale, theirs)] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "failed"])
def test_no_step_loses_the_model_or_the_users_files(how, model, own_bundle, monkeypatch):
    def write():
        bundle = Bundle.open(own_bundle)
        settings = TritonSettings.own(bundle.manifest, "auto", None)
        triton_package.write_triton(bundle, model.parent, settings, "auto", None)

    monkeypatch.setattr(triton_package, "run_once", lambda *_: None)
    write_files(model, {"1/notes.txt": b"mine"})
    edit_manifest(own_bundle, labels=[*"abcdef"])
    before = contents(model)
    for has_succeeded in interrupted(write, model, how, RENAMES):
        left, has_version = contents(model), (model / "1").exists()
        write()
        assert (model / "1/notes.txt").read_text() == "mine"
        assert {path.name for path in model.glob(".*")} == {".lock"}
        if how == "failed":
            assert left == (contents(model) if has_succeeded else before)
        # Triton never finds one version's labels beside the other's model.
        assert not has_version or left in (before, contents(model))


@pytest.mark.parametrize("has_record", [True, False], ids=["now", "5f0f3d1"])
def test_only_dfbnets_own_files_leave_a_version(package, tmp_path, own_bundle, has_record):
    package()
    folder = tmp_path / "models" / "tiny-fp32"
    theirs = ("1/notes.txt", "1/bundle/weights.202501150930.h5", ".staging-photos/cat.jpg")
    write_files(folder, dict.fromkeys(theirs, b"mine"))
    old = next(folder.glob("1/bundle/checkpoint.*"))
    if not has_record:
        (folder / "1" / RECORD).unlink()
    other = ROOT / "tests/released/a5c0561/fp32"
    edit_manifest(shutil.copytree(other, own_bundle, dirs_exist_ok=True), name="tiny-fp32")
    if not has_record:
        # Nothing says whether the user edited these.
        assert "would overwrite config.pbtxt, labels.txt" in package(status=1).err
        for name in ("config.pbtxt", "labels.txt"):
            (folder / name).unlink()
    package()
    assert not old.exists()
    package()
    assert [(folder / name).read_bytes() for name in theirs] == [b"mine"] * 3


@pytest.mark.parametrize("has_record", [True, False], ids=["now", "5f0f3d1"])
def test_a_version_that_the_user_copied_is_theirs(package, tmp_path, has_record):
    package()
    folder = tmp_path / "models" / "tiny-fp32"
    if not has_record:
        (folder / "1" / RECORD).unlink()
    copy = shutil.copytree(folder / "1", folder / "2")
    assert f"{copy} was not written by dfbnet" in package(status=1).err
    assert (copy / "model.py").exists()


def test_unless_it_is_for_a_cpu_it_requires_cudas_libraries(package, tmp_path):
    def required(*arguments):
        package(*arguments)
        lines = (tmp_path / "models/tiny-fp32/requirements.txt").read_text().splitlines()
        found = (Requirement(line) for line in lines if not line.startswith("#"))
        linux = {"sys_platform": "linux", "platform_machine": "x86_64"}
        return {r.name: r.extras for r in found if not r.marker or r.marker.evaluate(linux)}

    on_gpu, on_cpu = required(), required("--device", "cpu")
    assert (on_gpu["onnxruntime-gpu"], on_cpu["onnxruntime-gpu"]) == ({"cuda", "cudnn"}, set())
    decoder = {"nvidia-cuda-nvrtc", "nvidia-nvimgcodec-cu13", "nvidia-nvjpeg"}
    assert on_gpu.keys() - on_cpu.keys() == decoder
    assert not any("heif" in name for name in on_gpu)


def test_opencv_is_required_only_if_used_and_in_a_version_for_numpy_1(
    package, own_bundle, tmp_path
):
    file = tmp_path / "models/tiny-fp32/requirements.txt"
    package()
    assert "opencv" not in file.read_text()
    changed = PREPROCESSING.model_dump() | {"interpolation": "opencv-linear"}
    edit_manifest(own_bundle, preprocessing=changed)
    package()
    assert "opencv-python-headless>=4.11,<4.12" in file.read_text().splitlines()


@pytest.mark.skipif(not no_gpu_reason(), reason="needs a machine with no GPU")
def test_it_may_be_for_a_gpu_that_is_elsewhere(package, tmp_path):
    package("--device", "1", "--backend", "tensorrt")
    fields = read_fields(tmp_path / "models" / "tiny-fp32" / "config.pbtxt")
    assert fields["instance_group"] == [{"kind": "KIND_GPU", "gpus": [1]}]
    assert fields["parameters"] == {"backend": {"string_value": "tensorrt"}}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"shoes"', '"../shoes"', "must be a plain file name"),
        ('"names.txt"', '"../names.txt"', "must be a plain file name"),
        ("dims: [6]", "dims: [1000]", "gives 6 scores"),
    ],
)
def test_a_config_that_does_not_fit_writes_nothing(package, tmp_path, old, new, message):
    assert message in package(config=THEIRS.replace(old, new), status=1).err
    assert not (tmp_path / "models").exists()


def test_a_name_with_slashes_becomes_one_folder(package, own_bundle, tmp_path):
    edit_manifest(own_bundle, name='../acme/"shoes"')
    package()
    (folder,) = (tmp_path / "models").iterdir()
    assert read_fields(folder / "config.pbtxt")["name"] == folder.name == "_._acme_shoes_"


@pytest.mark.slow
def test_tensorrt_engines_travel_with_it(stand_in, package, own_bundle, tmp_path):
    stand_in("cuda-bindings")
    Model.load(own_bundle, backend="tensorrt").close()
    built = {path.name: path.read_bytes() for path in own_bundle.glob("engines/*.plan")}
    assert "Building segment" not in package("--device", "0").err
    folder = tmp_path / "models" / "tiny-fp32"
    assert len(built) == 3
    assert "tensorrt>=10.1" in (folder / "requirements.txt").read_text().splitlines()
    assert {n: (folder / "1/bundle/engines" / n).read_bytes() for n in built} == built
    assert read_fields(folder / "config.pbtxt")["instance_group"][0]["gpus"] == [0]
