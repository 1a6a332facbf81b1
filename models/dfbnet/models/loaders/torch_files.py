"""A network that is already in PyTorch: a module, a `.pt2` file or a TorchScript file."""

import copy
import io
import json
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import onnx
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.models.loaders.declared import Declared, declared_by
from dfbnet.models.loaders.fitting import takes_grey
from dfbnet.models.loaders.onnx_files import describe_onnx
from dfbnet.models.loaders.outputs import (
    ModelOutput,
    choose_output,
    note_of_choice,
    read_by_a_classifier,
)
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import (
    ModelRequest,
    OneOutput,
    Pretrained,
    SideBySide,
    named_outputs,
)
from dfbnet.models.loaders.questions import Question
from dfbnet.models.loaders.raw_outputs import OutputRequest, RawRequest, choose_raw
from dfbnet.models.loaders.timm_models import describe_timm
from dfbnet.models.loaders.transformers_models import describe_transformers
from dfbnet.models.networks.network import Normalise
from dfbnet.models.synthetic import synthetic_pixels
from dfbnet.models.tracing.onnx_graph import OnnxGraph
from dfbnet.models.tracing.onnx_opsets import OPSET
from dfbnet.models.tracing.tracer_warnings import silenced_tracers

# Where Ultralytics puts its metadata in a TorchScript file.
_METADATA = "config.txt"


def describe_module(
    module: nn.Module, options: PreprocessingOptions, output: OutputRequest = None
) -> Pretrained:
    name = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        return _from_script(name, module, options, output, Declared())
    # As its library describes it, if it has one.
    known: Pretrained | None = None
    if getattr(module, "pretrained_cfg", None) and not isinstance(output, str):
        known = describe_timm(name, module, options)
        preprocessing, questions = known.preprocessing, known.questions
    else:
        shape = (1 if takes_grey(module) else None, None, None)
        preprocessing, questions = options.over_file(name, shape)
        if hasattr(getattr(module, "config", None), "id2label") and not isinstance(output, str):
            known = replace(describe_transformers(name, module, preprocessing), questions=questions)
    if known and output is None:
        return known
    # A scorer that is built on a library's model may have any outputs.
    model = _with_chosen_outputs(name, module, preprocessing, questions, output)
    return replace(model, labels=known.labels) if known else model


def load_torch_file(request: ModelRequest) -> Pretrained:
    path, options, output = Path(request.name), request.preprocessing, request.output
    members = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = [Path(member).name for member in archive.namelist()]
    with silenced_tracers():
        if "archive_format" in members or "serialized_exported_program.json" in members:
            with path.open("rb") as file:
                return _from_program(path.stem, torch.export.load(file), options, output)
        if "constants.pkl" in members:
            script = torch.jit.load(path, "cpu", extra := {_METADATA: b""})
            is_json = extra[_METADATA].startswith(b'{"')
            metadata = json.loads(extra[_METADATA]) if is_json else {}
            declared = declared_by(path, metadata, options) if metadata else Declared()
            return _from_script(path.stem, script.float(), options, output, declared)
    raise DfbnetError(
        f"{path} is not an .onnx, .pt2 or TorchScript file. If it holds weights alone, name the "
        f"architecture, as in `resnet50 --weights {path}`. If it is Ultralytics', or an engine or "
        "another runtime's model, export to ONNX, as with `yolo export format=onnx`"
    )


def _from_program(
    name: str,
    program: torch.export.ExportedProgram,
    options: PreprocessingOptions,
    output: OutputRequest,
) -> Pretrained:
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1 or inputs[0].ndim != 4:
        raise DfbnetError(f"{name} must take one batch of images, and nothing else")
    batch, channels, height, width = (n if isinstance(n, int) else None for n in inputs[0].shape)
    if batch or channels not in (1, 3):
        # Its batch size is written into its steps, and `describe_onnx` can make it dynamic.
        own = _output_names(program) if isinstance(output, RawRequest) else None
        exported = torch.onnx.export(program, output_names=own, opset_version=OPSET, verbose=False)
        assert exported is not None
        if own:
            # The exporter may have given an output's name, such as `embedding`, to a step as well.
            NameFixPass()(exported.model)
        return describe_onnx(name, OnnxGraph.of(exported.model_proto), options, output)
    preprocessing, questions = options.over_file(name, (channels, height, width))
    return _with_chosen_outputs(name, _Exported(program.module()), preprocessing, questions, output)


