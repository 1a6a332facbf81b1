"""`--as triton`: a model for Triton's Python back end, in a model repository.

    NAME/config.pbtxt, requirements.txt, and any labels
    NAME/VERSION/model.py, bundle/, dfbnet/engines/

It carries the code that runs it, so Triton's environment needs neither dfbnet nor PyTorch.
"""

import re
import shutil
import tempfile
from importlib.metadata import requires
from pathlib import Path

from dfbnet import engines
from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.bundle.bundle import ENGINES, Bundle
from dfbnet.engines.errors import DfbnetError
from dfbnet.export.first_run import places_to_run, run_once
from dfbnet.export.packaging.triton_settings import HEADER, TritonSettings

_MODEL = '''"""Runs ./bundle with the copy of dfbnet.engines beside it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from dfbnet.engines.triton.python_model import TritonPythonModel
'''
# What that imports. NumPy is left to Triton, whose Python back end is built for one.
_LIBRARIES = {
    "cuda-bindings",
    "cykooz-resizer",
    "filelock",
    "msgspec",
    "onnxruntime",
    "onnxruntime-gpu",
    "pi-heif",
    "pillow",
    "platformdirs",
    "pydantic",
    "safetensors",
}


def write_triton(
    bundle: Bundle, out: Path, settings: TritonSettings, backend: str, device: DeviceChoice
) -> Path:
    """Adds the model to the repository at `out`, or replaces it. Returns its folder."""
    if backend == "torch":
        raise DfbnetError("a Triton package has no torch back end; use tensorrt or onnxruntime")
    places, folder = places_to_run(backend, device, bundle.precision), out / settings.name
    _require_free(out, folder)
    out.mkdir(parents=True, exist_ok=True)
    # Triton passes over a hidden folder.
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=out) as staging:
        staged = Path(staging, "new")
        version = staged / settings.version
        run_once(_copy(bundle, version / "bundle"), places)
        code, not_code = Path(engines.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(code, version / "dfbnet" / "engines", ignore=not_code)
        (version / "model.py").write_text(_MODEL)
        (staged / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements()))
        for name, content in settings.label_files.items():
            (staged / name).write_bytes(content)
        (staged / "config.pbtxt").write_text(settings.text, encoding="utf-8")
        if folder.exists():
            folder.rename(Path(staging, "old"))
        return staged.rename(folder)


def requirements() -> list[str]:
    """In the versions that dfbnet itself asks for."""
    return [line for line in requires("dfbnet") or () if re.split("[<>=;]", line)[0] in _LIBRARIES]


def _require_free(out: Path, folder: Path) -> None:
    if out.is_file() or (out / "config.pbtxt").exists():
        raise DfbnetError(f"{out} is not a model repository, which has a folder for each model")
    config = folder / "config.pbtxt"
    if folder.exists() and not (
        config.is_file() and HEADER.strip().encode() in config.read_bytes()
    ):
        raise DfbnetError(
            f"{folder} was not written by dfbnet, and may hold your only copy of that model; "
            "move it out of the repository, or choose another --out"
        )


def _copy(bundle: Bundle, folder: Path) -> Bundle:
    """Its current version, with any TensorRT engines that were built for it."""
    folder.mkdir(parents=True)
    for file in bundle.manifest.files:
        shutil.copyfile(bundle.path(file), folder / file.name)
        for built in bundle.folder.glob(f"{ENGINES}/{Path(file.name).stem}.*"):
            (folder / ENGINES).mkdir(exist_ok=True)
            shutil.copyfile(built, folder / ENGINES / built.name)
    (copy := Bundle(folder, bundle.manifest)).write_manifest()
    return copy
