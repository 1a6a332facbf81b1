"""What a new user gets: the wheel, and the built-in model served with no arguments."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from dfbnet.engines.backends.selection import no_gpu_reason
from dfbnet.export import default_bundle
from dfbnet.models import BUNDLED_CHECKPOINT
from helpers import CAT, ROOT, serving


@pytest.mark.slow
def test_the_built_in_model_knows_a_cat_and_serves_without_torch():
    with serving() as client:
        answer = client.post("/classify", content=CAT.read_bytes()).json()
        assert (answer["label"], answer["model"]) == ("cat", "dfb-cifar10")
        if sys.platform == "linux" and client.get("/model").json()["backend"] != "torch":
            assert "libtorch" not in Path(f"/proc/{client.server.pid}/maps").read_text()


@pytest.mark.skipif(not no_gpu_reason(), reason="a GPU would take fp16")
@pytest.mark.slow
def test_a_damaged_default_bundle_is_exported_again():
    segment = next(default_bundle().glob("segment-1.*"))
    whole = segment.read_bytes()
    segment.write_bytes(whole[:100])
    assert default_bundle() == segment.parent
    assert segment.read_bytes() == whole


def test_a_wheel_built_from_the_sdist_holds_every_part_and_nothing_else(tmp_path):
    def build(target, source):
        command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", tmp_path]
        subprocess.run(command, cwd=source, check=True, capture_output=True)

    build("sdist", ROOT)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    build("wheel", next((tmp_path / "source").iterdir()))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {
        path.relative_to(ROOT / part).as_posix()
        for part in ("engines", "models", "export", "server")
        for path in (ROOT / part).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert f"dfbnet/models/{BUNDLED_CHECKPOINT.name}" in packed
    assert BUNDLED_CHECKPOINT.stat().st_size <= 15e6
