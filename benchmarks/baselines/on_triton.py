"""Triton, with an instance per core: the full model or, given `package`, dfbnet's package."""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from baselines.full_model import BATCH_WAIT_MS, arguments
from dfbnet import engines
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.export.packaging.triton_package import write_triton
from dfbnet.export.packaging.triton_settings import TritonSettings
from support import local_triton

NAME = "model"
_FILES_TO_LABELS = """
input { name: "image" data_type: TYPE_STRING dims: [1] }
output { name: "label" data_type: TYPE_STRING dims: [1] }
"""


def write_plain_model(folder: Path, kind: str, source: Path, config: str) -> None:
    """`kind` is a class of `triton_models.py`, and `source` is what it loads."""
    (folder / "1").mkdir(parents=True)
    paths = [str(Path(engines.__file__).parents[2]), str(Path(__file__).parents[1])]
    (folder / "1" / "model.py").write_text(
        f"import sys\nsys.path += {paths!r}\n"
        f"from baselines.triton_models import {kind} as TritonPythonModel\n"
    )
    parameter = f'parameters {{ key: "source" value {{ string_value: "{source}" }} }}'
    (folder / "config.pbtxt").write_text(f'{config}\nbackend: "python"\n{parameter}\n')


if __name__ == "__main__":
    bundle, port, workers, batch = arguments()
    # Inside a folder that the benchmark removes.
    repository = Path(tempfile.mkdtemp())
    if "package" in sys.argv[5:]:
        opened = Bundle.open(bundle)
        settings = TritonSettings.own(
            opened.manifest.model_copy(update={"name": NAME}), "auto", "cpu"
        )
        text = (
            settings.text + f'parameters {{ key: "threads" value {{ string_value: "{workers}" }} }}'
        )
        write_triton(opened, repository, replace(settings, text=text), "auto", "cpu")
    else:
        config = (
            f"{_FILES_TO_LABELS} max_batch_size: {batch}\n"
            f"dynamic_batching {{ max_queue_delay_microseconds: {1000 * BATCH_WAIT_MS} }}\n"
            f"instance_group {{ kind: KIND_CPU count: {workers} }}"
        )
        write_plain_model(repository / NAME, "OnFiles", Path(bundle), config)
    command = local_triton.command(repository, replace(local_triton.free_ports(), http=port))
    os.execve(command[0], command, local_triton.environment())
