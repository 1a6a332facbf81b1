"""`--as triton`: a model for Triton's Python back end, in a model repository.

    NAME/config.pbtxt, requirements.txt, and any labels
    NAME/VERSION/model.py, bundle/, dfbnet/engines/

The package carries the code that runs it, so Triton's environment needs neither dfbnet nor PyTorch.
"""

import re
from importlib.metadata import requires
from pathlib import Path

from dfbnet import engines
from dfbnet.engines.backends.selection import DeviceChoice, no_gpu_reason
from dfbnet.engines.bundle.bundle import ENGINES, Bundle
from dfbnet.engines.bundle.files import copy_file, write_atomically
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images import heic
from dfbnet.engines.images.resizing import is_opencv
from dfbnet.export.first_run import places_to_run, run_once
from dfbnet.export.packaging.triton_settings import TritonSettings
from dfbnet.export.packaging.triton_versions import finish_or_undo, install, own_version
from dfbnet.export.staging import copy_bundle, locked_scratch

_MODEL = '''"""Runs ./bundle with the copy of dfbnet.engines beside it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from dfbnet.engines.triton.python_model import TritonPythonModel
'''
# What that code imports. NumPy is left to Triton, whose Python back end is built for one.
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
# With a later one, pip would replace Triton's NumPy 1.26.
_OPENCV = "opencv-python-headless>=4.11,<4.12"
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
    # The package may be meant for a GPU that this machine lacks.
    is_here = device == "cpu" or not no_gpu_reason(device or 0)
    places = places_to_run(*((backend, device) if is_here else ("auto", "cpu")), bundle.precision)
    # Inside the model's folder. Beside it, Triton would take it for a model, and fail to start.
    with locked_scratch(folder) as staging:
        finish_or_undo(folder, staging)
        old, staged = own_version(folder), staging / "model"
        version = staged / settings.version
        run_once(copy := copy_bundle(bundle, version / "bundle"), places)
        for path in (code := Path(engines.__file__).parent).rglob("*"):
            if path.is_file() and path.parent.name != "__pycache__":
                copy_file(path, version / "dfbnet" / "engines" / path.relative_to(code))
        write_atomically(version / "model.py", _MODEL.encode())

        with_tensorrt = backend == "tensorrt" or (copy.folder / ENGINES).exists()
        opencv = [_OPENCV] if is_opencv(bundle.manifest.preprocessing.interpolation) else []
        needed = [_HEIC_NOTE, *requirements(device != "cpu", with_tensorrt), *opencv, ""]
        files = settings.label_files | {"requirements.txt": "\n".join(needed).encode()}
        for name, content in (files | {"config.pbtxt": settings.text.encode()}).items():
            write_atomically(staged / name, content)
        install(staged, folder, old)
    return folder


def requirements(for_gpu: bool = False, with_tensorrt: bool = False) -> list[str]:
    """The package's requirements, in the versions that dfbnet itself asks for."""
    names = _LIBRARIES | (_GPU_LIBRARIES if for_gpu else set())
    names |= {"tensorrt"} if with_tensorrt else set()
    lines = [line.partition("; extra ==")[0] for line in requires("dfbnet") or ()]
    # A full install has CUDA's libraries from PyTorch, which Triton's environment lacks.
    runtime = "onnxruntime-gpu[cuda,cudnn]" if for_gpu else "onnxruntime-gpu"
    wanted = (line for line in lines if re.split("[<>=;]", line)[0] in names)
    return [line.replace("onnxruntime-gpu", runtime) for line in wanted]
