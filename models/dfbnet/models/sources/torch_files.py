"""A network that is already in PyTorch: a module, a `.pt2` file or a TorchScript file."""

import io
import zipfile
from pathlib import Path
from typing import Any, Self

import onnx
import torch
from torch import Tensor, nn

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.sources.fitting import takes_grey
from dfbnet.models.sources.onnx_files import describe_onnx
from dfbnet.models.sources.pretrained import FirstOutput, ModelRequest, Pretrained
from dfbnet.models.sources.recipes import RecipeFlags
from dfbnet.models.sources.timm_models import describe_timm
from dfbnet.models.sources.transformers_models import describe_transformers
from dfbnet.models.tracing.tracer_warnings import silenced_tracers

_OPSET = 18


def describe_module(module: nn.Module, flags: RecipeFlags) -> Pretrained:
    name = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        return _from_script(name, module, flags)
    if getattr(module, "pretrained_cfg", None):
        return describe_timm(name, module, flags)
    recipe = flags.over_assumed(name, (1 if takes_grey(module) else None, None, None))
    if hasattr(getattr(module, "config", None), "id2label"):
        return describe_transformers(name, module, recipe)
    return Pretrained(name, FirstOutput(module), recipe)


def load_torch_file(request: ModelRequest) -> Pretrained:
    path = Path(request.name)
    members = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = [Path(member).name for member in archive.namelist()]
    with silenced_tracers():
        if "archive_format" in members or "serialized_exported_program.json" in members:
            with path.open("rb") as file:
                return _from_program(path.stem, torch.export.load(file), request.recipe)
        if "constants.pkl" in members:
            return _from_script(path.stem, torch.jit.load(path, "cpu"), request.recipe)
    raise DfbnetError(
        f"{path} is not an .onnx, .pt2 or TorchScript file. If it holds weights alone, name the "
        f"architecture, as in `resnet50 --weights {path}`"
    )


def _from_program(
    name: str, program: torch.export.ExportedProgram, flags: RecipeFlags
) -> Pretrained:
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1 or inputs[0].ndim != 4:
        raise DfbnetError(f"{name} must take one batch of images, and nothing else")
    batch, channels, height, width = (n if isinstance(n, int) else None for n in inputs[0].shape)
    if batch or channels not in (1, 3):
        # Its batch size is written into its steps, and `describe_onnx` knows how to free it.
        exported = torch.onnx.export(program, opset_version=_OPSET, verbose=False)
        assert exported is not None
        return describe_onnx(name, exported.model_proto, flags)
    recipe = flags.over_assumed(name, (channels, height, width))
    return Pretrained(name, FirstOutput(_Exported(program.module())), recipe)


def _from_script(name: str, script: Any, flags: RecipeFlags) -> Pretrained:
    """`torch.export` cannot read TorchScript, and the older ONNX exporter can."""
    recipe = flags.over_assumed(name, (1 if takes_grey(script) else None, None, None))
    example, file = torch.zeros(2, recipe.shape[2], *recipe.cut), io.BytesIO()
    with silenced_tracers():
        torch.onnx.export(
            script,
            (example,),
            file,  # type: ignore[arg-type]
            input_names=["images"],
            dynamic_axes={"images": {0: "batch"}},
            opset_version=_OPSET,
            dynamo=False,
        )
    graph = onnx.load_model_from_string(file.getvalue())
    del graph.graph.output[1:]
    return describe_onnx(name, graph, RecipeFlags.of(recipe))


class _Exported(nn.Module):
    """An exported module keeps the mode that it was exported in, and raises if told another."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, images: Tensor) -> Any:
        return self.module(images)