def _output_names(program: torch.export.ExportedProgram) -> list[str]:
    layout = program.call_spec.out_spec
    keys = named_outputs(layout.unflatten([torch.empty(0)] * layout.num_leaves))
    return [*map(_as_a_name, keys)]


def _as_a_name(key: str) -> str:
    """An output of a tuple has only its position."""
    return f"output_{key}" if key.isdecimal() else key


def _from_script(
    name: str, script: Any, options: PreprocessingOptions, output: OutputRequest, declared: Declared
) -> Pretrained:
    """`torch.export` cannot read TorchScript, and the older ONNX exporter can."""
    shape = (1 if takes_grey(script) else None, None, None)
    preprocessing, questions = options.over_file(name, shape, declared.preprocessing)
    # One image, since a trace may have that number written into it.
    example, file = torch.zeros(1, preprocessing.shape[2], *preprocessing.cut), io.BytesIO()
    with silenced_tracers():
        results = named_outputs((script := copy.deepcopy(script).eval())(example))
        torch.onnx.export(
            torch.jit.trace(_AsTuple(script).eval(), example, check_trace=False),
            (example,),
            file,  # type: ignore[arg-type]
            input_names=["images"],
            output_names=[*map(_as_a_name, results)],
            dynamic_axes={"images": {0: "batch"}},
            opset_version=OPSET,
            dynamo=False,
        )
    graph = OnnxGraph(onnx.load_model_from_string(file.getvalue()))
    model = describe_onnx(name, graph, PreprocessingOptions.of(preprocessing), output, declared)
    return replace(model, questions=(*questions, *model.questions))


def _with_chosen_outputs(
    name: str,
    module: nn.Module,
    preprocessing: Preprocessing,
    questions: tuple[Question, ...],
    asked: OutputRequest,
) -> Pretrained:
    # The record that autograd keeps shows which outputs are made from which.
    images = (
        Normalise(preprocessing)(synthetic_pixels(2, preprocessing)).contiguous().requires_grad_()
    )
    try:
        with torch.enable_grad():
            results = named_outputs(copy.deepcopy(module).cpu().float().eval()(images.clone()))
    except Exception as error:  # The user's code may raise anything.
        raise DfbnetError(f"{name} cannot be traced: {first_line(error)}") from error
    if isinstance(asked, RawRequest):
        keys = {_as_a_name(key): key for key in results}
        shapes = {own: _row_shape(results[key], len(images)) for own, key in keys.items()}
        raw = choose_raw(name, shapes, asked)
        rows = SideBySide(module, [keys[item] for item in raw.names])
        return Pretrained(name, rows, preprocessing, notes=raw.notes, questions=questions, raw=raw)
    steps: dict[str, Any] = {key: tensor.grad_fn for key, tensor in results.items()}
    features = read_by_a_classifier(
        filter(None, steps.values()),
        lambda step: (parent for parent, _ in step.next_functions if parent),
        lambda step: step.name().startswith(("Addmm", "Mm", "Bmm", "Convolution")),
    )
    outputs = [
        ModelOutput(
            key,
            tuple(item.shape[1:]) if item.is_floating_point() else None,
            item.detach().flatten()[: item.shape[1:].numel()].float().numpy(),
            steps[key] in features,
        )
        for key, item in results.items()
    ]
    taken, tie = choose_output(name, outputs, asked)
    network = OneOutput(module, outputs[taken].name)
    return Pretrained(
        name,
        network,
        preprocessing,
        notes=note_of_choice(outputs, taken),
        questions=(*questions, *tie),
    )


def _row_shape(output: Tensor, images: int) -> tuple[int, ...] | None:
    has_rows = output.is_floating_point() and output.shape[:1] == (images,)
    return tuple(output.shape[1:]) if has_rows else None


class _AsTuple(nn.Module):
    """The exporter takes no dictionary from a script."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(named_outputs(self.module(images)).values())


class _Exported(nn.Module):
    """An exported module keeps the mode that it was exported in, and raises if told another."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, images: Tensor) -> Any:
        return self.module(images)
