"""`--as triton`: a model for Triton's Python back end, in a model repository.

    NAME/config.pbtxt, requirements.txt, and any labels
    NAME/VERSION/model.py, bundle/, dfbnet/engines/

It carries the code that runs it, so Triton's environment needs neither dfbnet nor PyTorch.
"""

import logging
import re
from importlib.metadata import requires
from itertools import count
from pathlib import Path

from dfbnet import engines
from dfbnet.engines.backends.selection import DeviceChoice, gpu_obstacle
from dfbnet.engines.bundle.bundle import ENGINES, Bundle
from dfbnet.engines.bundle.contents import engines_built_from
from dfbnet.engines.bundle.files import copy_file, write_atomically, write_together
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images import heic
from dfbnet.export.first_run import places_to_run, run_once
from dfbnet.export.packaging.triton_settings import TritonSettings
from dfbnet.export.packaging.triton_versions import copy_users_files, own_version, record_version
from dfbnet.export.staging import locked_scratch

log = logging.getLogger(__name__)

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
    "pillow",
    "platformdirs",
    "pydantic",
    "safetensors",
}
_GPU_LIBRARIES = {"nvidia-cuda-nvrtc", "nvidia-nvimgcodec-cu13", "nvidia-nvjpeg"}
_HEIC_NOTE = f"# For HEIC images, add {heic.REQUIREMENT}, whose wheels include GPL code."


def write_triton(
    bundle: Bundle, out: Path, settings: TritonSettings, backend: str, device: DeviceChoice
) -> Path:
    """Adds the model to the repository at `out`, or replaces an earlier package of it."""
    if backend == "torch":
        raise DfbnetError("a Triton package has no torch back end; use tensorrt or onnxruntime")
    folder = out / settings.name
    if out.is_file() or (out / "config.pbtxt").exists():
        raise DfbnetError(f"{out} is not a model repository, which has a folder for each model")
    # It may be meant for a card that this machine lacks.
    is_here = device == "cpu" or not gpu_obstacle(device or 0)
    places = places_to_run(*((backend, device) if is_here else ("auto", "cpu")), bundle.precision)
    # Inside the model's folder. Beside it, Triton would take it for a model, and fail to start.
    with locked_scratch(folder) as staging:
        old = own_version(folder)
        version = staging / settings.version
        run_once(copy := _copy(bundle, version / "bundle"), places)
        for path in (code := Path(engines.__file__).parent).rglob("*"):
            if path.is_file() and path.parent.name != "__pycache__":
                copy_file(path, version / "dfbnet" / "engines" / path.relative_to(code))
        write_atomically(version / "model.py", _MODEL.encode())
        record_version(version)
        if old:
            copy_users_files(old, version)

        with_tensorrt = backend == "tensorrt" or (copy.folder / ENGINES).exists()
        needed = [_HEIC_NOTE, *requirements(device != "cpu", with_tensorrt), ""]
        files = settings.label_files | {"requirements.txt": "\n".join(needed).encode()}
        _replace_texts(folder, files | {"config.pbtxt": settings.text.encode()})
        if old:
            old.rename(staging / "old")
        version.rename(folder / settings.version)
    return folder


def requirements(for_gpu: bool = False, with_tensorrt: bool = False) -> list[str]:
    """In the versions that dfbnet itself asks for."""
    names = _LIBRARIES | (_GPU_LIBRARIES if for_gpu else set())
    names |= {"tensorrt"} if with_tensorrt else set()
    lines = [line.partition("; extra ==")[0] for line in requires("dfbnet") or ()]
    # A full install has CUDA's libraries from PyTorch, which Triton's environment lacks.
    runtime = "onnxruntime-gpu[cuda,cudnn]" if for_gpu else "onnxruntime-gpu"
    wanted = (line for line in lines if re.split("[<>=;]", line)[0] in names)
    return [line.replace("onnxruntime-gpu", runtime) for line in wanted]


def _replace_texts(folder: Path, texts: dict[str, bytes]) -> None:
    """The user may have edited what is there, and may still need an earlier edit."""
    for name, content in texts.items():
        if (path := folder / name).exists() and (before := path.read_bytes()) != content:
            copies = (folder / f"{name}.previous{f'-{n}' if n > 1 else ''}" for n in count(1))
            kept = next(copy for copy in copies if not copy.exists() or copy.read_bytes() == before)
            write_atomically(kept, before)
            log.warning("%s has changed; what it held is in %s", path, kept.name)
    write_together({folder / name: content for name, content in texts.items()})


def _copy(bundle: Bundle, folder: Path) -> Bundle:
    """Its current version, with any TensorRT engines that were built for it."""
    for file in bundle.manifest.files:
        copy_file(bundle.path(file), folder / file.name)
        for built in engines_built_from(bundle.folder, [file.name]):
            copy_file(built, folder / ENGINES / built.name)
    # One that was dropped is dropped again at each load, and so still asks for an error budget.
    certificate = bundle.manifest.certificate or bundle.dropped_certificate
    Bundle(folder, bundle.manifest.model_copy(update={"certificate": certificate})).write_manifest()
    return Bundle(folder, bundle.manifest)
